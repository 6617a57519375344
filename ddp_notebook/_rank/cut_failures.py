"""Whether an exception may be only the doing of a smoke test's short epoch.

A cut changes how much has been counted and collected, and skips what happens every so many steps. So an exception is
suspect if its statement reads such a count or collection, or a variable that such code would have set.
"""

import ast
import builtins
import numbers
import os
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch

from ddp_notebook._code import conditions, frames, syntax
from ddp_notebook._internals import interpreter
from ddp_notebook._taps.cuts import is_our_end
from ddp_notebook._taps.epoch_cut import CutAmounts

_MISSING = object()
# What fails in here works on one batch, or on the weights, and would fail the same after a whole epoch.
_OF_ONE_BATCH = tuple(f"torch.{name}" for name in ("nn.modules", "nn.parallel", "autograd", "utils.data", "serial"))
_OF_AMOUNTS = (ArithmeticError, LookupError, ValueError, RuntimeError, AssertionError)
_CHECKS = (ast.Assert, ast.Raise)
_CONTAINERS = (list, tuple, dict, set)


def may_be_from_the_cut(error: BaseException, amounts: CutAmounts) -> bool:
    if any(map(is_our_end, _with_stated_causes(error))):
        return True
    walked = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in walked if frames.runs_users_code(frame)]
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in walked]
    if isinstance(error, LookupError) and any(module.startswith("torch.utils.data") for module in modules):
        return amounts.has_cut_another  # which may have been meant to label every sample
    if not own or any(module.startswith(_OF_ONE_BATCH) for module in modules):
        return False
    frame, line = own[-1]
    file, variables = frame.f_code.co_filename, {**vars(builtins), **frame.f_globals, **interpreter.variables(frame)}
    paths = conditions.read_by(file, line)
    if any(_was_yet_to_be_set(path, frame.f_code, line, variables, error) for path in paths):
        return True
    is_a_check = isinstance(error, SystemExit) or any(isinstance(node, _CHECKS) for node in syntax.around(file, line))
    if is_a_check:
        paths = paths.union(*(read for _, read in conditions.deciding(file, line)))
    elif isinstance(error, ArithmeticError) or not isinstance(error, _OF_AMOUNTS):
        return isinstance(error, ArithmeticError)
    if any(module.startswith("torch.distributed") for module in modules):  # whose lists have a part for each rank
        amounts = CutAmounts(samples=amounts.samples)
    values = [value for path in paths for value in _on_the_way(path, variables)]
    return any(_is_an_amount(value, amounts, error) or (is_a_check and _is_a_tally(value, amounts)) for value in values)


def _on_the_way(path: conditions.Path, variables: Mapping[str, object]) -> Iterator[object]:
    return (conditions.read(path[:end], variables, _MISSING) for end in range(1, len(path) + 1))


def _was_yet_to_be_set(
    path: conditions.Path, code: CodeType, line: int, variables: Mapping[str, object], error: BaseException
) -> bool:
    value = conditions.read(path, variables, _MISSING)
    kinds = (TypeError, AttributeError, AssertionError) if value is None else (NameError, KeyError, AttributeError)
    if not (value is None or value is _MISSING) or not isinstance(error, kinds):
        return False
    file, is_local = code.co_filename, len(path) == 1 and path[0] in code.co_varnames
    own_lines = {number for _, _, number in code.co_lines()}
    own_tests = {test for test, _ in conditions.deciding(file, line)}
    for store in conditions.lines_that_set(file, path[-1]):
        if is_local and store not in own_lines and value is _MISSING:
            continue
        tests = [read for test, read in conditions.deciding(file, store, directly=True) if test not in own_tests]
        read = [conditions.read(each, variables, _MISSING) for test in tests for each in test]
        loops = (node.target for node in syntax.around(file, store) if isinstance(node, ast.For))
        counters = {(node.id,) for target in loops for node in ast.walk(target) if isinstance(node, ast.Name)}
        is_by_count = any(test & counters for test in tests)  # which may equal the rank by chance
        if not tests or is_by_count or not all(map(_is_of_the_rank, read)):
            return True
    return False


def _is_of_the_rank(value: object) -> bool:
    """A test that reads only such values comes out the same however long the epoch is."""
    if type(value) is int:
        return str(value) in (os.environ.get("RANK"), os.environ.get("LOCAL_RANK"))
    return value is not _MISSING and not _is_a_score(value)


def _is_an_amount(value: Any, amounts: CutAmounts, error: BaseException) -> bool:
    counts = amounts.samples | amounts.batches
    if _is_an_array(value):
        sizes = tuple(value.shape)
        return 0 in sizes or not amounts.samples.isdisjoint(sizes) or (len(sizes) == 1 and 2 < sizes[0] in counts)
    if isinstance(value, _CONTAINERS):
        is_short = isinstance(error, IndexError) and isinstance(value, list)
        return not len(value) or is_short or (len(value) in counts and not _is_a_record(value))
    return isinstance(value, numbers.Integral) and int(value) in amounts.samples


def _is_a_tally(value: object, amounts: CutAmounts) -> bool:
    """Only a check is taken to fail for these, which most statements hold by chance."""
    is_a_count = (
        type(value) is int and not _is_of_the_rank(value) and not amounts.batches.isdisjoint((value, value + 1))
    )
    return is_a_count or _is_a_score(value)


def _is_a_record(value: object) -> bool:
    """A few named fields, which only happen to be as many as the batches."""
    return isinstance(value, dict) and len(value) < 8 and all(type(key) is str for key in value)


def _is_a_score(value: Any) -> bool:
    if _is_an_array(value):
        return not value.shape or value.shape == (1,)
    return isinstance(value, float)


def _is_an_array(value: object) -> bool:
    is_numpys = (
        type(value).__module__ == "numpy" and hasattr(value, "shape") and not isinstance(value, numbers.Integral)
    )
    return is_numpys or isinstance(value, torch.Tensor)


def _with_stated_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not its context: what merely fails while an epoch's end is handled would fail at the real end too."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
