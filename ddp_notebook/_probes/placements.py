"""Reports the first tensor that a rank puts on each GPU, by each way of getting there."""

import os

from ddp_notebook._code import frames, sources
from ddp_notebook._diagnose.faults.wrong_device import How, LeftBehind, PutOnGpu
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps.devices import devices
from ddp_notebook._taps.listeners import Listener


class Placements(Listener):
    name = "device"

    @devices.first_used.hear
    def _on_first_use(self, gpu: int, name: str, how: How) -> None:
        identity = f"{os.environ.get('GROUP_RANK', 0)}/{name}"
        outbox.send(PutOnGpu(gpu, identity, how, str(gpu) == os.environ.get("LOCAL_RANK"), threads.site()))

    @devices.left_behind.hear
    def _on_left_behind(self, origin: frames.Place) -> None:
        outbox.send(LeftBehind(sources.locate(*origin)))
