"""A fingerprint changes with its object, and with nothing else."""

import argparse
import collections
import copy
import enum
import pathlib
import random
import re
import threading

import numpy
import pytest
import torch

from ddp_notebook._payload import fingerprints


class Colour(enum.Enum):
    RED = 1


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Guarded:
    def __getstate__(self):
        raise SystemExit("A hook of the user's ran.")


LEAVES = (1.5, "text", None, Colour.RED, pathlib.Path("runs"), re.compile("a"), torch.bfloat16, torch.nn.ReLU, len)
CONTAINERS = (dict, collections.OrderedDict, Attributes, argparse.Namespace, Guarded, list, collections.deque)


def grow(chance, depth, changes):
    """Adds to `changes` a way to change each container in place."""
    if not depth:
        if chance.random() < 0.7:
            return chance.choice(LEAVES)
        changes.append((array := chance.choice([torch, numpy]).zeros(50)).__iadd__)
        return array
    made = chance.choice(CONTAINERS)()
    if isinstance(made, (list, collections.deque)):
        changes.append(add := made.append)
    else:
        table = made if isinstance(made, dict) else vars(made)
        changes.append(add := lambda value: table.update({f"key{len(table)}": value}))
    for _ in range(chance.randint(1, 3)):
        add(grow(chance, depth - 1, changes))
    return made


@pytest.mark.parametrize("seed", range(20))
def test_every_change_to_nested_data_is_seen_and_reading_it_is_none(seed):
    data = grow(random.Random(seed), 3, changes := [])
    for change in changes:
        before = fingerprints.of(data)
        repr(data)
        assert (fingerprints.of(data), before.is_small_data) == (before, True)
        change(1)
        assert fingerprints.of(data) != before


def test_models_large_data_and_what_cannot_be_read_are_not_small_data():
    deep = []
    for _ in range(5000):
        deep = [deep]
    weight, many = torch.ones(1, requires_grad=True), [argparse.Namespace() for _ in range(9000)]
    for value in (torch.nn.ReLU(), weight, numpy.ones(2**18), "a" * 2**21, many, threading.Lock(), deep):
        assert not fingerprints.of({"held": value}).is_small_data


def test_a_large_list_that_grows_has_changed():
    before = fingerprints.of(data := list(range(500_000)))
    data.append(0)
    assert fingerprints.of(data) != before


def test_any_kind_of_tensor_can_be_read():
    freed = torch.ones(9)
    freed.untyped_storage().resize_(0)
    with torch.inference_mode():
        frozen = torch.ones(2**19)
    for tensor in (freed, frozen, torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.nn.LazyLinear(1)):
        assert fingerprints.of([tensor, 1]) == fingerprints.of([tensor, 1]) != fingerprints.of([tensor, 2])
    assert fingerprints.of(torch.eye(2)) == fingerprints.of(copy.deepcopy(torch.eye(2)))


def test_an_edit_in_a_column_of_strings_is_seen():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"name": pandas.array(["a", "b"], dtype="string[pyarrow]")})
    before = fingerprints.of(frame)
    assert fingerprints.of(frame) == before
    frame.loc[1, "name"] = "c"
    assert fingerprints.of(frame) != before
