"""Reports what ranks must have alike in their first passes: replicated inputs, and frozen modules."""

import collections
import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook._diagnose.faults.divergence import Tracked, Weights
from ddp_notebook._diagnose.faults.unreplicated import TakenForReplica
from ddp_notebook._internals import torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Share
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, channels, definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.dataflow import Flow, dataflow
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.layouts import layouts
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MOST_INPUTS, _VALUES = 16, 61  # in a step; a prime, so that a stride seldom falls on one column


class ReplicatedInputs(Listener):
    name = "unreplicated-input"

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[CallId, int, str]] = collections.Counter()

    @layouts.claimed.hear
    def _on_claim(self, tensor: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> None:
        if isinstance(tensor, nn.Parameter) or not (place := self._next(tensor, mesh, placements, "input")):
            return
        root, layer = forward.running[0], forward.running[-1]
        path = definitions.bare(next((path for path, module in root.named_modules() if module is layer), ""))
        name = f"Layer {path} ({type(layer).__name__})" if path else type(layer).__name__
        stack = callers.current()
        is_by_a_plan = any("/tensor/parallel/" in frame.f_code.co_filename for frame in stack[:8])
        self._tell(tensor, *place, name, threads.site(stack), is_by_a_plan)

    @layouts.gradient_claimed.hear
    def _on_gradient(self, gradient: torch.Tensor, mesh: Any, placements: Sequence[Any], site: int) -> None:
        if place := self._next(gradient, mesh, placements, "gradient"):
            self._tell(gradient, *place, "", site, False)

    @training.planned.hear
    def _on_plan(self, optimizer: object, shares: Sequence[Share]) -> None:
        models = (share.model for share in shares if share.kind == "mesh")
        is_tensor_parallel = any(len(model.ranks[0].members) > len(model.data[0].members) for model in models)
        if is_tensor_parallel and forward.is_compiled and not self._counts:
            outbox.unwatched("Under torch.compile, it was not seen whether tensor-parallel ranks get the same input.")

    def _next(self, tensor: torch.Tensor, mesh: Any, placements: Sequence[Any], what: str) -> tuple[CallId, int] | None:
        """The ranks that should agree on it, and its number among them. None if it is not to be compared."""
        ranks = torch_sharding.replicas(mesh, placements)
        if len(ranks) < 2 or tensor.is_complex() or tensor.is_meta:
            return None
        self._counts[key := (among := channels.of_mesh(ranks), steps.total, what)] += 1
        is_taken = self._counts[key] <= _MOST_INPUTS and backlog.may_compute_on(tensor)
        return (among, steps.total * _MOST_INPUTS + self._counts[key]) if is_taken else None

    def _tell(self, tensor: torch.Tensor, among: CallId, number: int, layer: str, site: int, is_planned: bool) -> None:
        flat = tensor.detach().reshape(-1)
        values = flat[:: len(flat) // _VALUES | 1].float().nan_to_num(0, 0, 0)
        event = functools.partial(TakenForReplica, among, number, layer, steps.total + 1, site, is_planned)
        backlog.after([taken := Reading([values], values.tolist)], self, lambda: outbox.post(event(tuple(taken.value))))


class FrozenModules(Listener):
    """One whose output feeds the loss of a replicated model is a replica too."""

    name = "frozen-module"

    def __init__(self) -> None:
        self._ran: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # in this pass, and where
        self._flows: weakref.WeakKeyDictionary[nn.Module, list[Flow | None]] = weakref.WeakKeyDictionary()
        self._earlier: weakref.WeakKeyDictionary[nn.Module, Reading[tuple[int, ...]]] = weakref.WeakKeyDictionary()

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), training, by_hand, dataflow]

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._earlier.clear()
        self.wake()

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        if len(forward.running) == 1 and _is_hashable(module):
            self._ran.setdefault(module, threads.site())

    @forward.left.hear
    def _on_leave(self, module: nn.Module, output: object) -> None:
        if len(forward.running) == 1 and _is_hashable(module) and module in self._earlier and _data_ranks():
            self._flows.setdefault(module, []).append(dataflow.follow(callers.current(), output))

    @steps.after.hear
    def _on_step(self, optimizer: object) -> None:
        self._ran.clear()
        self._flows.clear()

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        trained = {id(node.variable) for node in backward.leaves()} if self._ran else set()
        for module, site in self._ran.items():
            if all(id(p) not in trained and is_plain(p) for p in module.parameters()) and not _is_wrapped(module):
                self._look(module, site, _data_ranks())
        self._ran.clear()
        self._flows.clear()
        if backward.count >= 2:
            self._earlier.clear()
            self.rest(run.cell_began)

    def _look(self, module: nn.Module, site: int, among: CallId | None) -> None:
        """Buffers count only where they stay as they are, unlike a queue or running statistics."""
        held: dict[str, torch.Tensor] = dict(module.named_parameters())
        held = held or dict(module.named_buffers())
        held = {name: t for name, t in held.items() if is_plain(t) and t.is_floating_point() and not t.is_meta}
        if not held or not backlog.may_compute_on(next(iter(held.values()))):
            return
        earlier, now = self._earlier.get(module), digests.Parameters(list(held.values())).take(whole=False)
        self._earlier[module] = now
        if earlier is None or among is None or not (training.partners | by_hand.linked).isdisjoint(among[0].members):
            return
        flows = self._flows.get(module, ())  # None where the output could not be followed
        if not any(flow is None or flow.has_fed_the_loss or flow.has_left_sight for flow in flows):
            return
        known, are_buffers = definitions.names_in_scope(), not any(isinstance(t, nn.Parameter) for t in held.values())
        names = tuple(known.get(id(tensor), f"{type(module).__name__}.{name}") for name, tensor in held.items())
        stream = f"frozen {zlib.crc32(ascii((names, [t.shape for t in held.values()])).encode())} {backward.total}"
        step = steps.total + 1

        def tell() -> None:
            if not are_buffers or now.value == earlier.value:
                outbox.post(Tracked(among, stream, names))
                outbox.post(Weights(among, stream, 1, step, "forward", now.value, whole=False, site=site))

        backlog.after([now, earlier], self, tell)


def _data_ranks() -> CallId | None:
    models = (model for model in training.models() if not model.may_drift)
    return next((model.data for model in models if len(model.data[0].members) > 1), None)


def _is_wrapped(module: nn.Module) -> bool:
    """A wrapper's frozen parameters may be shards."""
    return any(type(part).__module__.startswith(("torch.distributed", "deepspeed")) for part in module.modules())


def _is_hashable(module: nn.Module) -> bool:
    return type(module).__hash__ is object.__hash__
