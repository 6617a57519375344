"""A rank's stacks as events."""

import itertools
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from ddp_notebook._code import sources
from ddp_notebook._code.frames import (
    Place,
    current_places,
    is_plumbing,
    is_users,
    main_stack,
    of_other_threads,
    outward,
    place,
    reading_other_threads,
    users_places,
)
from ddp_notebook._findings import Location
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Site, Stacks, Thread

SIDE_THREAD = "ddp_notebook"
_MAX_SITES = 20_000
_MAX_STACK_FRAMES = 200
_sites: dict[tuple[Place, ...], int] = {(): 0}
_numbers = itertools.count(1)
_pinned: list[Place] = []


def site(stack: Iterable[FrameType] | None = None) -> int:
    """The number of the user's frames in `stack`, which defaults to the caller's."""
    return site_of(users_places(stack) if stack else current_places())


def site_of(key: tuple[Place, ...]) -> int:
    number = _sites.get(key)
    if number is None:
        if len(_sites) >= _MAX_SITES:
            return 0
        number = next(_numbers)
        outbox.post(Site(number, tuple(sources.locate(*entry) for entry in reversed(key))))
        _sites[key] = number
    return number


def places_seen() -> set[Place]:
    """Those of every site so far."""
    return {entry for key in list(_sites) for entry in key}


def of_main() -> tuple[Location, ...]:
    """The user's frames in the main thread, outermost first, from any thread."""
    with reading_other_threads():
        return thread("main", map(place, reversed(main_stack()))).users


def thread(name: str, places: Iterable[Place]) -> Thread:
    """`places` run outermost first. Our own frames, and those that only started the user's code, are left out."""
    kept = [entry for entry in places if not is_plumbing(entry[0])]
    first = next((index for index, entry in enumerate(kept) if is_users(entry[0])), 0)
    located = [(sources.locate(*entry), is_users(entry[0])) for entry in kept[first:][-_MAX_STACK_FRAMES:]]
    return Thread(name, tuple(where for where, _ in located), tuple(where for where, users in located if users))


def stacks_at(error: BaseException) -> Stacks:
    """Where the main thread was when `error` was raised in it."""
    return Stacks((thread("main", _places(error)),))


def pin_main_stack(error: BaseException | None) -> None:
    """Once `error` has ended the user's code, the main thread only runs ours, so it is shown where that was raised."""
    _pinned[:] = _places(error) if isinstance(error, Exception) else ()


def _places(error: BaseException) -> list[Place]:
    return [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]


@reading_other_threads()
def stacks() -> Stacks:
    tops = of_other_threads()
    others = (
        each for each in threading.enumerate() if each is not threading.main_thread() and each.name != SIDE_THREAD
    )
    named = [("main", main_stack()), *((each.name, list(outward(tops.get(each.ident or 0)))) for each in others)]
    threads = [thread(name, map(place, _up_to_debugger(reversed(stack)))) for name, stack in named]
    if _pinned:
        threads[0] = thread("main", _pinned)
    return Stacks(tuple(threads))


def _up_to_debugger(stack: Iterable[FrameType]) -> Iterable[FrameType]:
    return itertools.takewhile(lambda frame: frame.f_globals.get("__name__") not in ("bdb", "pdb"), stack)
