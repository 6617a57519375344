"""torch's profiler over a rank's first steps."""

import json
import os
from pathlib import Path

import torch

from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Profiled
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

STEPS = 20  # the profiler keeps every event in memory
_ROWS = 25


class Profiler(Listener):
    name = "profile"

    def __init__(self, device: torch.device, scratch: str) -> None:
        self._scratch = scratch
        self._order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        self._running: torch.profiler.profile | None = torch.profiler.profile()
        self._running.start()

    @run.ended.hear
    def _finish(self, failed: bool) -> None:
        profile, self._running = self._running, None
        if profile is None:
            return
        profile.stop()
        file = Path(self._scratch, f"{os.getpid()}.json")
        profile.export_chrome_trace(str(file))
        events = json.loads(file.read_text(errors="replace"), strict=False)["traceEvents"]
        kept = [event for event in events if event.get("name") not in ("process_name", "process_labels")]
        outbox.send(Profiled(profile.key_averages().table(sort_by=self._order, row_limit=_ROWS), json.dumps(kept)))

    @steps.counted.hear
    def _on_step(self) -> None:
        if steps.total == STEPS:
            outbox.note(f"The profile covers the first {STEPS} optimizer steps.")
            self._finish(False)
