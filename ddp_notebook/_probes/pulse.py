"""What a rank says of itself a few times a second, whatever its main thread is doing."""

import psutil
import torch

from ddp_notebook._code import frames
from ddp_notebook._probes import Probes
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Beat
from ddp_notebook._stacks import threads

INTERVAL = 0.2


class Pulse:
    def __init__(self) -> None:
        self.probes: Probes | None = None
        self._process = psutil.Process()

    def beat(self) -> None:
        waits = self.probes.waits if self.probes else None
        with frames.reading_other_threads():
            stack = list(frames.outward(frames.main_frame()))
            blocked = waits.blocked(stack[0]) if waits and stack else None
            threaded = bool(waits and blocked and waits.other_threads_may_call())
            places = frames.users_places(stack)
            del stack  # a frame that is held keeps its variables alive after it returns
        gpu_memory = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
        memory = self._process.memory_info().rss
        batches = self.probes.probe(Loaders).batches if self.probes else 0
        outbox.send(Beat(threads.site_of(places), memory, gpu_memory, blocked, threaded, batches))
