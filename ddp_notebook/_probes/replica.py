"""Reports digests of one model's weights, so that the kernel can compare them between ranks."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
import torch

from ddp_notebook._diagnose.faults.divergence import Tracked, Unreduced, Weights
from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model, Share
from ddp_notebook._probes import backlog, digests, optimizers
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.gradients import Gradients
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import CLOSE_STEPS, is_reported

_NOT_TAKEN: Reading[tuple[int, ...]] = Reading((), tuple)


class WeightStream:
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
    def __init__(self, probe: Listener, model: Model, gradients: Gradients) -> None:
        self._probe, self._model, self.gradients = probe, model, gradients
        self._forwards = WeightStream(model.key, "forward", model.synced, ())
        self._streams: dict[tuple[CallId, str], WeightStream] = {}
        self._local_steps = 0
        self._previous = self._forwards.digests.take(whole=False)
        self._is_broken = self._has_optimizer = False

    def stream(self, share: Share) -> WeightStream:
        """An optimizer that is built again goes on with the numbers of the one before."""
        held = {id(parameter) for parameter in self._model.synced.values()}
        outside = tuple(name for name, parameter in share.parameters.items() if id(parameter) not in held)
        stream = WeightStream(share.among, share.kind, share.parameters, () if share.kind == "mesh" else outside)
        key = stream.model, stream.key
        stream.count = self._streams[key].count if key in self._streams else 0
        self._streams[key] = stream
        return stream

    def before_step(self, stream: WeightStream) -> None:
        """What no wrapper holds may begin apart, and may be brought together by hand between steps."""
        if (
            stream.is_synced_at_first
            or self._model.may_drift
            or self._is_broken
            or not _is_watched_closely(stream.count)
        ):
            return
        if len(stream.model[0].members) > 1 and backlog.may_compute_on(stream.tensors[0]):
            taken, number = stream.digests.take(whole=True), -1 - stream.count
            weights = functools.partial(Weights, stream.model, stream.key, number, stream.count + 1, "forward")
            site = threads.site()
            backlog.after([taken], self._probe, lambda: outbox.post(weights(taken.value, whole=True, site=site)))

    def on_forward(self) -> None:
        """Only the first after a reduction or a step counts: ranks may accumulate different numbers of batches."""
        model = self._model
        progress = model.reductions + self._local_steps
        if progress != self._forwards.count:
            self._forwards.count = progress
            # Later on, the next step's digests show the same drift, and only name its moment less closely.
            if self._has_optimizer and not model.unreduced and not _is_watched_closely(progress):
                return
            taken = self._report(self._forwards, "forward", None)
            if taken and not self._has_optimizer:  # the user may update the weights by hand
                is_assumed = taken.is_pending and progress > CLOSE_STEPS
                if is_assumed or taken.value != self._previous.value:
                    self._previous = taken
                    training.update(model)

    def on_step(self, stream: WeightStream, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer = True
        self._local_steps += self._model.is_fresh and self._model.unreduced == "no_sync"
        stream.count += 1
        model, is_common = self._model, is_reported(stream.count)
        if model.unreduced:
            stream.unreduced = model.unreduced, model.backward_site
        if not self.gradients.are_known_finite():
            self.tell_the_untold(stream)
        elif not is_common and not model.unreduced and stream.tensors[0].is_cpu:
            stream.untold = stream.digests.sample(), stream.count, model.step
            return
        stream.untold = None
        self._report(stream, "step", optimizer)
        if is_common:
            stream.unreduced = None

    def finish(self) -> None:
        for stream in (self._forwards, *self._streams.values()):
            self.tell_the_untold(stream)
            if not self._model.may_drift:
                self._report_the_end(stream)

    def tell_all_untold(self) -> None:
        for stream in self._streams.values():
            self.tell_the_untold(stream)

    def tell_the_untold(self, stream: WeightStream) -> None:
        untold, stream.untold = stream.untold, None
        if untold is None or self._is_broken:
            return
        sample, count, step = untold
        if names := tuple(stream.names[at] for at in sample.non_finite() if at not in stream.broken_at_first.value):
            self._is_broken = True
            outbox.send(self._non_finite(step, names, stream.site))
        elif not self._model.may_drift and len(stream.model[0].members) > 1:
            taken, whole = sample.digests().value, stream.digests.is_small
            outbox.post(Weights(stream.model, stream.key, count, step, "step", taken, whole, stream.site))

    def _non_finite(self, step: int, names: tuple[str, ...], site: int) -> NonFinite:
        return NonFinite(
            self._model.key, step, names, site, "unread" if self._model.has_unread_gradients else "weights"
        )

    def _report_the_end(self, stream: WeightStream) -> None:
        taken, step = stream.digests.take(whole=True), self._model.step
        backlog.after(
            [taken],
            self._probe,
            lambda: outbox.post(Weights(stream.model, stream.key, 0, step, "end", taken.value, whole=True)),
        )

    def _report(
        self, stream: WeightStream, moment: Literal["forward", "step"], optimizer: Any
    ) -> Reading[tuple[int, ...]] | None:
        if self._is_broken or not all(map(backlog.may_compute_on, stream.tensors[:1])):
            return None
        model, compares = self._model, not self._model.may_drift and len(stream.model[0].members) > 1
        # Samples miss a drift in a few rows, so all is read after steps 1, 2, 4, 8 and so on.
        whole = stream.digests.is_small or (moment == "step" and stream.count.bit_count() == 1)
        sample = stream.digests.sample()
        taken = stream.digests.take(whole=whole, sample=sample) if compares or moment == "forward" else _NOT_TAKEN
        own, settings = self.gradients.non_finite(applied=True), optimizers.settings(optimizer if compares else None)
        broken = stream.digests.non_finite(whole=not own.is_pending and own.value is not None, sample=sample)
        step, site = model.step, threads.site()
        stream.site = site
        unreduced, backward_site = stream.unreduced or (model.unreduced, model.backward_site)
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
            bare_site=model.bare_site if unreduced == "bypassed" else 0,
        )

        def tell() -> None:
            # A bad gradient only counts once it reaches the weights: a scaler or the user may skip the step.
            names = tuple(stream.names[at] for at in broken.value if at not in stream.broken_at_first.value)
            if names and not self._is_broken:
                self._is_broken = True
                outbox.send(own.value or self._non_finite(step, names, site))
            elif own.value and not model.synced and not self._is_broken:  # it may have reached only other ranks' shards
                outbox.post(msgspec.structs.replace(own.value, applied=False))
            if compares and not self._is_broken:
                outbox.post(weights(digests=taken.value, settings=settings.value))

        backlog.after([taken, own, broken, settings], self._probe, tell)
        return taken


def _is_watched_closely(count: int) -> bool:
    return count <= CLOSE_STEPS or count.bit_count() == 1
