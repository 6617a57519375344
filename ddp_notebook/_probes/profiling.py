"""torch's profiler over a rank's first steps."""

import json
import os
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp_notebook._probes import seams
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Profiled

STEPS = 20  # the profiler keeps every event in memory
_ROWS = 25


class Profiler:
    def __init__(self, device: torch.device, scratch: str) -> None:
        self._scratch, self._steps = scratch, 0
        self._order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        self._running: torch.profiler.profile | None = torch.profiler.profile()
        self._running.start()
        register_optimizer_step_post_hook(seams.step_hook("profile", self._on_step))

    @seams.guarded("profile")
    def finish(self) -> None:
        profile, self._running = self._running, None
        if profile is None:
            return
        profile.stop()
        file = Path(self._scratch, f"{os.getpid()}.json")
        profile.export_chrome_trace(str(file))
        events = json.loads(file.read_text(errors="replace"), strict=False)["traceEvents"]
        kept = [event for event in events if event.get("name") not in ("process_name", "process_labels")]
        outbox.send(Profiled(profile.key_averages().table(sort_by=self._order, row_limit=_ROWS), json.dumps(kept)))

    def _on_step(self, *_: object) -> None:
        self._steps += 1
        if self._steps == STEPS:
            outbox.note(f"The profile covers the first {STEPS} optimizer steps.")
            self.finish()
