"""Reports digests of one model's weights, so that the kernel can compare them between ranks."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import torch

from ddp_notebook._diagnose.faults.divergence import Tracked, Weights
from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.gradients import Gradients, Unreduced
from ddp_notebook._probes.passes import CLOSE_STEPS, EVERY_STEP_UNTIL
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads

PROBE = "replica"
_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")
_MAX_GROUPS = 16
_STRIDE = 8
_NOT_TAKEN: Reading[tuple[int, ...]] = Reading((), tuple)


class Stream:
    """A set of parameters whose digests are numbered alike on every rank that has the same set."""

    def __init__(self, model: CallId, kind: str, parameters: Mapping[str, torch.Tensor], outside: tuple[str, ...]):
        self.model, self.names, self.tensors = model, tuple(parameters), list(parameters.values())
        self.digests = digests.Parameters(self.tensors)
        shapes = [tuple(tensor.shape) for tensor in self.tensors]
        self.key = f"{kind} {zlib.crc32(ascii((self.names, shapes)).encode())}"
        self.is_synced_at_first = kind in ("forward", "step")  # by DDP's constructor
        self.count = 0
        self.untold: tuple[digests.Sample, int, int] | None = None  # the latest step, with its count and its number
        self.site = 0
        self.unreduced: tuple[Unreduced, int] | None = None  # since the last step that every rank reported
        self.broken_at_first = self.digests.non_finite(whole=True)
        outbox.post(Tracked(model, self.key, self.names, outside))


class Replica:
    def __init__(self, model: CallId, held: Mapping[str, torch.Tensor], gradients: Gradients) -> None:
        self._model, self._held, self._gradients = model, held, gradients
        self._forwards = Stream(model, "forward", held, ())
        self._streams: dict[tuple[CallId, str], Stream] = {}
        self._local_steps = 0
        self._previous = self._forwards.digests.take(whole=False)
        self._is_broken = self._has_optimizer = False
        self.compares = True

    def stream(self, kind: str, parameters: Mapping[str, torch.Tensor], among: CallId | None = None) -> Stream:
        """An optimizer that is built again goes on with the numbers of the one before."""
        held = {id(parameter) for parameter in self._held.values()}
        outside = tuple(name for name, parameter in parameters.items() if id(parameter) not in held)
        stream = Stream(among or self._model, kind, parameters, () if kind == "mesh" else outside)
        key = stream.model, stream.key
        stream.count = self._streams[key].count if key in self._streams else 0
        self._streams[key] = stream
        return stream

    def before_step(self, stream: Stream) -> None:
        """What no wrapper holds may begin apart, and may be brought together by hand between steps."""
        if stream.is_synced_at_first or not self.compares or self._is_broken or not _is_watched_closely(stream.count):
            return
        if len(stream.model[0].members) > 1 and backlog.may_compute_on(stream.tensors[0]):
            taken, number = stream.digests.take(whole=True), -1 - stream.count
            weights = functools.partial(Weights, stream.model, stream.key, number, stream.count + 1, "forward")
            site = threads.site()
            backlog.after([taken], PROBE, lambda: outbox.post(weights(taken.value, whole=True, site=site)))

    def on_forward(self) -> None:
        """Only the first after a reduction or a step counts: ranks may accumulate different numbers of batches."""
        gradients = self._gradients
        progress = gradients.reductions + self._local_steps
        if progress != self._forwards.count:
            self._forwards.count = progress
            # Later on, the next step's digests show the same drift, and only name its moment less closely.
            if self._has_optimizer and not gradients.unreduced and not _is_watched_closely(progress):
                return
            taken = self._report(self._forwards, "forward", None)
            if taken and not self._has_optimizer:  # the user may update the weights by hand
                is_assumed = taken.is_pending and progress > CLOSE_STEPS
                if is_assumed or taken.value != self._previous.value:
                    self._previous = taken
                    gradients.on_step()

    def on_step(self, stream: Stream, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer = True
        self._local_steps += self._gradients.is_fresh and self._gradients.unreduced == "no_sync"
        stream.count += 1
        gradients, is_common = self._gradients, stream.count <= EVERY_STEP_UNTIL or not stream.count % _STRIDE
        if gradients.unreduced:
            stream.unreduced = gradients.unreduced, gradients.backward_site
        if not gradients.are_known_finite():
            self.tell_the_untold(stream)
        elif not is_common and not gradients.unreduced and stream.tensors[0].is_cpu:
            stream.untold = stream.digests.sample(), stream.count, gradients.step
            return
        stream.untold = None
        self._report(stream, "step", optimizer)
        if is_common:
            stream.unreduced = None

    def finish(self) -> None:
        for stream in (self._forwards, *self._streams.values()):
            self.tell_the_untold(stream)
            if self.compares:
                self._report_the_end(stream)

    def tell_the_untold(self, stream: Stream) -> None:
        untold, stream.untold = stream.untold, None
        if untold is None or self._is_broken:
            return
        sample, count, step = untold
        if names := tuple(stream.names[at] for at in sample.non_finite() if at not in stream.broken_at_first.value):
            self._is_broken = True
            outbox.send(NonFinite(self._model, step, names, stream.site, "weights"))
        elif self.compares and len(stream.model[0].members) > 1:
            taken, whole = sample.digests().value, stream.digests.is_small
            outbox.post(Weights(stream.model, stream.key, count, step, "step", taken, whole, stream.site))

    def _report_the_end(self, stream: Stream) -> None:
        taken, step = stream.digests.take(whole=True), self._gradients.step
        backlog.after(
            [taken],
            PROBE,
            lambda: outbox.post(Weights(stream.model, stream.key, 0, step, "end", taken.value, whole=True)),
        )

    def _report(
        self, stream: Stream, moment: Literal["forward", "step"], optimizer: Any
    ) -> Reading[tuple[int, ...]] | None:
        if self._is_broken or not all(map(backlog.may_compute_on, stream.tensors[:1])):
            return None
        gradients, compares = self._gradients, self.compares and len(stream.model[0].members) > 1
        # Samples miss a drift in a few rows, so all is read after steps 1, 2, 4, 8 and so on.
        whole = stream.digests.is_small or (moment == "step" and stream.count.bit_count() == 1)
        taken = stream.digests.take(whole=whole) if compares or moment == "forward" else _NOT_TAKEN
        own, settings = gradients.non_finite(applied=True), _settings(optimizer if compares else None)
        broken = stream.digests.non_finite(whole=not own.is_pending and own.value is not None)
        step, site = gradients.step, threads.site()
        stream.site, (unreduced, backward_site) = (
            site,
            stream.unreduced or (gradients.unreduced, gradients.backward_site),
        )
        weights = functools.partial(
            Weights,
            stream.model,
            stream.key,
            stream.count,
            step=step,
            moment=moment,
            whole=whole,
            site=site,
            unreduced=unreduced,
            backward_site=backward_site,
        )

        def tell() -> None:
            # A bad gradient only counts once it reaches the weights: a scaler or the user may skip the step.
            names = tuple(stream.names[at] for at in broken.value if at not in stream.broken_at_first.value)
            if names and not self._is_broken:
                self._is_broken = True
                outbox.send(own.value or NonFinite(self._model, step, names, site, "weights"))
            elif own.value and not self._held and not self._is_broken:  # it may have reached only other ranks' shards
                outbox.post(msgspec.structs.replace(own.value, applied=False))
            if compares and not self._is_broken:
                outbox.post(weights(digests=taken.value, settings=settings.value))

        backlog.after([taken, own, broken, settings], PROBE, tell)
        return taken


def _is_watched_closely(count: int) -> bool:
    return count <= CLOSE_STEPS or count.bit_count() == 1


def _settings(optimizer: torch.optim.Optimizer | None) -> Reading[tuple[tuple[str, str], ...]]:
    groups = optimizer.param_groups[:_MAX_GROUPS] if optimizer else [{}]
    now = {name: [_copy(group.get(name)) for group in groups] for name in _SETTINGS if name in groups[0]}
    tensors = (value for values in now.values() for value in values if isinstance(value, torch.Tensor))
    return Reading(tensors, lambda: tuple((name, ", ".join(map(_text, values))) for name, values in now.items()))


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _text(value: object) -> str:
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    return f"{value:.12g}" if isinstance(value, float) else str(value)
