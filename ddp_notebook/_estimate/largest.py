"""Finds the largest value of one argument that fits, by drawing a line through the peaks so far."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._findings import Finding, count
from ddp_notebook._payload.targets import FILLED_IN, Call, Cell, Script
from ddp_notebook._results.estimate import Estimate, gib

_MOST_RUNS = 14
_CLOSE_ENOUGH = 0.02
_LONGEST_LEAP = 2**16  # times the value that is known to fit
_POWERS = tuple(2**n for n in range(40))
_FLAT_RUNS = 3  # with one peak, after which the value is taken to have no bearing on it


class Knob(NamedTuple):
    name: str
    first: int
    turned_to: Callable[[int], Call]


def knob(call: Call, name: object) -> Knob:
    if not isinstance(name, str) or not name.strip("-"):
        raise WrongCall(f'largest names a keyword or a flag, not {name!r}. Try largest="batch_size".')
    if isinstance(call.target, Script):
        return _flag(call, call.target, name)
    return _variable(call, call.target, name) if isinstance(call.target, Cell) else _keyword(call, name)


def search(knob: Knob, estimate: Callable[[int], Estimate], is_stopped: Callable[[], bool]) -> Estimate:
    """A program may refuse a value, as one that does not divide its global batch. Then powers of two are tried."""
    tried = {knob.first: estimate(knob.first)}
    if not tried[knob.first]._is_whole:
        return tried[knob.first]
    while len(tried) < _MOST_RUNS and not is_stopped() and (value := _next_value(tried)):
        tried[value] = estimate(value)
    low, high = _bracket(tried)
    if not low:
        least = min(value for value, each in tried.items() if each._is_whole)
        note = f"Even {knob.name}={least} does not fit. The figures are for that."
        note += " The search was stopped, so a smaller value may fit." * is_stopped()
        return dataclasses.replace(tried[least], notes=(*tried[least].notes, note), _largest_of=knob.name)
    found = dataclasses.replace(tried[low], _largest_of=knob.name)
    runs = ", ".join(f"{value:,} ({_outcome(each)})" for value, each in sorted(tried.items()))
    found = dataclasses.replace(
        found, notes=(*found.notes, f"It took {count(len(tried), 'run')} of {knob.name}: {runs}.")
    )
    if is_stopped():
        message = f"{knob.name}={low:,} fits, but may not be the largest: the search was stopped."
        doubt = Finding("undecided", "warning", message, "Run it again, and let it finish.")
        return dataclasses.replace(found, findings=(*found.findings, doubt))
    if (high and tried[high]._is_whole) or any(not each._fits for each in tried.values()):
        return dataclasses.replace(found, largest=low)
    why = f"the program could not be run with {high:,}" if high else "no value that was tried filled the GPU"
    fix = "Check that the program uses this value, and that it has data enough for a batch so large."
    doubt = Finding("undecided", "warning", f"{knob.name}={low:,} fits, but may not be the largest: {why}.", fix)
    return dataclasses.replace(found, findings=(*found.findings, doubt))


def _outcome(estimate: Estimate) -> str:
    return "too large" if not estimate._fits else gib(estimate.peak) if estimate._is_whole else "failed"


def _bracket(tried: dict[int, Estimate]) -> tuple[int, int | None]:
    """The largest that fits, or 0; and the next above it that is too large, or else that failed."""
    low = max((value for value, each in tried.items() if each._fits and each._is_whole), default=0)
    above = sorted(value for value in tried if value > low)
    return low, next((value for value in above if not tried[value]._fits), next(iter(above), None))


def _next_value(tried: dict[int, Estimate]) -> int | None:
    (low, high), whole = _bracket(tried), {value: each for value, each in tried.items() if each._is_whole}
    value = _on_the_line(whole, low, high)
    if len(whole) < len(tried):
        ends = [value for value, each in tried.items() if value > low and (value in _POWERS or not each._fits)]
        powers = [power for power in _POWERS if low < power < min(ends, default=math.inf)]
        return min(powers, key=lambda power: (power > value, abs(power - value)), default=None)
    step = max(int(low * _CLOSE_ENOUGH), 1)
    if high is None:
        is_flat = sum(each.peak == tried[low].peak for each in tried.values()) >= _FLAT_RUNS
        return None if is_flat else min(max(value, low + step), low * _LONGEST_LEAP)
    if high - low <= step:
        return None
    if value >= high:  # its tensors fit, and the allocator's blocks do not
        value = max((low + high) // 2, int(high * 0.9))
    return min(max(value, low + step), high - 1)


def _on_the_line(whole: dict[int, Estimate], low: int, high: int | None) -> int:
    """Where the peak would reach the GPU's room. A peak that another moment of the run holds says nothing of that."""
    nearest, *others = sorted(whole, key=lambda value: abs(whole[value].peak - (whole[value].room or 0)))
    here = whole[nearest]
    slope = here.parts["activations"] / nearest
    if others and (measured := (here.peak - whole[others[0]].peak) / (nearest - others[0])) > slope / 2:
        slope = measured
    if slope <= 0:
        return (low + high) // 2 if high else low * 16
    return max(int(nearest + ((here.room or 0) - here.peak) / slope), 1)


