"""Reports a load that matched no key, and tensors that a model uses as `to_empty` left them."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import torch_modules, torch_sharding
from ddp_notebook._probes import backlog, callers, definitions, digests, seams
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.base import Watch
from ddp_notebook._probes.passes import Listener
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads

PROBE = "load"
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
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._unmatched: list[_Unmatched] = []
        self._matched: set[int] = set()  # hashes of the keys of state dicts that some module took
        self._emptied: list[_Emptied] = []
        self._called: set[int] = set()
        self._numbers = itertools.count()

    def install(self) -> None:
        seams.wrap((nn.Module, "load_state_dict"), self._on_load)
        seams.wrap((nn.Module, "to_empty"), self._on_to_empty)

    @seams.guarded(PROBE)
    def on_enter(self, module: nn.Module, inputs: object) -> None:
        if self._emptied:
            self._called.add(id(module))

    @seams.guarded(PROBE)
    def on_leave(self, module: nn.Module, output: object) -> None:
        if self._emptied and len(self._passes.running) == 1 and not self._passes.is_in_pass:
            self._look_at_the_emptied()

    @seams.guarded(PROBE)
    def on_backward(self, loss: object) -> None:
        if self._emptied:
            self._look_at_the_emptied()

    def _on_load(
        self, original: Callable[..., Any], module: nn.Module, /, state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        result = original(module, state_dict, *args, **kw)
        self._observe_load(module, state_dict, result)
        return result

    @seams.guarded(PROBE)
    def _observe_load(self, module: nn.Module, state: Mapping[str, Any], result: Any) -> None:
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

    def _on_to_empty(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        self._mark(module, kwargs.get("recurse", True))
        return result

    @seams.guarded(PROBE)
    def _mark(self, module: nn.Module, is_recursive: bool) -> None:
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
        self._emptied = waiting if self._passes.is_looking else []
        self._called.clear()

    def _tell(self, marked: dict[str, torch.Tensor], site: int) -> None:
        names = Reading(marked.values(), lambda: tuple(name for name, is_marked in marked.items() if is_marked))
        number, sites = next(self._numbers), (site, threads.site())

        def tell() -> None:
            if names.value:
                outbox.send(Suspected("unfilled", number, names.value[:_NAMED], len(names.value), sites))

        backlog.after([names], PROBE, tell)


def _ends(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of the first and the last element of this rank's part."""
    tensor = torch_sharding.local(tensor)
    if not digests.is_plain(tensor) or tensor.dtype not in _MARKS or tensor.is_meta or not tensor.is_contiguous():
        return None
    count = tensor.numel()
    has_memory = count and tensor.untyped_storage().nbytes()  # FSDP frees what it has gathered
    return tensor.data.view(-1)[:: max(count - 1, 1)] if has_memory else None


def _are_related(one: nn.Module | None, other: nn.Module) -> bool:
    if one is None:
        return False
    return any(part is other for part in one.modules()) or any(part is one for part in other.modules())
