import argparse
import collections
import datetime
import pathlib
import threading

import check_objects as c
import numpy
import pytest
import torch
from real_transports import arrives, check, first_paths, paste

VALUES = {
    "state dict": lambda: torch.nn.BatchNorm1d(2).state_dict(),
    "optimizer state": lambda: torch.optim.Adam(torch.nn.Linear(2, 2).parameters()).state_dict(),
    "module": lambda: torch.nn.Linear(2, 2),
    "numpy scalar": lambda: numpy.float64(0.5),
    "numpy array": lambda: numpy.ones(3),
    "namespace": lambda: argparse.Namespace(lr=0.1),
    "path": lambda: pathlib.Path("data"),
    "date": lambda: datetime.date(2020, 1, 1),
    "default dictionary": lambda: collections.defaultdict(list, a=[1]),
    "counter": lambda: collections.Counter("aab"),
    "named tuple": lambda: c.Pair(1, 2),
    "set": lambda: {1, 2},
    "frozen set": lambda: frozenset({1}),
    "range": lambda: range(3),
    "bytes": lambda: b"abc",
    "complex": lambda: 1j,
    "large integer": lambda: 2**128,
    "torch values": lambda: [torch.float16, torch.device("cpu"), torch.Size([1]), torch.eye(2).to_sparse()],
}


@pytest.mark.parametrize("name", VALUES)
def test_the_verdict_is_that_of_torch_load_and_the_fix_mends_it(name):
    checkpoint = {"epoch": 1, "value": VALUES[name]()}
    report = check(checkpoint, "checkpoint")
    assert report.ok == arrives(checkpoint, "checkpoint"), report
    assert first_paths(report) == ["obj['value']"] * (not report.ok)
    for finding in report.findings:
        paste(finding, obj=checkpoint, torch=torch)
    assert arrives(checkpoint, "checkpoint")


def test_allowed_globals_are_respected():
    checkpoint = {"args": argparse.Namespace(lr=0.1, data=pathlib.PurePosixPath("data"))}
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert first_paths(check(checkpoint, "checkpoint")) == ["obj['args'].data"]
        with torch.serialization.safe_globals([pathlib.PurePosixPath]):
            assert check(checkpoint, "checkpoint").ok
            assert arrives(checkpoint, "checkpoint")


def test_the_line_that_allows_a_global_imports_it_by_its_present_name():
    class Remade:
        def __reduce__(self):
            return threading.Lock, ()

    (finding,) = check({"guard": Remade()}, "checkpoint").findings
    assert "import _thread\n" in finding.fix


@pytest.mark.parametrize("bits", [2038, 2039, 2040, 5000])
@pytest.mark.parametrize("hold", [lambda n: {"n": -n}, lambda n: [(k, 1) for k in range(500)] + [(0, [n])]])
def test_an_integer_is_too_long_exactly_where_torch_load_says_so(bits, hold):
    checkpoint = {"value": hold(2**bits - 1)}
    report = check(checkpoint, "checkpoint")
    assert report.ok == arrives(checkpoint, "checkpoint"), report
    assert [finding.kind for finding in report.findings] == ["long-integer"] * (not report.ok)
