import array
import collections
import concurrent.futures
import logging
import multiprocessing
import queue
import re
import sqlite3
import sys
import threading
import types
import weakref

import check_objects as c
import pytest
from real_transports import arrives, check, first_paths, paste

import ddp_notebook


def hashed_too_early():
    member = c.Named(name="a")
    member.peers = {member}
    return member


def reduces_to_itself():
    outer = c.ByArguments(None)
    outer.part = c.ByArguments(outer)
    return outer


PARTS = {
    "lock": threading.Lock,
    "event": threading.Event,
    "queue": queue.Queue,
    "thread pool": concurrent.futures.ThreadPoolExecutor,
    "database": lambda: sqlite3.connect(":memory:"),
    "module": lambda: re,
    "lambda": lambda: c.closure_over(1),
    "logger": lambda: logging.getLogger("some.logger"),
    "pattern": lambda: re.compile("a"),
    "array": lambda: array.array("i", [1]),
    "weak dictionary": lambda: weakref.WeakValueDictionary(a=c.Box),
    "default factory": lambda: collections.defaultdict(lambda: 0),
    "read-only mapping": lambda: types.MappingProxyType({}),
    "spawn lock": multiprocessing.get_context("spawn").Lock,
    "forwarding": lambda: c.Forwarding([1]),
    "malformed": c.Malformed,
    "hashed too early": hashed_too_early,
    "reduces to itself": reduces_to_itself,
    "shallow chain": lambda: c.chain(50),
    "deep chain": lambda: c.chain(20_000),
}


@pytest.mark.parametrize("transport", ["spawn", "pickle", "cloudpickle", "deepcopy", "yaml"])
@pytest.mark.parametrize("name", PARTS)
def test_the_verdict_is_the_real_transports_and_one_part_is_one_finding(name, transport):
    holder = c.Box(part=PARTS[name](), healthy=[1, 2])
    report = check(holder, transport)
    assert report.ok == arrives(holder, transport), report
    assert len(report.findings) == (not report.ok), report
    assert all(finding.paths[0].startswith("obj.part") and finding.fix for finding in report.findings)


@pytest.mark.parametrize(
    ("part", "kind", "words"),
    [
        (threading.Lock, "unpicklable", "cannot pickle '_thread.lock' object"),
        (c.Injecting, "unpicklable", "No attribute is at fault"),
        (lambda: c.Refusing(size=1), "failing-hook", "ValueError: not now"),
        (lambda: c.Unloadable(size=1), "load-failure", "KeyError: 'no such key'"),
        (lambda: c.CodedError(1, "one"), "load-failure", "takes other arguments"),
        (lambda: c.Forwarding([1]), "load-failure", "__getattr__"),
        (lambda: c.closure_over(1), "local-definition", "check_objects.py, line"),
        (c.Malformed, "malformed", "__reduce__"),
        (reduces_to_itself, "reduce-cycle", "lead back to it"),
        (lambda: c.chain(20_000), "too-deep", "RecursionError"),
    ],
)
def test_a_finding_gives_its_kind_and_the_real_error(part, kind, words):
    (finding,) = check(c.Box(part=part()), "pickle").findings
    assert (finding.kind, finding.paths[0]) == (kind, "obj.part")
    assert words in finding.message


def test_lock_dropped_by_getstate_is_drawn_as_left_out_and_not_blamed():
    report = check(c.Forgetful(cache=threading.Lock()))
    assert report.ok
    assert [node.path for node in report.trees[0].nodes if node.status == "left-out"] == ["obj.cache"]


def test_a_failing_getstate_hides_no_culprit_beneath_it():
    report = check(c.Refusing(inner=c.Box(guard=threading.Lock())))
    assert first_paths(report) == ["obj", "obj.inner.guard"]


def test_closures_globals_and_class_attributes_are_followed_where_code_travels_by_value():
    class Local:
        guard = threading.Lock()

    function = eval(compile("lambda: shared", __file__, "eval"), {"shared": threading.Lock(), "__name__": "__main__"})
    report = check(c.Box(a=c.closure_over(threading.Lock()), b=function, c=Local()), "cloudpickle")
    assert first_paths(report) == [
        "obj.a.__closure__[0].cell_contents",
        "obj.b.__globals__['shared']",
        "type(obj.c).guard",
    ]


def test_nested_default_factories_are_one_thing_to_change():
    counts = collections.defaultdict(lambda: collections.defaultdict(lambda: 0))
    counts["a"]["b"] += 1
    assert first_paths(check(counts)) == ["obj.default_factory"]


def test_fifty_thousand_culprits_in_one_list_are_a_few_lines():
    report = check(c.Box(watched=[threading.Lock() for _ in range(50_000)]))
    assert first_paths(report) == ["obj.watched"]
    assert "50,000" in str(report)
    assert len(str(report).splitlines()) < 12


def test_one_culprit_among_many_plain_values_is_found():
    rows = [c.Box(number=number, tags=("a", number)) for number in range(20_000)]
    rows[12_345].tags = ("a", threading.Lock())
    assert first_paths(check(rows)) == ["obj[12345].tags[1]"]


@pytest.mark.parametrize("build", [lambda: {"names": {"a": 1}.keys()}, lambda: c.Frozen(memoryview(b"a"))])
def test_the_code_in_a_fix_mends_the_object(build):
    obj = build()
    paste(check(obj, "pickle").findings[0], obj=obj)
    assert arrives(obj, "pickle")


@pytest.mark.parametrize(
    "build",
    [
        lambda: [(number for number in (1, 2))],
        lambda: {threading.Lock(), 1},
        lambda: types.SimpleNamespace(**{"odd name": sys}),
        lambda: [threading.Lock() for _ in range(100)],
    ],
)
def test_a_fix_cell_mends_what_a_container_holds(build):
    obj = build()
    exec(check(obj, "pickle").fix_cell, {"obj": obj})
    assert arrives(obj, "pickle")


def test_a_culprit_of_several_transports_is_one_finding():
    report = check(c.Box(guard=threading.Lock(), step=c.closure_over(1)), "all")
    assert {finding.paths[0]: set(finding.transports) for finding in report.findings if finding.paths[0] != "obj"} == {
        "obj.guard": {"spawn", "pickle", "cloudpickle", "deepcopy", "yaml", "checkpoint"},
        "obj.step": {"spawn", "pickle", "checkpoint"},
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"transport": "spwan"}, "spawn"),
        ({"transport": []}, "names nothing"),
        ({"timeout": 0}, "above zero"),
        ({"timeout": float("nan")}, "above zero"),
        ({"name": ""}, "name='trainer'"),
        ({"against": 3}, "a check's report"),
    ],
)
def test_a_wrong_call_names_the_way_out(options, words):
    with pytest.raises(ValueError, match=words):
        ddp_notebook.check([], **options)
