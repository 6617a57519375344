"""Reads from a stack who is making a collective, and on what."""

import functools
import itertools
import re
import sys
import zlib
from collections.abc import Sequence
from types import FrameType

from ddp_notebook._code import frames, syntax
from ddp_notebook._frameworks import FRAMEWORKS
from ddp_notebook._internals import interpreter, torch_distributed
from ddp_notebook._stacks import threads

_MAX_SUBJECT = 80
_HELPER = re.compile(r"util|strateg|:(<|wrap|inner$|_inner$|_?call|__call__)")


def current() -> list[FrameType]:
    """Innermost first, without the probes' own frames.

    A frame that holds a list with itself in it is a cycle, and keeps its callers' tensors alive until a collection.
    """
    return list(itertools.dropwhile(lambda frame: frames.is_plumbing(frame.f_code.co_filename), frames.current_stack()))


def innermost() -> FrameType:
    """`current()[0]`, mostly without reading the whole stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frames.is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame or current()[0]


def backward_site() -> int:
    """For calls from autograd's engine. They all have the same stack, so it is read once in a pass."""
    number = torch_distributed.backward_pass()
    return _site_of_pass(number) if number >= 0 else threads.site()


@functools.lru_cache(maxsize=1)
def _site_of_pass(_: int) -> int:
    return threads.site()


def public_name(stack: Sequence[FrameType]) -> str:
    """The `torch.distributed` function that was called; empty for a collective made from C++."""
    name = ""
    for frame in stack:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.endswith("distributed_c10d.py"):
            name = name if function.startswith(("_", "<")) else function
        elif not (file.endswith(("c10d_logger.py", "torch/overrides.py")) or frames.is_plumbing(file)):
            break
    return name


def library(stack: Sequence[FrameType]) -> str:
    """Where a framework's own code makes the call. Its helpers are skipped, since every collective ends in those."""
    called = []
    for frame in stack:
        module, file = str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
        if frames.is_users(file):
            break
        package = module.partition(".")[0]
        if (
            package not in ("torch", "__main__")
            and package not in sys.stdlib_module_names
            and not frames.is_plumbing(file)
        ):
            called.append((module, frame.f_code.co_name))
    if not called:
        return ""
    package = called[-1][0].partition(".")[0]
    own = [(module, name) for module, name in called if module.startswith(package)]
    telling = [name for module, name in own if not _HELPER.search(f"{module}:{name}")] or [own[-1][1]]
    return f"{package}: {' > '.join(reversed(telling[:2]))}"


def gathers_state(stack: Sequence[FrameType]) -> bool:
    """Whether these frames of torch's own make a state dict, or load one."""
    files = (frame.f_code.co_filename for frame in stack)
    return any("/distributed/checkpoint/" in file or file.endswith("_state_dict_utils.py") for file in files)


def subject(stack: Sequence[FrameType]) -> tuple[str, bool]:
    """The name of the metric that is being reduced, where the code says, and whether a loop of the user's gave it."""
    for frame in stack:
        file = frame.f_code.co_filename
        for framework in FRAMEWORKS:
            if name := framework.metric_name(frame):
                return name[:_MAX_SUBJECT], False
        if frames.is_users(file) and (keys := syntax.loop_keys(file, frame.f_lineno)):
            values = map(interpreter.variables(frame).get, keys)
            return next((value[:_MAX_SUBJECT] for value in values if type(value) is str), ""), True
    return "", False


def statements(stack: Sequence[FrameType]) -> int:
    return zlib.crc32("\n".join(syntax.statement(file, line) for file, line, _ in frames.users_places(stack)).encode())


def branches(stack: Sequence[FrameType]) -> tuple[str, ...]:
    return tuple(arm for file, line, _ in frames.users_places(stack)[:4] for arm in syntax.branches(file, line))
