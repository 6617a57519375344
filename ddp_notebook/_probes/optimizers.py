"""Reports what optimizers and scalers go by, where each rank steps a part of its own."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.optimizers import Tuned
from ddp_notebook._internals import names
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Share
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._probes import backlog
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads
from ddp_notebook._taps import channels
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import is_reported, steps

Settings = Reading[tuple[tuple[str, str], ...]]
_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")
_MAX_GROUPS = 16


class Optimizers(Listener):
    name = "optimizer"

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), by_hand]

    @training.stepped.hear
    def _on_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        share = next((each for each in shares if _is_divided(each)), None)
        if share is None or not is_reported(steps.total):
            return
        # Ranks whose optimizers are laid out differently are not compared.
        layout = ascii((list(share.parameters), [len(group["params"]) for group in optimizer.param_groups]))
        counts = [state["step"] for state in optimizer.state.values() if "step" in state] if steps.count == 1 else []
        own = _read({"count of steps": [_most(counts)]} if counts else {}, after=settings(optimizer))
        self._tell(share.model.ranks, type(optimizer).__name__, zlib.crc32(layout.encode()), own, is_scaler=False)

    @steps.scaled.hear
    def _on_scaled(self, scaler: Any, is_skipped: bool | torch.Tensor) -> None:
        model = next(iter(training.models()), None)
        if model is None or not is_reported(steps.total) or (scale := names.SCALE.of(scaler)) is None:
            return
        if len(model.ranks[0].members) > 1:
            ranks = model.ranks if not model.synced else None
        else:
            ranks = channels.of_mesh(tuple(range(dist.get_world_size()))) if by_hand.linked else None
        if ranks:
            own = _read({"scale": [scale], "skipped": [is_skipped > 0]})
            self._tell(ranks, type(scaler).__name__, 0, own, is_scaler=True)

    def _tell(self, ranks: CallId, name: str, layout: int, own: Settings, *, is_scaler: bool) -> None:
        event = functools.partial(Tuned, ranks, name, layout, steps.total, threads.site(), is_scaler)
        backlog.after([own], self, lambda: outbox.post(event(own.value)))


def _is_divided(share: Share) -> bool:
    return share.model.steps_a_shard or (share.kind == "mesh" and share.among != share.model.ranks)


def settings(optimizer: Optimizer | None) -> Settings:
    groups = optimizer.param_groups[:_MAX_GROUPS] if optimizer else [{}]
    return _read({name: [group.get(name) for group in groups] for name in _SETTINGS if name in groups[0]})


def _read(values: dict[str, list[Any]], after: Settings | None = None) -> Settings:
    now = {name: list(map(_copy, each)) for name, each in values.items()}
    tensors = (value for each in now.values() for value in each if isinstance(value, torch.Tensor))

    def read() -> tuple[tuple[str, str], ...]:
        return *(after.value if after else ()), *((name, ", ".join(map(_text, each))) for name, each in now.items())

    return Reading(tensors, read, after)


def _most(counts: list[Any]) -> object:
    is_plain = all(type(count) is torch.Tensor and count.device == counts[0].device for count in counts)
    return torch.stack(counts).max() if is_plain else counts[0] if type(counts[0]) is int else None


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _text(value: object) -> str:
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    return f"{value:.12g}" if isinstance(value, float) else str(value)
