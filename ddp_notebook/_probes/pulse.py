"""What a rank says of itself a few times a second, whatever its main thread is doing."""

import psutil
import torch

from ddp_notebook import _pretend_gpus
from ddp_notebook._code import frames
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Beat
from ddp_notebook._stacks import threads
from ddp_notebook._taps.batches import batches
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.waits import waits

INTERVAL = 0.2


class Pulse:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._instruction: list[tuple[int, int]] = []
        self._held = 0

    def beat(self) -> None:
        with frames.reading_other_threads():
            places, blocked, threaded = self._look()
        is_real = not _pretend_gpus.current or _pretend_gpus.current.devices.are_real
        gpu_memory = torch.cuda.memory_reserved() if is_real and torch.cuda.is_initialized() else 0
        memory = self._process.memory_info().rss
        outbox.send(Beat(threads.site_of(places), memory, gpu_memory, blocked, threaded, batches.count, self._held))

    def _look(self) -> tuple[tuple[frames.Place, ...], CallId | None, bool]:
        """It keeps no frame, which would keep its variables alive after it returns."""
        stack, top = frames.main_stack(), frames.main_frame()
        blocked = waits.blocked(top) if collectives.is_up and top else None
        before, self._instruction = self._instruction, [(id(frame), frame.f_lasti) for frame in stack[:1]]
        self._held = self._held + 1 if before == self._instruction else 0
        return frames.users_places(stack), blocked, bool(blocked and waits.other_threads_may_call())
