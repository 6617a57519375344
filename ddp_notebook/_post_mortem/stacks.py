"""Reads a stack that comes from another process, and perhaps from another machine."""

import functools
import linecache
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ddp_notebook._code import sources
from ddp_notebook._findings import Location
from ddp_notebook._protocol.events import Origin, Thread

# Any machine's Python, a torch that was built in place, and the launchers' commands.
_NOT_THE_USERS = re.compile(r"/lib/python3[\d.]*t?/|(^|/)torch/|/bin/[\w-]+$|^[^.]*$|\.(cpp|cc?|h|so)$")
_TORCH_OR_PYTHON = re.compile(r"(^|/)torch/|/lib/python3[\d.]*t?/(?!site-packages|dist-packages)|^<|/bin/|^[^.]*$")
_LARGEST_SOURCE = 4 * 2**20
_PRIMITIVES = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier", "reduce", "gather")
_OF_BACKWARD = ("autograd/graph.py", "autograd/__init__.py")
_OF_DDP: dict[str, Origin] = {
    "_sync_module_buffers": "buffers",
    "_sync_buffers": "buffers",
    "_pre_forward": "buckets",
    "__init__": "setup",
}


def thread(name: str, frames: Iterable[Location]) -> Thread:
    """`frames` run outermost first. Where the program itself is an installed package, its frames are the user's."""
    every = tuple(frames)
    users = tuple(frame for frame in every if sources.is_users(frame.file) and not _NOT_THE_USERS.search(frame.file))
    return Thread(name, every, users or tuple(frame for frame in every if not _TORCH_OR_PYTHON.search(frame.file)))


def with_source(frame: Location, since: float) -> Location:
    """With its line's text, if the file is on this machine and has not changed since that time."""
    if frame.source or not is_unchanged(frame.file, since):
        return frame
    return replace(frame, source=linecache.getline(frame.file, frame.line).strip())


def is_unchanged(file: str, since: float) -> bool:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return False
    linecache.checkcache(file)
    return (
        file.endswith(".py") and os.path.isfile(file) and status.st_mtime <= since and status.st_size < _LARGEST_SOURCE
    )


def collective_in(frames: Sequence[Location]) -> str:
    """The call in which torch has this stack wait for other ranks, by the name that the user knows."""
    innermost = frames[-1] if frames else Location("", 0, "")
    if innermost.file.endswith("distributed/rendezvous.py"):
        return "init_process_group"
    if innermost.file.endswith("distributed/distributed_c10d.py"):
        own = [frame.function for frame in frames if frame.file == innermost.file]
        return next((name for name in own if not name.startswith("_")), own[0].lstrip("_"))
    if innermost.file.endswith(_OF_BACKWARD):
        return "backward"
    if innermost.file.endswith(("parallel/distributed.py", "distributed/utils.py")):
        return "DDP's constructor" if origin_of(frames) == "setup" else "DDP's forward"
    return ""


def origin_of(frames: Sequence[Location]) -> Origin:
    if any("/distributed/checkpoint/" in frame.file or frame.file.endswith("_state_dict_utils.py") for frame in frames):
        return "state"
    for frame in reversed(frames):
        if frame.file.endswith("parallel/distributed.py") and (origin := _OF_DDP.get(frame.function.split(".")[-1])):
            return origin
    return "gradients" if frames and frames[-1].file.endswith(_OF_BACKWARD) else "user"


@functools.lru_cache(maxsize=256)
def primitive(operation: str) -> str:
    """`all_gather` for `all_gather_object`, and for NCCL's `_ALLGATHER_BASE`."""
    letters = operation.lower().replace("_", "")
    if letters == "allreducebarrier":
        return "barrier"
    return next((name for name in _PRIMITIVES if name.replace("_", "") in letters), operation.lower())
