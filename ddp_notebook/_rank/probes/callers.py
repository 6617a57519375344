"""Reads from a stack who is making a collective, and on what."""

from collections.abc import Sequence
from types import FrameType

from ddp_notebook._events import Origin
from ddp_notebook._internals import lightning_trainer, torch_distributed
from ddp_notebook._rank import frames, syntax

_MAX_SUBJECT = 80


def public_name(stack: Sequence[FrameType]) -> str:
    """The `torch.distributed` function that was called; empty for a collective made from C++."""
    name = ""
    for frame in stack:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.endswith("distributed_c10d.py"):
            name = name if function.startswith(("_", "<")) else function
        elif not file.endswith("c10d_logger.py"):
            break
    return name


def origin(stack: Sequence[FrameType]) -> Origin:
    if stack[0].f_code.co_name in torch_distributed.BACKWARD_FUNCTIONS:
        return "gradients"
    found: Origin = "user"
    for frame in stack:
        file = frame.f_code.co_filename
        if frames.is_users(file):
            break
        if file.endswith("algorithms/join.py"):
            return "join"
        if found == "user" and file.endswith("parallel/distributed.py"):
            found = torch_distributed.DDP_FUNCTIONS.get(frame.f_code.co_name, found)
    return found


def library(stack: Sequence[FrameType]) -> str:
    for frame in stack:
        package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        if frames.is_users(frame.f_code.co_filename):
            break
        if package != "torch" and not frames.is_plumbing(frame.f_code.co_filename):
            return f"{package}'s {frame.f_code.co_name}"
    return ""


def is_sharded(stack: Sequence[FrameType]) -> bool:
    return any("/distributed/fsdp/" in frame.f_code.co_filename for frame in stack[:8])


def subject(stack: Sequence[FrameType]) -> str:
    """The name of the metric that is being reduced, where the code says."""
    for frame in stack:
        file = frame.f_code.co_filename
        if file.endswith(lightning_trainer.METRIC_FILE):
            if name := lightning_trainer.metric_name(frame.f_locals):
                return name[:_MAX_SUBJECT]
        elif frames.is_users(file) and (key := syntax.loop_key(file, frame.f_lineno)):
            value = frame.f_locals.get(key)
            return value[:_MAX_SUBJECT] if type(value) is str else ""
    return ""


def branches(stack: Sequence[FrameType]) -> tuple[str, ...]:
    places = [frames.place(frame) for frame in stack if frames.is_users(frame.f_code.co_filename)]
    return tuple(arm for file, line, _ in places[:4] for arm in syntax.branches(file, line))
