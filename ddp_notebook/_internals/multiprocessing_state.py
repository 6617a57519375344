"""What `multiprocessing` keeps in a process, as far as a forked copy of it has to know."""

import multiprocessing
import sys
from typing import Any


def stand_alone() -> None:
    """Makes this copy open connections of its own to managers, and register nothing with its parent's tracker."""
    if managers := sys.modules.get("multiprocessing.managers"):
        for connections, _ in managers.BaseProxy._address_to_local.values():
            vars(connections).clear()
    from multiprocessing import resource_tracker

    tracker: Any = resource_tracker
    tracker.register = tracker.unregister = lambda name, kind: None


def clean_up() -> None:
    """Removes the semaphores, and stops the managers, that this very process has made. Its parent's are passed over."""
    if util := sys.modules.get("multiprocessing.util"):
        util._run_finalizers(0)


def set_arriving(is_arriving: bool) -> None:
    """As while a spawned child loads, this stops a manager's proxies from counting a reference."""
    vars(multiprocessing.current_process())["_inheriting"] = is_arriving


def first_folder() -> str:
    """What `''` on sys.path means to a spawned process: the working folder when multiprocessing was imported."""
    return multiprocessing.process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]


def of_semaphore(obj: Any) -> tuple[int, ...] | None:
    """The kind, limit, value and holds of the native part of a lock; None for any other object."""
    if type(obj) is not getattr(sys.modules.get("_multiprocessing"), "SemLock", None):
        return None
    return obj.kind, obj.maxvalue, obj._get_value(), obj._count()


def passed_to(process: Any) -> list[Any]:
    """The target and the arguments of a process that has not started."""
    return [vars(process).get(name) for name in ("_target", "_args", "_kwargs")]