def _keyword(call: Call, name: str) -> Knob:
    parameters: dict[str, inspect.Parameter] = {}
    with contextlib.suppress(TypeError, ValueError):
        parameters = dict(inspect.signature(call.target).parameters)
    own = [each for each, it in parameters.items() if each not in FILLED_IN and it.kind != it.VAR_POSITIONAL]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if name not in (*own, *call.kwargs) and not (takes_any and inspect.isfunction(call.target)):
        hint = suggestion(name, own) or f" Make it one, as in: def train({name}=8)"
        raise WrongCall(f"largest={name!r} is no parameter of {call.title}.{hint}")
    place = own.index(name) if name in own else len(call.args)
    if place < len(call.args) and parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
        return Knob(name, _whole(name, call.args[place]), lambda value: _with_argument(call, place, value))
    first = call.kwargs.get(name, parameters[name].default if name in parameters else None)
    return Knob(
        name,
        1 if first in (None, inspect.Parameter.empty) else _whole(name, first),
        lambda value: dataclasses.replace(call, kwargs={**call.kwargs, name: value}),
    )


def _variable(call: Call, cell: Cell, name: str) -> Knob:
    if name not in cell.variables or name in cell.own:
        raise WrongCall(f"largest={name!r} must be a variable that the cell reads, and that an earlier cell sets.")

    def turned_to(value: int) -> Call:
        return dataclasses.replace(call, target=dataclasses.replace(cell, variables={**cell.variables, name: value}))

    return Knob(name, _whole(name, cell.variables[name]), turned_to)


def _flag(call: Call, script: Script, name: str) -> Knob:
    """As `--name 8`, `--name=8` or Hydra's `name=8`, with hyphens or underscores."""
    words, bare = call.args, name.lstrip("-").replace("-", "_")
    for place, (flag, equals, value) in reversed(list(enumerate(word.partition("=") for word in words))):
        if flag.lstrip("-+").replace("-", "_") == bare and (equals or (flag[0] == "-" and words[place + 1 :])):
            start, at = (f"{flag}=", place) if equals else ("", place + 1)
            first = _whole(name, value if equals else words[at])
            return Knob(bare, first, lambda value: _with_argument(call, at, f"{start}{value}"))  # noqa: B023
    hyphenated = f"--{bare.replace('_', '-')}"
    flag = name if name.startswith("-") else hyphenated if hyphenated in script.text else f"--{name}"
    return Knob(bare, 1, lambda value: dataclasses.replace(call, args=(*words, flag, str(value))))


def _with_argument(call: Call, place: int, value: object) -> Call:
    return dataclasses.replace(call, args=(*call.args[:place], value, *call.args[place + 1 :]))


def _whole(name: str, value: object) -> int:
    if not str(value).isdecimal() or not int(str(value)):
        raise WrongCall(f"largest looks for a whole number from 1, and {name} is {value!r}. Give it one to start from.")
    return int(str(value))
