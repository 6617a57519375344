"""Reports the plain tensors in a distributed checkpoint, of which torch keeps one rank's."""

import itertools
from typing import Any

import torch

from ddp_notebook._diagnose.faults.unsaved import SavedTensors
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import digests
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls, definitions
from ddp_notebook._taps.listeners import Listener

_MOST_TENSORS = 4096


class Saves(Listener):
    name = "unsaved-state"

    @calls.checkpoint_saving.hear
    def _on_save(self, _: object, planner: Any, state: object, storage: Any = None, *rest: object) -> None:
        self.rest()
        # BatchNorm's statistics differ between ranks, and any rank's will do.
        buffers = {name.rpartition(".")[2] for root in definitions.roots() for name, _ in root.named_buffers()}
        plain = (
            (str(key), digests.of_batch(value).value)
            for key, value in planner.state_dict.items()
            if isinstance(value, torch.Tensor) and is_plain(value) and value.numel() > 1
            if str(key).rpartition(".")[2] not in buffers
        )
        if path := getattr(storage, "checkpoint_id", None):
            outbox.post(SavedTensors(str(path), threads.site(), tuple(itertools.islice(plain, _MOST_TENSORS))))
