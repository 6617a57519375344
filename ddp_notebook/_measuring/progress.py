"""Where a training stands, beside its weights: in its data, its schedules and its scaler."""

import collections
import contextlib
import copy
import functools
import numbers
import pickle
import types
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddp_notebook._internals import patching
from ddp_notebook._measuring.log import Measurer, StepLog
from ddp_notebook._protocol.measures import ScheduleForecast
from ddp_notebook._taps import calls
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.steps import steps

_RATES_AHEAD = 1000


class ProgressMeasurer(Measurer):
    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._ordered: weakref.WeakKeyDictionary[Iteration, collections.deque[Any]] = weakref.WeakKeyDictionary()
        self._schedulers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._scaler: Any = None

    def install(self) -> None:
        patching.wrap((ReduceLROnPlateau, "__init__"), self._on_plateau)

    def _on_plateau(self, original: Callable[..., None], scheduler: object, *args: Any, **kwargs: Any) -> None:
        """Unlike the others, it takes no step when it is built."""
        original(scheduler, *args, **kwargs)
        self._on_schedule(None, scheduler)

    @batches.ordered.hear
    def _on_indices(self, iteration: Iteration, indices: Any) -> None:
        self._ordered.setdefault(iteration, collections.deque()).append(indices)

    @batches.fetched.hear
    def _on_batch(self, iteration: Iteration, batch: object) -> None:
        """The last before the step's first pass counts, since a resumed run may fetch others only to skip them."""
        indices = ordered.popleft() if (ordered := self._ordered.get(iteration)) else None
        if torch.is_grad_enabled() and not self._log.step.random_start:
            is_a_stream = indices is None or (isinstance(indices, list) and all(each is None for each in indices))
            self._log.step.indices = 0 if is_a_stream else zlib.crc32(ascii(indices).encode())

    @calls.scheduled.hear
    def _on_schedule(self, _: None, scheduler: object, *arguments: object) -> None:
        self._schedulers[id(scheduler)] = scheduler

    @steps.scaled.hear
    def _on_scaled_step(self, scaler: object, is_skipped: object) -> None:
        self._scaler = scaler

    def write_forecast(self) -> None:
        schedulers = dict(self._schedulers)
        rates = tuple(_rates_ahead(scheduler) for scheduler in schedulers.values())
        self._schedulers = weakref.WeakValueDictionary(schedulers)  # without the copies that have just stepped
        scaler = self._scaler.state_dict() if isinstance(self._scaler, torch.amp.GradScaler) else {}
        self._log.write("forecast", pickle.dumps(ScheduleForecast(rates, scaler)))


def _rates_ahead(scheduler: Any) -> tuple[float, ...]:
    """From a copy. A schedule that begins again may show that only long after the steps that are compared."""
    if isinstance(scheduler, ReduceLROnPlateau):  # its rates depend on metrics, so its memory stands for them
        return float(scheduler.best), scheduler.num_bad_epochs
    if not _is_self_contained(scheduler):
        return ()
    rates: list[float] = []
    with warnings.catch_warnings(), contextlib.suppress(Exception):  # the user's schedule runs, and may have an end
        warnings.simplefilter("ignore")
        optimizer = object.__new__(torch.optim.SGD)
        groups = (
            {name: v for name, v in each.items() if name != "params"} for each in scheduler.optimizer.param_groups
        )
        optimizer.param_groups = copy.deepcopy(list(groups))
        twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
        for _ in range(_RATES_AHEAD):
            twin.step()
            rates.append(sum(float(group["lr"]) for group in optimizer.param_groups))
    return tuple(rates)


def _is_self_contained(value: object, depth: int = 8) -> bool:
    """Anything else that a scheduler holds may be a whole model, which must not be copied."""
    parts: list[object]
    if isinstance(value, LRScheduler):
        parts = [part for name, part in vars(value).items() if name != "optimizer"]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, (dict, list, tuple)):
        parts = list(value.values() if isinstance(value, dict) else value)
    else:
        return value is None or isinstance(value, (numbers.Number, str, types.FunctionType))
    return depth > 0 and all(_is_self_contained(part, depth - 1) for part in parts)
