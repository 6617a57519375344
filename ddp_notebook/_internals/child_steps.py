"""Has a rank's children note their optimizer steps. It imports no torch, which a spawned child may never need."""

import os
import threading
import weakref
from typing import Any

import wrapt

from ddp_notebook._internals import processes


def count_in_children(folder: str, limit: int | None) -> None:
    os.register_at_fork(after_in_child=lambda: _count_here(folder, limit))
    arguments = f"({folder!r}, {limit})"
    processes.run_in_spawned(__name__, lambda: f"_count_here{arguments}, count_in_children{arguments}")


def _count_here(folder: str, limit: int | None) -> None:
    # Building an optimizer imports this module.
    wrapt.register_post_import_hook(lambda _: _hook_optimizers(folder, limit), "torch._dynamo")


def _hook_optimizers(folder: str, limit: int | None) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data import get_worker_info

    from ddp_notebook._internals import torch_distributed

    pid, first = os.getpid(), weakref.WeakSet[Any]()

    def after_step(optimizer: object, *_: object) -> None:
        if os.getpid() != pid or get_worker_info() or (first and optimizer not in first):
            return
        first.add(optimizer)
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, str(pid)), "ab", buffering=0) as file:
            file.write(b".")
            if limit is not None and file.tell() >= limit:
                threading.Event().wait()  # until the rank sees it, and ends the trial

    register_optimizer_step_post_hook(torch_distributed.untraced_hook(after_step, lambda: None))
