"""The trip from the kernel to the ranks."""

import contextlib
import functools
import gc
import io
import mmap
import pickle
import sys
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import cloudpickle
import torch

from ddp_notebook import _frameworks
from ddp_notebook._code import sources
from ddp_notebook._internals import torch_pickling, torch_storage
from ddp_notebook._payload import by_value, code, copies, forked, hooks, mapped_file, reuse, tensors
from ddp_notebook._payload.tensors import TensorPickler, same
from ddp_notebook._remote import wandb_runs


@dataclass(frozen=True)
class Contents:
    """What the pickler met."""

    cells: Mapping[str, tuple[str, str]]  # for `sources.adopt_cells`
    launchers: tuple[str, ...]  # by their class's name
    has_trainer: bool
    copied_bytes: int  # that each rank needs of its own, beside what they share
    class_ids: tuple[int, ...]
    on_gpus: tuple[tuple[int, int], ...]  # storages that a child could not read: each one's identity and place
    tracked_ids: tuple[int, ...] = ()  # for live ranks, as `Reuse` has them
    names_read: tuple[str, ...] = ()


@dataclass(frozen=True)
class Packed:
    file: BinaryIO
    contents: Contents
    classes: tuple[type | None, ...]  # those sent by value, in the order of `Unpacked.classes`
    note: str = ""
    tracked: tuple[object, ...] = ()  # None stands for an object that only a child made


@dataclass(frozen=True)
class Unpacked:
    content: Any
    classes: tuple[type, ...]
    framework_objects: tuple[object, ...]  # Trainers and the like, wherever they sat in `content`
    tracked: tuple[object, ...]


class _RunsAHook(BaseException):
    """No `except Exception` in a reducer may swallow it."""


class _MetALauncher(BaseException):
    """The target will be refused for it, whatever else it holds."""


GuardHooks = Callable[[], Callable[[], object]]  # it gives what the child calls before any hook


@by_value.modules_that_ranks_lack()
def pack(
    content: object,
    file: BinaryIO,
    left_out: Collection[str],
    guard_hooks: GuardHooks,
    *,
    distributed: bool,
    on_rank: reuse.OnRank | None = None,
) -> Packed:
    """`left_out` are globals that the notebook's functions go without. `guard_hooks` is called if a child must pack.

    Raises `forked.Failed`, or the error itself, for what cannot be pickled. With `distributed`, it gets no further than
    the first of `Contents.launchers`.
    """
    new_pickler = functools.partial(
        _TargetPickler, file, left_out, _frameworks.launchers() if distributed else (), on_rank
    )
    with contextlib.suppress(_RunsAHook):
        pickler = new_pickler(may_run_hooks=False)
        return Packed(file, pickler.write(content), _classes(pickler.definitions), tracked=pickler.tracked)

    before_hooks = guard_hooks()

    def in_child() -> Contents:
        before_hooks()
        with _frameworks.without_runs():
            _kept_by_child.append(pickler := new_pickler(may_run_hooks=True, may_read_gpus=False))
            return pickler.write(content)

    on_gpus = torch_storage.on_gpus()
    try:
        contents = forked.run(in_child, file.fileno())
        if all(identity in on_gpus for identity, _ in contents.on_gpus):
            for identity, start in contents.on_gpus:
                mapped_file.write_at(file, start, tensors.content_of(on_gpus[identity]))
            return Packed(
                file, contents, _classes_with(contents.class_ids), tracked=_objects_with(contents.tracked_ids)
            )
        why = "it holds CUDA memory that no tensor leads to"
    except forked.Impossible as impossible:
        why = str(impossible)
    except forked.Failed:
        if not on_gpus:
            raise
        why = "one of its hooks may need CUDA, which a fork cannot use"
    pickler = new_pickler(may_run_hooks=True)
    note = (
        f"The target's pickling hooks ran in the notebook itself, since {why}. Attributes that they set were put back."
    )
    try:
        with _frameworks.without_runs():
            return Packed(file, pickler.write(content), _classes(pickler.definitions), note, pickler.tracked)
    finally:
        for attributes, before in reversed(pickler.attributes):
            attributes.update(before)
            for name in attributes.keys() - before.keys():
                del attributes[name]


