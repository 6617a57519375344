"""Follows, in the first passes, what comes out of a collective whose input has a graph that the output lacks."""

import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ddp_notebook._code import frames
from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import names, torch_compiler, torch_cuda, torch_distributed, torch_modules
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import digests
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import Collective
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_PASSES, _MOST_GATHERS, _MOST_COPIES = 3, 16, 32
_COPYING = re.compile(
    r"(Clone|ToCopy|Alias|View|UnsafeView|Reshape\w*|Unsqueeze|Squeeze|T|Transpose|Permute|Cat|Stack)B"
)
_SHAPED_LIKE = re.compile(r".*_like$|new_(?!tensor)")
_WITHOUT_GRADIENT = ("all_gather", "all_to_all", "gather", "reduce_scatter")


@dataclass
class _Gather:
    name: str
    site: int
    is_tracked: bool  # it was made with gradients on, so nothing says that none is meant to flow
    touched: "weakref.WeakSet[torch.UntypedStorage]" = field(default_factory=weakref.WeakSet)
    has_fed_the_loss: bool = False
    is_reached: bool = False


class _Following(TorchFunctionMode):
    def __init__(self, follow: Callable[..., object]) -> None:
        super().__init__()
        self._follow = follow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._follow(func, args, kwargs, result)
        return result


class Gathers(Listener):
    name = "lost-gradient"

    def __init__(self) -> None:
        self._gathers: list[_Gather] = []
        self._mode: _Following | None = None
        self._numbers = itertools.count()

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        for gather in self._gathers:
            gather.has_fed_the_loss |= any(storage in gather.touched for storage in _storages(losses[:1]))

    @steps.after.hear
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._mode and not torch_distributed.in_backward():
            self._settle()

    @forward.began.hear
    def _on_begin(self) -> None:
        if backward.count >= _PASSES:
            self._on_end(False)
            self.rest(run.cell_began)

    @run.cell_began.hear
    def _on_cell(self) -> None:
        self.wake()

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        if self._mode:
            self._settle()

    def _settle(self) -> None:
        torch_cuda.leave(self._mode)
        for gather in self._gathers:
            if gather.has_fed_the_loss and not gather.is_reached:
                tracked = ("tracked",) * gather.is_tracked
                outbox.post(Suspected("ungathered", next(self._numbers), (gather.name,), 1, (gather.site,), tracked))
        self._gathers, self._mode = [], None

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: Collective) -> None:
        if backward.count >= _PASSES or not forward.is_in_pass or not forward.is_looking:
            return
        nodes = [(tensor.grad_fn, tensor.output_nr) for tensor in exchange.given if tensor.grad_fn is not None]
        if exchange.primitive not in _WITHOUT_GRADIENT or not nodes or len(self._gathers) >= _MOST_GATHERS:
            return
        if exchange.has_a_gradient_of_its_own or torch_distributed.in_backward() or _has_other_modes(exchange):
            return
        gather = _Gather(exchange.name, threads.site(exchange.stack), torch.is_grad_enabled())
        gather.touched.update(_storages(exchange.received))
        for node, number in itertools.islice(_with_originals(nodes), _MOST_COPIES):
            _watch(node, number, gather)
        self._gathers.append(gather)
        if self._mode is None:
            self._mode = _Following(self.guarded(self._follow))
            torch_cuda.enter(self._mode)

    def _follow(self, function: Any, args: Sequence[Any], kwargs: Any, result: object) -> None:
        name = getattr(function, "__name__", "")
        if not forward.is_in_pass or _SHAPED_LIKE.match(name):
            return
        made = list(_storages(args[0] if name == "__setitem__" else result))
        given = list(_storages(args[:1] if name.endswith("_as") or name == "to" else (args, kwargs))) if made else []
        for gather in self._gathers:
            if any(storage in gather.touched for storage in given):
                gather.touched.update(made)


def _storages(values: object) -> Iterator[torch.UntypedStorage]:
    for leaf in digests.leaves(values):
        if isinstance(leaf, torch.Tensor) and is_plain(leaf) and not torch_modules.is_transformed():
            yield leaf.untyped_storage()


def _watch(node: Any, number: int, gather: _Gather) -> None:
    def on_gradient(gradients: Sequence[torch.Tensor | None]) -> None:
        gather.is_reached |= gradients[number] is not None

    node.register_prehook(torch_compiler.skip_with_callees(on_gradient))


def _with_originals(edges: Sequence[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    """The code may gather a copy, and put the original back among the parts."""
    for node, number in edges:
        yield node, number
        if _COPYING.match(node.name()):
            yield from _with_originals([edge for edge in node.next_functions if edge[0] is not None])


def _has_other_modes(exchange: Collective) -> bool:
    """When one of the user's is left, it would take ours off the stack in its place."""
    handlers = (frame.f_code for frame in exchange.stack if frame.f_code.co_name == "__torch_function__")
    is_inside = any(not frames.is_plumbing(code.co_filename) for code in handlers)
    return is_inside or any(not type(mode).__module__.startswith("ddp_notebook.") for mode in names.MODE_STACK.value())
