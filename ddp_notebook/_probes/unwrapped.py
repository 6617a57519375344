"""Reports the parameters that no wrapper holds, so that the kernel can work out which of them are replicas."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.unwrapped import OwnParameter, OwnParameters, OwnStep
from ddp_notebook._internals import names
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model, Share
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._parallelisms.unwrapped import has_peers
from ddp_notebook._probes import backlog, digests, optimizers
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.sequences import SplitSequences
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import runs_of
from ddp_notebook._stacks import threads
from ddp_notebook._taps import definitions, listeners
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import CLOSE_STEPS, is_reported, steps
from ddp_notebook._taps.ties import ties

Digests = Reading[tuple[int, ...]]
_NONE: Digests = Reading((), tuple)
_EVIDENCE_STEPS = 3
_MIXED = (
    "The ranks bring their weights together between steps, as in local SGD, so a drift could not be told from what is "
    "meant."
)


class _OwnStream:
    def __init__(self, number: int, share: Share) -> None:
        self.number, self.model, self.tensors = number, share.model, list(share.parameters.values())
        self.digests = digests.Parameters(self.tensors)
        self.elements = sum(tensor.numel() for tensor in self.tensors)
        self.count = self.step = self.site = 0
        self.before = self.gradients = _NONE
        self.reduced: tuple[int, ...] = ()
        self.untold: digests.Sample | None = None  # of the latest step
        self.was_averaged = False  # its gradients, in that step
        self.at_an_exchange: Digests | None = None  # since then
        self.is_mixed = False


class UnwrappedWeights(Listener):
    name = "unwrapped-replica"

    def __init__(self) -> None:
        self._streams: dict[tuple[int, ...], _OwnStream] = {}  # an inner and an outer optimizer have one between them
        self._of: weakref.WeakKeyDictionary[Optimizer, list[tuple[int, ...]]] = weakref.WeakKeyDictionary()
        self._sequences = listeners.the(SplitSequences)
        self._numbers, self.has_mixed = itertools.count(), False
        self._own: dict[int, Digests] = {}  # by a parameter's id, its gradient as the latest backward pass left it

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), ties, self._sequences]

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        for tie in ties.ties if not steps.count and len(ties.ties) <= CLOSE_STEPS else ():
            tie.used |= {at for at, end in enumerate(tie.ends) if end.module() is module}

    @backward.ended.hear_closely
    def _after_backward(self) -> None:
        if steps.count < _EVIDENCE_STEPS and by_hand.linked:
            leaves = [node.variable for node in backward.leaves()]
            self._own |= {id(p): _of_gradients([p]) for p in leaves if isinstance(p, nn.Parameter) and is_plain(p)}

    @training.planned.hear
    def _on_plan(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        own = {tuple(map(id, s.parameters.values())): s for s in shares if s.kind == "own" and has_peers()}
        self._of[optimizer] = list(own)
        for key, share in own.items():
            if key not in self._streams:
                stream = self._streams[key] = _OwnStream(next(self._numbers), share)
                described = _described(share, self._sequences.marks)
                outbox.post(OwnParameters(stream.number, described, stream.digests.is_small, _groups()))

    @training.stepping.hear
    def _before_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        for stream in self._trained_by(optimizer):
            is_close = stream.count < CLOSE_STEPS or stream.at_an_exchange is not None
            stream.before = stream.digests.take(whole=not stream.count) if is_close else _NONE
            self._look_for_mixing(stream)
            if not steps.has_closure:
                self._read_gradients(stream)

    @training.stepped.hear
    def _after_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        for stream in self._trained_by(optimizer):
            if steps.has_closure:
                self._read_gradients(stream)
            stream.count, stream.step = stream.count + 1, stream.model.step
            stream.was_averaged = bool(by_hand.averaged_with(stream.elements))
            if is_reported(stream.count) or stream.before is not _NONE:
                stream.site, stream.untold = threads.site(), None
                self._report(stream, optimizer)
            else:
                stream.untold = stream.digests.sample()
        self._own.clear()

    @by_hand.between_steps.hear
    def _on_exchange(self) -> None:
        for stream in self._streams.values():
            if stream.count and not (stream.was_averaged or stream.is_mixed) and stream.at_an_exchange is None:
                stream.at_an_exchange = stream.digests.take(whole=False)

    @training.released.hear
    def _on_release(self, model: Model) -> None:
        self._finish(stream for stream in self._streams.values() if stream.model is model)
        self._streams = {key: stream for key, stream in self._streams.items() if stream.model is not model}

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        self._finish(() if failed else self._streams.values())

    def _trained_by(self, optimizer: Optimizer) -> list[_OwnStream]:
        if not self._streams:
            return []
        streams = (self._streams[key] for key in self._of.get(optimizer, ()) if key in self._streams)
        return [stream for stream in streams if backlog.may_compute_on(stream.tensors[0])]

    def _read_gradients(self, stream: _OwnStream) -> None:
        stream.gradients = _of_gradients(stream.tensors) if stream.count < CLOSE_STEPS else _NONE
        if stream.count < _EVIDENCE_STEPS:
            together = by_hand.mark_of_a_copy(stream.elements)
            marks = (by_hand.mark_of(p.grad) or (p.grad is not None and together) for p in stream.tensors)
            stream.reduced = tuple(map(int, marks))

    def _look_for_mixing(self, stream: _OwnStream) -> None:
        """Weights that change between steps, after an exchange, have taken in those of other ranks."""
        if (earlier := stream.at_an_exchange) is not None:
            now, stream.at_an_exchange = stream.digests.take(whole=False), None

            def tell() -> None:
                if now.value != earlier.value:
                    stream.is_mixed = self.has_mixed = True
                    outbox.post(OwnStep(stream.number, 0, stream.step, is_mixed=True))
                    outbox.unwatched(_MIXED)

            backlog.after([now, earlier], self, tell)

    def _report(self, stream: _OwnStream, optimizer: Optimizer) -> None:
        after = stream.digests.take(whole=stream.count.bit_count() == 1)
        is_early = stream.count <= _EVIDENCE_STEPS
        own = [self._own.get(id(tensor), _NONE) for tensor in stream.tensors] if is_early and self._own else []
        before, gradients, settings = stream.before, stream.gradients, optimizers.settings(optimizer)
        event = functools.partial(
            OwnStep,
            stream.number,
            stream.count,
            stream.step,
            stream.site,
            reduced=stream.reduced if is_early else (),
            has_exchanged=by_hand.has_sent_a_vector,
            is_averaged=stream.was_averaged,
            linked=runs_of(by_hand.linked),
        )

        def tell() -> None:
            firsts = tuple(next(iter(each.value), 0) for each in own)
            outbox.post(event(after.value, before.value, gradients.value, firsts, settings.value))

        backlog.after([after, before, gradients, settings, *own], self, tell)

    def _finish(self, streams: Iterable[_OwnStream]) -> None:
        for stream in streams:
            self._look_for_mixing(stream)
            if (untold := stream.untold) is not None:
                self._post(stream, stream.count, untold.digests())
            self._post(stream, 0, stream.digests.take(whole=True))
            stream.untold = None

    def _post(self, stream: _OwnStream, number: int, taken: Digests) -> None:
        event = functools.partial(OwnStep, stream.number, number, stream.step, stream.site)
        is_averaged = stream.was_averaged
        backlog.after([taken], self, lambda: outbox.post(event(taken.value, is_averaged=is_averaged)))


def _of_gradients(parameters: Sequence[torch.Tensor]) -> Digests:
    """0 for one whose rows are all alike, as under a loss that is a plain sum: ranks may have that by chance."""
    found = {
        at: p.grad for at, p in enumerate(parameters) if p.grad is not None and is_plain(p.grad) and p.grad.numel()
    }
    varying = [(gradient != (gradient[0] if gradient.dim() else gradient)).any() for gradient in found.values()]
    taken, count = digests.Parameters(list(found.values())).take(whole=True), len(parameters)
    positions = list(found)

    def read() -> tuple[int, ...]:
        known = {at: digest for at, digest, varies in zip(positions, taken.value, varying, strict=True) if varies}
        return tuple(known.get(at, 0) for at in range(count))

    return Reading(varying, read, after=taken)


def _described(share: Share, rows: Mapping[int, int]) -> tuple[OwnParameter, ...]:
    roots = {id(p): number for number, root in enumerate(definitions.roots(), 1) for p in root.parameters()}
    tied = {
        id(end.parameter): (number, tuple(sorted(tie.used)))
        for number, tie in enumerate(ties.ties, 1)
        for end in tie.ends
        if 0 < len(tie.used) < len(tie.ends)
    }
    return tuple(
        OwnParameter(
            name, tuple(p.shape), roots.get(id(p), 0), by_hand.mark_of(p), *tied.get(id(p), (0, ())), rows.get(id(p), 0)
        )
        for name, p in share.parameters.items()
    )


def _groups() -> tuple[tuple[tuple[int, int], ...], ...]:
    tables = names.GROUP_TABLES.value.pg_group_ranks.values() if dist.is_initialized() else ()
    return tuple(dict.fromkeys(map(runs_of, tables)))