def unpack(descriptor: int) -> Unpacked:
    data, buffers = mapped_file.read(descriptor)
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    with copies.without_finalizers(unpickler):
        content = unpickler.load()
        definitions, found, names, submodules, tracked = unpickler.load()
    code.import_submodules(submodules)
    # torch.save and object collectives use plain pickle, which looks for a cell's class in `__main__`.
    vars(sys.modules["__main__"]).update({name: definitions[index] for name, index in names.items()})
    return Unpacked(content, _classes(definitions), found, tracked)


def _classes(definitions: Collection[object]) -> tuple[type, ...]:
    return tuple(definition for definition in definitions if isinstance(definition, type))


def _classes_with(ids: tuple[int, ...]) -> tuple[type | None, ...]:
    """A fork has its parent's addresses. None stands for a class that only the child made."""
    known: dict[int, type] = {}
    waiting: list[type] = [object] if ids else []
    while waiting:
        if id(kind := waiting.pop()) not in known:
            known[id(kind)] = kind
            waiting += type.__subclasses__(kind)
    return tuple(map(known.get, ids))


def _objects_with(ids: tuple[int, ...]) -> tuple[object, ...]:
    wanted = set(ids)
    known = {id(obj): obj for obj in gc.get_objects() if id(obj) in wanted} if ids else {}
    return tuple(map(known.get, ids))


_kept_by_child: list[object] = []  # so that nothing that a hook lets go of is finalized there


