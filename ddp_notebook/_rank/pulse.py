"""What a rank says of itself a few times a second, whatever its main thread is doing."""

import psutil
import torch

from ddp_notebook._events import Beat
from ddp_notebook._rank import frames, outbox
from ddp_notebook._rank.probes import Probes

INTERVAL = 0.2


class Pulse:
    def __init__(self) -> None:
        self.probes: Probes | None = None
        self._process = psutil.Process()

    def beat(self) -> None:
        top = frames.main_frame()
        blocked = self.probes.waits.blocked(top) if self.probes else None
        outbox.send(
            Beat(
                site=frames.site(frames.outward(top)),
                memory=self._process.memory_info().rss,
                gpu_memory=torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0,
                blocked=blocked,
                threaded=bool(blocked and self.probes and self.probes.waits.other_threads_may_call()),
            )
        )
