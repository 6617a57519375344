"""Reads a rank's stacks in the user's terms."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from ddp_notebook._code import sources
from ddp_notebook._findings import Location
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Site, Stacks, Thread

Place = tuple[str, int, str]  # file, line, function
SIDE_THREAD = "ddp_notebook"
_MAX_SITES = 20_000
_MAX_SITE_FRAMES = 12
_MAX_STACK_FRAMES = 200

is_users = functools.cache(sources.is_users)
_sites: dict[tuple[Place, ...], int] = {(): 0}
_numbers = itertools.count(1)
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


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def current_stack() -> list[FrameType]:
    """Innermost first. On a GPU, backward runs in a thread of its own, on behalf of the main one."""
    stack = [frame := sys._getframe(1)]
    while frame.f_back:  # several times in each step, so without a generator
        stack.append(frame := frame.f_back)
    if stack[-1].f_code.co_name != "_bootstrap" and threading.get_ident() != threading.main_thread().ident:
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


def users() -> tuple[Location, ...]:
    """The user's frames that led to the caller, outermost first."""
    return tuple(sources.locate(*entry) for entry in reversed(users_places(current_stack())))


def site(stack: Iterable[FrameType] | None = None) -> int:
    """The number of the user's frames in `stack`, which defaults to the caller's."""
    return site_of(users_places(stack or current_stack()))


def site_of(key: tuple[Place, ...]) -> int:
    number = _sites.get(key)
    if number is None:
        if len(_sites) >= _MAX_SITES:
            return 0
        number = next(_numbers)
        outbox.post(Site(number, tuple(sources.locate(*entry) for entry in reversed(key))))
        _sites[key] = number
    return number


def thread(name: str, places: Iterable[Place]) -> Thread:
    """`places` run outermost first. Our own frames, and those that only started the user's code, are left out."""
    kept = [entry for entry in places if not is_plumbing(entry[0])]
    first = next((index for index, entry in enumerate(kept) if is_users(entry[0])), 0)
    located = [(sources.locate(*entry), is_users(entry[0])) for entry in kept[first:][-_MAX_STACK_FRAMES:]]
    return Thread(name, tuple(where for where, _ in located), tuple(where for where, users in located if users))


def stacks_at(error: BaseException) -> Stacks:
    """Where the main thread was when `error` was raised in it."""
    walked = traceback.walk_tb(error.__traceback__)
    return Stacks((thread("main", [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in walked]),))


@reading_other_threads()
def stacks() -> Stacks:
    tops = sys._current_frames()
    threads = [
        thread(
            "main" if running is threading.main_thread() else running.name,
            reversed([place(frame) for frame in outward(tops.get(running.ident or 0))]),
        )
        for running in threading.enumerate()
        if running.name != SIDE_THREAD
    ]
    return Stacks(tuple(threads))