class _TargetPickler(TensorPickler):
    def __init__(
        self,
        file: BinaryIO,
        left_out: Collection[str],
        refused: tuple[type, ...],
        on_rank: reuse.OnRank | None,
        *,
        may_run_hooks: bool,
        may_read_gpus: bool = True,
    ) -> None:
        self._stream, self._writer = io.BytesIO(), mapped_file.Writer(file)
        self._unread: dict[int, int] = {}  # the identity of a storage, by the id of the buffer that stands for it
        self._on_gpus: list[tuple[int, int]] = []
        # Not a method, since a cycle would keep the user's objects alive until a collection.
        super().__init__(self._stream, functools.partial(_take, self._writer, self._unread, self._on_gpus))
        self.cells: dict[str, tuple[str, str]] = {}
        self.definitions: list[type | types.FunctionType] = []
        self.framework_objects: list[object] = []
        self.packages: list[str] = []
        self.codes: list[types.CodeType] = []
        self.attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # of objects with hooks, and as they were
        self._left_out, self._may_run_hooks, self._may_read_gpus = left_out, may_run_hooks, may_read_gpus
        self._refused, self._reuse = refused, reuse.Reuse(on_rank) if on_rank else None
        self._has_hook: dict[int, bool] = {}
        self._framework_types = _frameworks.process_bound_types()
        self._stand_ins: dict[int, object] = {}
        self._filenames: dict[str, str] = {}

    @property
    def tracked(self) -> tuple[object, ...]:
        return tuple(self._reuse.objects) if self._reuse else ()

    def write(self, content: object) -> Contents:
        try:
            self.dump(content)
        except _MetALauncher as met:
            return Contents({}, met.args, False, 0, (), ())
        # The pickler's memo outlives a dump, so this second pickle only refers to objects in the first.
        definitions, found = tuple(self.definitions), tuple(self.framework_objects)
        self.dump(
            (definitions, found, self.global_names(), code.submodules_named(self.packages, self.codes), self.tracked)
        )
        self._writer.finish(self._stream.getbuffer())
        return Contents(
            self.cells,
            (),
            any(isinstance(each, _frameworks.trainers()) for each in found),
            self._stream.tell(),
            tuple(map(id, _classes(definitions))),
            tuple(self._on_gpus),
            tuple(map(id, self.tracked)),
            tuple(self._reuse.names if self._reuse else ()),
        )

    def buffer_of(self, storage: torch.UntypedStorage) -> pickle.PickleBuffer:
        if self._may_read_gpus or storage.device.type == "cpu":
            return super().buffer_of(storage)
        buffer = pickle.PickleBuffer(mmap.mmap(-1, storage.nbytes()) if storage.nbytes() else bytearray())
        if storage.nbytes():
            self._unread[id(buffer)] = torch_pickling.identity(storage)
        return buffer

    def global_names(self) -> dict[str, int]:
        """Where a rerun cell left two classes of one name, the name goes to the current one."""
        current = vars(sys.modules["__main__"])
        ordered = sorted(enumerate(self.definitions), key=lambda pair: current.get(pair[1].__qualname__) is pair[1])
        return {
            found.__qualname__: index
            for index, found in ordered
            if found.__module__ in sources.MAIN_MODULES and found.__qualname__.isidentifier()
            if not self._reuse or self._reuse.may_name(found.__qualname__, found)
        }

    def reducer_override(self, obj: object) -> Any:
        kind = type(obj)
        if self._reuse and (known := self._reuse.reduce(obj)):
            return known
        if id(obj) in self._stand_ins:
            return same, (self._stand_ins[id(obj)],)
        if isinstance(obj, types.CodeType):
            self.codes.append(obj)
            # cloudpickle 3.1.3 replaces every file name by "<dynamic-code>".
            return _rebuild_code, (*cloudpickle.Pickler.dispatch_table[kind](obj), self._ship(obj.co_filename))
        if issubclass(kind, self._framework_types):
            if issubclass(kind, self._refused):
                raise _MetALauncher(kind.__name__)
            self.framework_objects.append(obj)
            if framework := _frameworks.of_trainer(kind):
                self._stand_ins |= framework.stand_ins(obj)
        elif type(obj) is types.ModuleType and "__path__" in vars(obj):
            self.packages.append(obj.__name__)
        reduced = wandb_runs.reduce(obj) or super().reducer_override(obj)
        if issubclass(kind, (type, types.FunctionType)):
            if reduced is not NotImplemented and (len(reduced) > 2 or kind is types.FunctionType):
                self.definitions.append(obj)  # type: ignore[arg-type]
            if type(obj) is types.FunctionType:
                code.add_globals_of_class_bodies(obj, reduced)
                code.leave_out_globals(obj, reduced, self._left_out)
                reduced = self._reuse.bind(obj, reduced) if self._reuse else reduced
        elif reduced is NotImplemented:
            self._before_its_hook(obj)
        return reduced

    def _before_its_hook(self, obj: object) -> None:
        kind = type(obj)
        if id(kind) not in self._has_hook:
            self._has_hook[id(kind)] = hooks.has_own(kind) or any(
                each.holds_a_run(kind) for each in _frameworks.FRAMEWORKS
            )
        if self._has_hook[id(kind)]:
            if not self._may_run_hooks:
                raise _RunsAHook
            with contextlib.suppress(AttributeError):
                self.attributes.append((attributes := object.__getattribute__(obj, "__dict__"), dict(attributes)))

    def _ship(self, filename: str) -> str:
        """In a rank a cell's file is called `In[7]`, so that warnings, tracebacks and pdb all say so."""
        if filename not in self._filenames:
            self._filenames[filename] = filename
            for name, text in sources.export_cells([filename]).values():
                shipped = name if self.cells.get(name, (name, text)) == (name, text) else filename
                self._filenames[filename], self.cells[shipped] = shipped, (name, text)
        return self._filenames[filename]


def _take(
    writer: mapped_file.Writer, unread: dict[int, int], on_gpus: list[tuple[int, int]], buffer: pickle.PickleBuffer
) -> bool:
    if id(buffer) not in unread:
        return writer.take(buffer)
    on_gpus.append((unread.pop(id(buffer)), writer.reserve(buffer.raw().nbytes)))
    return False


def _rebuild_code(build: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return build(*arguments).replace(co_filename=filename)
