"""Things that belong to this process, of which the other side can have its own."""

import io
import os
import sys
import threading
import types
import weakref
from typing import Any, NamedTuple

from ddp_notebook._check.assigning import Cannot
from ddp_notebook._check.blame import causes
from ddp_notebook._check.blame.culprits import Culprit
from ddp_notebook._check.mending import patch, values
from ddp_notebook._check.mending.patch import PatchDraft
from ddp_notebook._check.mending.remedies import names
from ddp_notebook._check.objects import anatomy, definitions

_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_STARTS_EMPTY = (("threading", "Condition"), ("threading", "Event"), ("threading", "local"), ("cProfile", "Profile"))
_LARGEST_DATABASE = 1 << 26


class _Recipe(NamedTuple):
    comment: str
    make: str
    arguments: tuple[str, ...] = ()


def _is(obj: Any, module: str, name: str) -> bool:
    """A subclass may need more than its base's recipe gives."""
    return type(obj) is getattr(sys.modules.get(module), name, None)


def _recipe(draft: PatchDraft, obj: Any, path: str) -> _Recipe:
    kind, use = type(obj), draft.use
    if name := patch.standard_stream(obj) or (anatomy.is_a(obj, types.ModuleType) and obj.__name__):
        return _Recipe(f"The other side uses its own {name}.", f"{use('pkgutil')}.resolve_name", (repr(name),))
    if kind in _FILES:
        return _file(draft, obj, path)
    if _is(obj, "sqlite3", "Connection"):
        return _database(draft, obj, path)
    if anatomy.is_from(obj, "loguru._logger", "Logger"):
        extra = values.expression(obj._options[-1], use)
        return _Recipe("The other side logs through its own loguru.", draft.helper_there("bound_logger"), (extra,))
    comment = f"The other side gets a {definitions.name_of(obj)} of its own."
    arguments = _constructor_arguments(obj)
    maker = values.expression(kind, use) if kind is not threading.local else f"{use('threading')}.local"
    return _Recipe(comment, maker, tuple(values.expression(each, use) for each in arguments))


def _constructor_arguments(obj: Any) -> tuple[Any, ...]:
    if any(_is(obj, *where) for where in _STARTS_EMPTY) and not (_is(obj, "threading", "Event") and obj.is_set()):
        return ()
    if _is(obj, "threading", "Semaphore") or _is(obj, "threading", "BoundedSemaphore"):
        return (getattr(obj, "_initial_value", obj._value),)
    if any(_is(obj, "queue", name) for name in ("Queue", "LifoQueue", "PriorityQueue")) and not obj.queue:
        return (obj.maxsize,)
    if _is(obj, "concurrent.futures.thread", "ThreadPoolExecutor") and not getattr(obj, "_initializer", None):
        return (obj._max_workers,)
    if _is(obj, "torch.utils.tensorboard", "SummaryWriter"):
        return (os.path.abspath(obj.log_dir),)
    if _is(obj, "tensorboardX", "SummaryWriter"):
        return (os.path.abspath(obj.logdir),)
    if _is(obj, "h5py", "File") and obj.mode == "r":
        return os.path.abspath(obj.filename), "r"
    if _is(obj, "zipfile", "ZipFile") and obj.mode == "r" and obj.filename:
        return (os.path.abspath(obj.filename),)
    raise Cannot


def _location(file: Any) -> str:
    if file.closed or not isinstance(getattr(file, "name", None), (str, os.PathLike)) or not os.path.exists(file.name):
        raise Cannot
    return str(os.path.abspath(file.name))


def _is_log(file: Any) -> bool:
    return bool(file.writable()) and "r" not in file.mode and not file.readable()


def _file(draft: PatchDraft, file: Any, path: str) -> _Recipe:
    location, is_text = repr(_location(file)), type(file) is io.TextIOWrapper
    if _is_log(file):
        mode = ("'a'", "1", repr(file.encoding)) if is_text else ("'ab'", "0")
        return _Recipe("The other side appends to the same file.", f"{draft.use('io')}.open", (location, *mode))
    mode_there = ("r+" if file.writable() else "r") + ("" if is_text else "b")
    arguments = location, repr(mode_there), repr(file.encoding if is_text else None), f"{path}.tell()"
    return _Recipe("The other side opens the file again, at this position.", draft.helper_there("reopen"), arguments)


