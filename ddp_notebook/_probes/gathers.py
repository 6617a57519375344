"""Reports a tensor that reaches the loss through a collective which has no gradient."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import torch_compiler
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.dataflow import Flow, dataflow
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener

_MOST_COPIES = 32
_COPYING = re.compile(
    r"(Clone|ToCopy|Alias|View|UnsafeView|Reshape\w*|Unsqueeze|Squeeze|T|Transpose|Permute|Cat|Stack)B"
)
_WITHOUT_GRADIENT = ("all_gather", "all_to_all", "gather", "reduce_scatter")


@dataclass
class _Gather:
    name: str
    site: int
    is_tracked: bool  # it was made with gradients on, so nothing says that none is meant to flow
    whole: Flow
    own_part: Flow | None  # of an all-gather, this rank's own as it came back
    is_reached: bool = False


class Gathers(Listener):
    name = "lost-gradient"

    def __init__(self) -> None:
        self._gathers: list[_Gather] = []
        self._numbers = itertools.count()

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        edges = edges_of(exchange.given) if exchange.primitive in _WITHOUT_GRADIENT else []
        if not edges or exchange.has_a_gradient_of_its_own:
            return
        parts, own = exchange.received, None
        if (whole := dataflow.follow(exchange.stack, parts)) is None:
            if forward.is_in_pass and not backward.count and not self._gathers:
                why = "torch.compile" if forward.is_compiled else "a TorchFunctionMode, such as a default device"
                outbox.unwatched(f"Under {why}, it was not seen whether {exchange.name} loses a gradient.")
            return
        if exchange.primitive == "all_gather" and torch.is_grad_enabled():
            is_a_list = len(parts) == len(exchange.members)
            own = (
                dataflow.follow(exchange.stack, parts[exchange.members.index(dist.get_rank())]) if is_a_list else whole
            )
        gather = _Gather(exchange.name, threads.site(exchange.stack), torch.is_grad_enabled(), whole, own)
        when_reached(edges, functools.partial(setattr, gather, "is_reached", True))
        self._gathers.append(gather)

    @dataflow.settling.hear
    def _settle(self) -> None:
        gathers, self._gathers = self._gathers, []
        for gather in gathers:
            if gather.whole.has_fed_the_loss and not gather.is_reached:
                how = ("tracked",) * gather.is_tracked
            elif (own := gather.own_part) and own.has_fed_the_loss and not own.was_joined:
                how = ("partly",)
            else:
                continue
            outbox.post(Suspected("ungathered", next(self._numbers), (gather.name,), 1, (gather.site,), how))


def edges_of(tensors: Sequence[torch.Tensor]) -> list[tuple[Any, int]]:
    """Where those that have a graph hang in it."""
    return [(tensor.grad_fn, tensor.output_nr) for tensor in tensors if tensor.grad_fn is not None]


def when_reached(edges: Sequence[tuple[Any, int]], action: Callable[[], object]) -> None:
    """Runs `action` whenever a gradient arrives."""
    for node, number in itertools.islice(_with_originals(edges), _MOST_COPIES):
        _watch(node, number, action)


def _watch(node: Any, number: int, action: Callable[[], object]) -> None:
    def on_gradient(gradients: Sequence[torch.Tensor | None]) -> None:
        if gradients[number] is not None:
            action()

    node.register_prehook(torch_compiler.skip_with_callees(on_gradient))


def _with_originals(edges: Sequence[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    """The code may gather a copy, and put the original back among the parts."""
    for node, number in edges:
        yield node, number
        if _COPYING.match(node.name()):
            yield from _with_originals([edge for edge in node.next_functions if edge[0] is not None])
