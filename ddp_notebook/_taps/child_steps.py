"""Has a rank's children note their optimizer steps. It imports no torch, which a spawned child may never need."""

import os
import threading

from ddp_notebook._internals import patching, processes


def count_in_children(folder: str, limit: int | None) -> None:
    os.register_at_fork(after_in_child=lambda: _count_here(folder, limit))
    arguments = f"({folder!r}, {limit})"
    processes.run_in_spawned(__name__, lambda: f"_count_here{arguments}, count_in_children{arguments}")


def _count_here(folder: str, limit: int | None) -> None:
    patching.when_imported("torch._dynamo", lambda _: _listen(folder, limit))  # building an optimizer imports it


def _listen(folder: str, limit: int | None) -> None:
    from torch.utils.data import get_worker_info

    from ddp_notebook._taps.listeners import Listener
    from ddp_notebook._taps.steps import steps

    class Tally(Listener):
        name = "step-counting"

        @steps.counted.hear
        def _add_a_byte(self) -> None:
            if get_worker_info():
                return
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, str(os.getpid())), "ab", buffering=0) as file:
                file.write(b".")
                if limit is not None and file.tell() >= limit:
                    threading.Event().wait()  # until the rank sees it, and ends the trial

    steps.count_afresh()
    Tally().start()
