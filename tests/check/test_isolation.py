import os
import random
import threading

import check_objects as c
import psutil
import pytest
import torch
from real_transports import check, first_paths


@pytest.mark.parametrize(
    ("part", "kind", "words"),
    [
        (c.Segfaulting(), "crash", "SIGSEGV"),
        (c.Exiting(size=1), "crash", "exited with code 3"),
        (c.Hanging(), "undecided", "gave no answer"),
        (c.Endless(), "undecided", "without end"),
        (c.Breeding(), "too-deep", "never ends"),
    ],
    ids=lambda value: type(value).__name__ if not isinstance(value, str) else "",
)
def test_an_object_that_would_end_or_hang_the_kernel_is_named_and_hides_no_other(part, kind, words):
    report = check(c.Box(part=part, guard=threading.Lock()), timeout=6 if kind == "undecided" else 60)
    assert first_paths(report) == ["obj.guard", "obj.part"]
    finding = next(finding for finding in report.findings if finding.paths[0] == "obj.part")
    assert finding.kind == kind
    assert words in finding.message


def test_undecided_is_not_fine():
    assert not check(c.Hanging(), timeout=1).ok


def test_an_object_that_changes_itself_is_named_and_stays_as_it_was():
    obj, state = c.SelfEmptying(cache=[1]), random.getstate()
    (finding,) = check(obj).findings
    assert (finding.kind, finding.severity) == ("changes-itself", "warning")
    assert (obj.cache, random.getstate()) == ([1], state)


def test_a_copy_neither_empties_nor_removes_the_users_file(tmp_path):
    (file := tmp_path / "data.txt").write_text("precious")
    assert check(c.OwnsFile(str(file)), ["spawn", "pickle", "deepcopy"]).ok
    assert file.read_text() == "precious"


def test_tensors_descriptors_and_processes_are_as_before():
    model, process = torch.nn.Linear(4, 4), psutil.Process()
    check(model)
    before = process.num_fds(), set(process.children()), torch.get_rng_state().tolist()
    assert check(model, ["spawn", "pickle", "cloudpickle", "deepcopy", "yaml"]).ok
    assert not model.weight.is_shared()
    assert (process.num_fds(), set(process.children()), torch.get_rng_state().tolist()) == before


def test_a_users_repr_is_never_called():
    assert first_paths(check({"key": c.Touchy(guard=threading.Lock())})) == ["obj['key'].guard"]


def test_without_fork_it_runs_in_process_and_says_what_it_could_not_test(monkeypatch):
    monkeypatch.delattr(os, "fork")
    changing = c.SelfEmptying(cache=[1])
    report = check(c.Box(guard=threading.Lock(), loads=c.Unloadable(size=1), changing=changing), "pickle")
    kinds = {finding.paths[0]: finding.kind for finding in report.findings}
    assert kinds == {"obj.guard": "unpicklable", "obj.loads": "undecided", "obj.changing": "changes-itself"}
    assert "could not test loading" in str(report)
    assert changing.cache == [1]
