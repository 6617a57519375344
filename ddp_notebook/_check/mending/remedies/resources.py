"""Things that belong to this process, of which the other side can have its own."""

import io
import os
import sys
import threading
import types
import weakref
from typing import Any

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.mending import patch
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.mending.remedies import names
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._findings import a

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_LOCKS: dict[type, str] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
_QUEUE = "(type(it), (it.maxsize,), {'queue': it.queue, 'unfinished_tasks': it.unfinished_tasks})"
_RECIPES = {
    ("threading", "Condition"): "(type(it), ())",
    ("threading", "Event"): "(type(it), (), {'_flag': it.is_set()})",
    ("threading", "Semaphore"): "(type(it), (it._value,))",
    ("threading", "BoundedSemaphore"): "(type(it), (it._initial_value,))",
    ("threading", "local"): "(type(it), (), dict(it.__dict__))",
    ("queue", "Queue"): _QUEUE,
    ("queue", "LifoQueue"): _QUEUE,
    ("queue", "PriorityQueue"): _QUEUE,
    ("concurrent.futures.thread", "ThreadPoolExecutor"): "(type(it), (it._max_workers,))",
    ("cProfile", "Profile"): "(type(it), ())",
}
_LARGEST_DATABASE = 1 << 26


def _is(obj: Any, module: str, name: str) -> bool:
    """A subclass may need more than its base's recipe gives."""
    return type(obj) is getattr(sys.modules.get(module), name, None)


def _recipe(draft: PatchDraft, obj: Any) -> tuple[str, str]:
    """A comment, and a reduce value in `it`."""
    stream = next((f"sys.{name.strip('_')}" for name in _STREAMS if getattr(sys, name) is obj), "")
    if name := stream or (anatomy.is_a(obj, types.ModuleType) and obj.__name__):
        return f"The other side uses its own {name}.", f"({draft.use('pkgutil')}.resolve_name, ({name!r},))"
    if maker := _LOCKS.get(type(obj)):
        return "The other side gets a lock of its own.", f"({draft.use('threading')}.{maker}, ())"
    if type(obj) in _FILES:
        return _file(draft, obj)
    if _is(obj, "sqlite3", "Connection"):
        return _database(draft, obj)
    if anatomy.is_from(obj, "loguru._logger", "Logger"):
        recipe = f"({draft.helper_there('bound_logger')}, (it._options[-1],))"
        return "The other side logs through its own loguru.", recipe
    comment = f"The other side gets {a(definitions.name_of(obj))} of its own."
    if known := next((recipe for where, recipe in _RECIPES.items() if _is(obj, *where)), None):
        if anatomy.namespace(obj).get("_initializer"):
            raise Cannot
        return comment, known
    return comment, f"(type(it), ({os.path.abspath(_opened_from(obj))!r},))"


def _opened_from(obj: Any) -> str:
    """The path that is all that its constructor needs."""
    if _is(obj, "torch.utils.tensorboard", "SummaryWriter"):
        return str(obj.log_dir)
    if _is(obj, "tensorboardX", "SummaryWriter"):
        return str(obj.logdir)
    if (_is(obj, "h5py", "File") or _is(obj, "zipfile", "ZipFile")) and obj.mode == "r" and obj.filename:
        return str(obj.filename)
    raise Cannot


def _file(draft: PatchDraft, file: Any) -> tuple[str, str]:
    if file.closed or not isinstance(getattr(file, "name", None), (str, os.PathLike)) or not os.path.exists(file.name):
        raise Cannot
    location, is_text = os.path.abspath(file.name), type(file) is io.TextIOWrapper
    if file.writable() and "r" not in file.mode and not file.readable():
        return "The other side appends to the same file.", f"{draft.helper('appending')}(it, {location!r})"
    mode = ("r+" if file.writable() else "r") + ("" if is_text else "b")
    arguments = f"{location!r}, {mode!r}, {'it.encoding' if is_text else None}, it.tell()"
    return "The other side opens the file again, at its position.", f"({draft.helper_there('reopen')}, ({arguments}))"


def _database(draft: PatchDraft, connection: Any) -> tuple[str, str]:
    if connection.row_factory:
        raise Cannot
    if location := connection.execute("PRAGMA database_list").fetchone()[2]:
        recipe = f"({draft.use('sqlite3')}.connect, ({os.path.abspath(location)!r},))"
        return "The other side connects to the same database.", recipe
    (pages,), (size,) = (connection.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size"))
    if pages * size > _LARGEST_DATABASE:
        raise Cannot
    recipe = f"({draft.helper_there('database_from')}, ('\\n'.join(it.iterdump()),))"
    return "The other side gets a database of its own, with the same rows.", recipe


def make_again(draft: PatchDraft, culprit: Culprit) -> None:
    draft.send_as(culprit.target, *_recipe(draft, culprit.target.obj))


def weak_reference(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if type(place.obj) is not weakref.ref or place.obj.__callback__ is not None:
        raise Cannot
    dead = "(type, (None,))"  # called, NoneType gives None as well
    if place.obj() is not None and id(place.obj()) in draft.graph.survey.visits:
        draft.send_as(place, "The copy refers to the copy.", f"{dead} if it() is None else (type(it), (it(),))")
    else:
        draft.send_as(place, "What it refers to stays here, so the copy's reference is dead.", dead)


def library_internals(draft: PatchDraft, culprit: Culprit) -> None:
    """A library's object can go if all that stops it are locks, weak references and small functions."""
    if not culprit.is_handle:
        raise Cannot
    for each in (culprit, *culprit.inside):
        place = each.source
        inner = Culprit(place, place, each.fault, causes.kind_of(place.obj, each.fault))
        if any(
            anatomy.is_from(link.obj, "threading", name) for link in place.lineage() for name in ("Thread", "Condition")
        ):
            raise Cannot  # its work is done by a thread, which the copy would lack
        if type(place.obj) in _LOCKS:
            make_again(draft, inner)
        elif type(place.obj) is types.FunctionType:
            names.replace(draft, inner)
        else:
            weak_reference(draft, inner)
    draft.patch.is_first_step = False


def spawn_context(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if not anatomy.is_from(culprit.source.obj, "multiprocessing.synchronize", "SemLock"):
        raise Cannot
    if any(each.name != "spawn" for each in draft.workspace.transports):
        raise Cannot
    if definitions.package_of(type(place.obj)) != "multiprocessing":
        raise Cannot
    if anatomy.namespace(place.obj).get("_thread"):
        raise Cannot('Its feeder thread holds its old locks. Make it with get_context("spawn") in the first place.')
    comment = "The same object and contents, with locks that a spawned process can open."
    draft.say(comment, f"{draft.helper('renew_locks')}({patch.path_of(place)})")