def _database(draft: PatchDraft, connection: Any, path: str) -> _Recipe:
    if connection.row_factory:
        raise Cannot
    if location := connection.execute("PRAGMA database_list").fetchone()[2]:
        location = os.path.abspath(location)
        return _Recipe(
            "The other side connects to the same database.", f"{draft.use('sqlite3')}.connect", (repr(location),)
        )
    (pages,), (size,) = (connection.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size"))
    if pages * size > _LARGEST_DATABASE:
        raise Cannot
    comment = "The other side gets a database of its own, with the rows that this one has now."
    return _Recipe(comment, draft.helper_there("database_from"), (f'"\\n".join({path}.iterdump())',))


def share_log(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if type(place.obj) not in _FILES or not (_location(place.obj) and _is_log(place.obj)) or os.name != "posix":
        raise Cannot
    draft.say("The other side appends to the same file.", f"{draft.helper('share_for_appending')}({patch.own(place)})")


def tell(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if anatomy.is_from(place.obj, "loguru._logger", "Logger") and place.obj is sys.modules["loguru"].logger:
        raise Cannot  # all who import it would be affected
    comment, make, arguments = _recipe(draft, place.obj, patch.own(place))
    draft.send_as(place, comment, make, *arguments)


def wrap(draft: PatchDraft, culprit: Culprit) -> None:
    """For what cannot be given an attribute."""
    place = culprit.target
    if maker := values.LOCKS.get(type(place.obj)):
        value = f"{draft.helper('SendableLock')}({place.path}, {draft.use('threading')}.{maker})"
        draft.put(place, value, "The other side gets a lock of its own.")
        return
    comment, make, arguments = _recipe(draft, place.obj, place.path)
    try:
        draft.in_copies(place, comment, f"{draft.helper('Call')}({', '.join([make, *arguments])})")
    except Cannot:
        draft.patch.lines.clear()
        draft.patch.helpers = {name: text for name, text in draft.patch.helpers.items() if name in make}
        draft.put(place, f"{draft.helper('Remade')}({', '.join([place.path, make, *arguments])})", comment)


def weak_reference(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    if type(place.obj) is not weakref.ref or place.obj.__callback__ is not None:
        raise Cannot
    if (referent := place.obj()) is None:
        draft.put(place, "type(None)", "The reference is dead. Called, this gives None as well.")
        return
    along = id(referent) in draft.graph.survey.visits
    comment = (
        "The copy refers to the copy." if along else "What it refers to stays here, so the copy's reference is dead."
    )
    draft.put(place, f"{draft.helper('sendable_reference')}({place.path}(), along={along})", comment)


def inner_workings(draft: PatchDraft, culprit: Culprit) -> None:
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
        if type(place.obj) in values.LOCKS:
            wrap(draft, inner)
        elif type(place.obj) is types.FunctionType:
            names.replace(draft, inner)
        else:
            weak_reference(draft, inner)
    draft.patch.is_first_step = False


def spawn_context(draft: PatchDraft, culprit: Culprit) -> None:
    place = culprit.target
    obj, path, name = place.obj, place.path, definitions.name_of(place.obj)
    if "fork context" not in culprit.fault.error:
        raise Cannot
    if name == "Synchronized":
        call = f"Value(type({path}.get_obj()), {path}.value)"
    elif name in ("SynchronizedArray", "SynchronizedString"):
        call = f"Array({path}.get_obj()._type_, {path}[:])"
    elif name in ("Lock", "RLock", "Condition") or (name == "Event" and not obj._flag._semlock._get_value()):
        call = f"{name}()"
    elif name in ("Queue", "JoinableQueue", "SimpleQueue"):
        call = f"{name}({obj._maxsize if getattr(obj, '_maxsize', 1 << 30) < 1 << 14 else ''})"
    else:
        raise Cannot
    value = f'{draft.use("multiprocessing")}.get_context("spawn").{call}'
    draft.put(place, value, "Made again in the spawn context, whose processes can share it.")
    for variable, held in draft.workspace.names.items():
        if held is obj and variable != path and not variable.startswith("_"):
            draft.say("", f"{variable} = {path}")
