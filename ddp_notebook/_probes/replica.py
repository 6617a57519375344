"""Reports digests of one DDP model's weights, so that the kernel can compare them between ranks."""

import zlib
from collections.abc import Mapping
from typing import Any, Literal

import torch

from ddp_notebook._diagnose.faults.divergence import Tracked, Weights
from ddp_notebook._diagnose.faults.non_finite import NonFinite
from ddp_notebook._probes import digests
from ddp_notebook._probes.gradients import Gradients
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import Meeting
from ddp_notebook._stacks import threads

_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")
_MAX_GROUPS = 16
_CLOSELY_WATCHED = 16  # steps


class Stream:
    """A set of parameters whose digests are numbered alike on every rank that has the same set."""

    def __init__(self, model: Meeting, kind: str, parameters: Mapping[str, torch.Tensor], outside: tuple[str, ...]):
        self.names, self.tensors = tuple(parameters), list(parameters.values())
        self.digests = digests.Parameters(self.tensors)
        self.key = f"{kind} {zlib.crc32(ascii(self.names).encode())}"
        self.count = 0
        self.broken_at_first = {at for at, tensor in enumerate(self.tensors) if not tensor.data.sum().isfinite()}
        outbox.post(Tracked(model, self.key, self.names, outside))


class Replica:
    def __init__(self, model: Meeting, held: Mapping[str, torch.Tensor], gradients: Gradients) -> None:
        self._model, self._held, self._gradients = model, held, gradients
        self._forwards = Stream(model, "forward", held, ())
        self._streams: dict[str, Stream] = {}
        self._local_steps = 0
        self._previous, _ = self._forwards.digests.take(whole=False)
        self._is_broken = self._has_optimizer = False
        self.compares = True

    def stream(self, kind: str, parameters: Mapping[str, torch.Tensor]) -> Stream:
        """An optimizer that is built again goes on with the numbers of the one before."""
        held = {id(parameter) for parameter in self._held.values()}
        stream = Stream(self._model, kind, parameters, tuple(n for n, p in parameters.items() if id(p) not in held))
        stream.count = self._streams[stream.key].count if stream.key in self._streams else 0
        self._streams[stream.key] = stream
        return stream

    def on_forward(self) -> None:
        """Only the first after a reduction or a step counts: ranks may accumulate different numbers of batches."""
        gradients = self._gradients
        progress = gradients.reductions + self._local_steps
        if progress != self._forwards.count:
            self._forwards.count = progress
            # Later on, the next step's digests show the same drift, and only name its moment less closely.
            is_routine = self._has_optimizer and not gradients.unreduced and progress > _CLOSELY_WATCHED
            if is_routine and progress.bit_count() > 1:
                return
            taken = self._report(self._forwards, "forward", None)
            if not self._has_optimizer and taken != self._previous:  # the user updates the weights by hand
                self._previous = taken
                gradients.on_step()

    def on_step(self, stream: Stream, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer = True
        self._local_steps += self._gradients.is_fresh and self._gradients.unreduced == "no_sync"
        stream.count += 1
        self._report(stream, "step", optimizer)

    def finish(self) -> None:
        for stream in (self._forwards, *self._streams.values()) if self.compares else ():
            taken, _ = stream.digests.take(whole=True)
            outbox.post(Weights(self._model, stream.key, 0, self._gradients.step, "end", taken, whole=True))

    def _report(self, stream: Stream, moment: Literal["forward", "step"], optimizer: Any) -> tuple[int, ...]:
        if self._is_broken:
            return ()
        gradients = self._gradients
        # Samples miss a drift in a few rows, so all is read after steps 1, 2, 4, 8 and so on.
        whole = stream.digests.is_small or (moment == "step" and stream.count.bit_count() == 1)
        taken, broken = stream.digests.take(whole=whole)
        self._check_finite(stream, broken)
        if self.compares and not self._is_broken:
            outbox.post(
                Weights(
                    self._model,
                    stream.key,
                    stream.count,
                    step=gradients.step,
                    moment=moment,
                    digests=taken,
                    whole=whole,
                    site=threads.site(),
                    settings=_settings(optimizer) if optimizer else (),
                    unreduced=gradients.unreduced,
                    backward_site=gradients.backward_site,
                )
            )
        return taken

    def _check_finite(self, stream: Stream, broken: list[int]) -> None:
        """A bad gradient only counts once it reaches the weights: a scaler or the user may skip the step."""
        gradients = self._gradients
        if not gradients.all_finite():
            broken = [at for at, tensor in enumerate(stream.tensors) if not tensor.data.isfinite().all()]
        if names := tuple(stream.names[at] for at in broken if at not in stream.broken_at_first):
            self._is_broken = True
            own = gradients.non_finite(applied=True)
            outbox.send(own or NonFinite(self._model, gradients.step, names, threads.site(), "weights"))


def _settings(optimizer: torch.optim.Optimizer) -> tuple[tuple[str, str], ...]:
    groups = optimizer.param_groups[:_MAX_GROUPS]
    return tuple(
        (name, ", ".join(_text(group.get(name)) for group in groups)) for name in _SETTINGS if name in groups[0]
    )


def _text(value: object) -> str:
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    return f"{value:.12g}" if isinstance(value, float) else str(value)
