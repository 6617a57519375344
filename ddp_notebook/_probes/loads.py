"""Reports a load that left a model or an optimizer as it was, and tensors that are used as `to_empty` left them."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import torch_modules, torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import backlog
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, calls, definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_NAMED, _MOST_KEPT = 8, 4096
# Fresh memory is often zeros, as filled memory is. So its ends get a number that is all but zero.
_MARKS = {torch.float16: 3 * 2.0**-24, **dict.fromkeys((torch.bfloat16, torch.float32, torch.float64), 171 * 2.0**-100)}


@dataclass
class _Unmatched:
    number: int
    module: "weakref.ref[nn.Module]"
    keys: frozenset[str]
    is_near: bool  # the keys would match under another prefix


@dataclass
class _Emptied:
    module: "weakref.ref[nn.Module]"
    site: int


class Loads(Listener):
    name = "load"

    def __init__(self) -> None:
        self._unmatched: list[_Unmatched] = []
        self._matched: set[int] = set()  # hashes of the keys of state dicts that some module took
        self._emptied: list[_Emptied] = []
        self._called: set[int] = set()
        self._stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # since a checkpoint was read
        self._numbers = itertools.count()
        self._unread: dict[str, tuple[int, list[str], int]] = {}  # by their prefix: a number, the keys, and the site

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        if self._emptied:
            self._called.add(id(module))

    @forward.left.hear
    def _on_leave(self, module: nn.Module, output: object) -> None:
        if self._emptied and len(forward.running) == 1 and not forward.is_in_pass:
            self._look_at_the_emptied()

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        if self._emptied:
            self._look_at_the_emptied()

    @calls.state_loaded.hear
    def _on_load(self, result: Any, module: nn.Module, state: Mapping[str, Any], *options: object) -> None:
        keys, wanted = frozenset(state), result.missing_keys
        if len(result.unexpected_keys) < len(keys):
            if len(self._matched) < _MOST_KEPT:
                self._matched.add(hash(keys))
            for earlier in list(self._unmatched):
                if _are_related(earlier.module(), module) or (earlier.keys == keys and not earlier.is_near):
                    self._unmatched.remove(earlier)
                    outbox.post(Suspected("unmatched", earlier.number))
            return
        if not wanted or len(self._unmatched) >= _NAMED or not (keys or frames.runs_users_code(callers.innermost())):
            return
        given = list(map(str, state))
        is_near = any(one.endswith(f".{other}") or other.endswith(f".{one}") for one in wanted[:1] for other in given)
        if is_near or hash(keys) not in self._matched:  # one checkpoint may be offered to several modules in turn
            self._unmatched.append(entry := _Unmatched(next(self._numbers), weakref.ref(module), keys, is_near))
            names, site = tuple(wanted[:_NAMED]), threads.site()
            outbox.post(Suspected("unmatched", entry.number, names, len(wanted), (site,), tuple(given[:_NAMED])))

    @calls.checkpoint_loading.hear
    def _on_checkpoint(self, planner: object, wanted: Mapping[str, Any], metadata: Any = None, *_: object) -> None:
        for prefix, is_empty in _optimizer_states(wanted, ""):
            if earlier := self._unread.pop(prefix, None):
                outbox.post(Suspected("unread", earlier[0]))
            if is_empty and (keys := [k for k in getattr(metadata, "state_dict_metadata", ()) if k.startswith(prefix)]):
                self._unread[prefix] = next(self._numbers), keys, threads.site()

    @steps.before.hear
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._unread and not steps.is_nested and optimizer not in self._stepped:
            self._stepped.add(optimizer)
            for number, keys, site in () if vars(optimizer).get("state", True) else self._unread.values():
                name = type(optimizer).__name__
                outbox.post(Suspected("unread", number, tuple(keys[:_NAMED]), len(keys), (site,), (name,)))

    @calls.emptied.hear
    def _mark(self, _: object, module: nn.Module, device: object, is_recursive: bool = True) -> None:
        if len(self._emptied) >= _MOST_KEPT:
            return
        for part in module.modules() if is_recursive else [module]:
            for tensor in torch_modules.own_tensors(part).values():
                if (ends := _ends(tensor)) is not None:
                    ends.fill_(_MARKS[ends.dtype])
        self._emptied.append(_Emptied(weakref.ref(module), threads.site()))

    def _look_at_the_emptied(self) -> None:
        """Each module once, after a pass that ran it. A buffer may be filled in the pass itself."""
        waiting = []
        for entry in self._emptied:
            if (module := entry.module()) is None:
                continue
            parts = [pair for pair in module.named_modules() if not self._called or id(pair[1]) in self._called]
            if not parts:
                waiting.append(entry)
                continue
            marked = {
                definitions.bare(f"{path}.{name}".lstrip(".")): (ends == _MARKS[ends.dtype]).all()
                for path, part in parts
                for name, tensor in torch_modules.own_tensors(part).items()
                if (ends := _ends(tensor)) is not None
            }
            self._tell(marked, entry.site)
        self._emptied = waiting if forward.is_looking else []
        self._called.clear()

    def _tell(self, marked: dict[str, torch.Tensor], site: int) -> None:
        names = Reading(marked.values(), lambda: tuple(name for name, is_marked in marked.items() if is_marked))
        number, sites = next(self._numbers), (site, threads.site())

        def tell() -> None:
            if names.value:
                outbox.send(Suspected("unfilled", number, names.value[:_NAMED], len(names.value), sites))

        backlog.after([names], self, tell)


def _optimizer_states(wanted: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, bool]]:
    """How the keys of each optimizer's state begin in a distributed checkpoint, and whether none is asked for."""
    if "param_groups" in wanted and isinstance(wanted.get("state"), Mapping):
        yield f"{prefix}state.", not wanted["state"]
        return
    for key, part in wanted.items():
        parts = dict(enumerate(part)) if isinstance(part, list) else part
        if isinstance(parts, Mapping):
            yield from _optimizer_states(parts, f"{prefix}{key}.")


def _ends(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of the first and the last element of this rank's part."""
    tensor = torch_sharding.local(tensor)
    if not is_plain(tensor) or tensor.dtype not in _MARKS or tensor.is_meta or not tensor.is_contiguous():
        return None
    count = tensor.numel()
    has_memory = count and tensor.untyped_storage().nbytes()  # FSDP frees what it has gathered
    return tensor.data.view(-1)[:: max(count - 1, 1)] if has_memory else None


def _are_related(one: nn.Module | None, other: nn.Module) -> bool:
    if one is None:
        return False
    return any(part is other for part in one.modules()) or any(part is one for part in other.modules())
