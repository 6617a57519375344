"""Reads a rank's stacks in the user's terms."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

from ddp_notebook._code import sources
from ddp_notebook._findings import Location

Place = tuple[str, int, str]  # file, line, function
_MAX_SITE_FRAMES = 12

is_users = functools.cache(sources.is_users)
_reading = threading.RLock()
_floor = 0


@functools.cache
def is_plumbing(filename: str) -> bool:
    """Our own frames, and those of the wrapper that keeps torch.compile out of them."""
    return sources.is_ours(filename) or filename.endswith("_dynamo/eval_frame.py")


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


@contextlib.contextmanager
def reading_other_threads() -> Iterator[None]:
    """Before Python 3.12, making a frame object can start a collection, which can let the frame's own thread run on
    and pop it. The interpreter then crashes."""
    with _reading:
        pauses = sys.version_info < (3, 12) and gc.isenabled()
        if pauses:
            gc.disable()
        try:
            yield
        finally:
            if pauses:
                gc.enable()


def of_other_threads() -> dict[int, FrameType]:
    """Each one's innermost frame. With the caller's own among them, a cycle would keep all their variables alive."""
    return {thread: frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()}


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def is_native(frame: FrameType) -> bool:
    """For a frame outside the main thread: whether C++ started its thread."""
    return list(outward(frame))[-1].f_code.co_name != "_bootstrap"


def main_stack() -> list[FrameType]:
    """Innermost first, from another thread. It begins with a hook of the user's that autograd is running for a GPU."""
    stack, main = list(outward(main_frame())), threading.main_thread().ident
    if stack and stack[0].f_code.co_name == "_engine_run_backward":
        for thread, top in of_other_threads().items():
            if thread != main and is_native(top) and any(map(runs_users_code, outward(top))):
                return [*outward(top), *stack]
    return stack


def current_stack() -> list[FrameType]:
    """Innermost first. On a GPU, backward runs in a thread of its own, on behalf of the main one."""
    stack = [frame := sys._getframe(1)]
    while frame.f_back:  # several times in each step, so without a generator
        stack.append(frame := frame.f_back)
    if frame.f_code.co_name != "_bootstrap" and threading.get_ident() != threading.main_thread().ident:
        with reading_other_threads():
            stack += outward(main_frame())
    return stack


@contextlib.contextmanager
def from_here() -> Iterator[None]:
    """Inside, the user's frames that are running now are left out of every site."""
    global _floor
    _floor = next((id(frame) for frame in current_stack() if is_users(frame.f_code.co_filename)), 0)
    try:
        yield
    finally:
        _floor = 0


def users_places(stack: Iterable[FrameType]) -> tuple[Place, ...]:
    """Innermost first, as `stack` is."""
    if _floor:
        stack = itertools.takewhile(lambda frame: id(frame) != _floor, stack)
    return tuple([place(frame) for frame in stack if is_users(frame.f_code.co_filename)][:_MAX_SITE_FRAMES])


def current_places() -> tuple[Place, ...]:
    """`users_places(current_stack())`, which is asked for several times in each step."""
    if _floor or threading.get_ident() != threading.main_thread().ident:
        return users_places(current_stack())
    places, frame = [], sys._getframe().f_back
    while frame:
        if is_users(frame.f_code.co_filename):
            places.append(place(frame))
        frame = frame.f_back
    return tuple(places[:_MAX_SITE_FRAMES])


def users() -> tuple[Location, ...]:
    """The user's frames that led to the caller, outermost first."""
    return tuple(sources.locate(*entry) for entry in reversed(current_places()))


def callers() -> Iterator[FrameType]:
    """Those that are not ours, innermost first."""
    return (frame for frame in outward(sys._getframe(1)) if not is_plumbing(frame.f_code.co_filename))


def runs_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename)


def user_line() -> Location | None:
    return next((locate(frame) for frame in callers() if runs_users_code(frame)), None)


def locate(frame: FrameType, line: int | None = None) -> Location:
    return sources.locate(frame.f_code.co_filename, line or frame.f_lineno, frame.f_code.co_name)
