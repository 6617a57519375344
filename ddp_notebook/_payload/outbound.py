"""The trip from the kernel to the ranks."""

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from ddp_notebook import _sources
from ddp_notebook._internals import frameworks, hugging_face_trainer
from ddp_notebook._payload import code
from ddp_notebook._payload.tensors import TensorPickler, same


@dataclass(frozen=True)
class Packed:
    data: bytes
    cells: Mapping[str, tuple[str, str]]  # for `_sources.adopt_cells`
    classes: tuple[type, ...]  # those defined in `__main__`, in the order of `Unpacked.classes`
    framework_objects: tuple[object, ...]


@dataclass(frozen=True)
class Unpacked:
    content: Any
    classes: tuple[type, ...]
    framework_objects: tuple[object, ...]  # Trainers and the like, wherever they sat in `content`


@contextlib.contextmanager
def _main_by_value() -> Iterator[None]:
    """A spawned process calls its script `__mp_main__`, which cloudpickle takes for a module that can be imported."""
    main = sys.modules["__main__"]
    if main.__name__ != "__mp_main__" or main.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(main)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(main)


@_main_by_value()
def pack(content: object) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(content)
    # The pickler's memo outlives a dump, so this second pickle only refers to objects in the first.
    definitions, found = tuple(pickler.definitions), tuple(pickler.framework_objects)
    pickler.dump((definitions, found, pickler.global_names(), code.submodules_named(pickler.packages, pickler.codes)))
    return Packed(file.getvalue(), pickler.cells, _classes(definitions), found)


def unpack(data: bytes) -> Unpacked:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    content = unpickler.load()
    definitions, found, names, submodules = unpickler.load()
    code.import_submodules(submodules)
    # torch.save and object collectives use plain pickle, which looks for a cell's class in `__main__`.
    vars(sys.modules["__main__"]).update({name: definitions[index] for name, index in names.items()})
    return Unpacked(content, _classes(definitions), found)


def _classes(definitions: tuple[object, ...]) -> tuple[type, ...]:
    return tuple(definition for definition in definitions if isinstance(definition, type))


class _Pickler(TensorPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cells: dict[str, tuple[str, str]] = {}
        self.definitions: list[type | types.FunctionType] = []
        self.framework_objects: list[object] = []
        self.packages: list[str] = []
        self.codes: list[types.CodeType] = []
        self._framework_types = frameworks.process_bound_types()
        self._stand_ins: dict[int, object] = {}
        self._filenames: dict[str, str] = {}

    def global_names(self) -> dict[str, int]:
        """Where a rerun cell left two classes of one name, the name goes to the current one."""
        current = vars(sys.modules["__main__"])
        ordered = sorted(enumerate(self.definitions), key=lambda pair: current.get(pair[1].__qualname__) is pair[1])
        return {found.__qualname__: index for index, found in ordered if found.__qualname__.isidentifier()}

    def reducer_override(self, obj: object) -> Any:
        kind = type(obj)
        if id(obj) in self._stand_ins:
            return same, (self._stand_ins[id(obj)],)
        if isinstance(obj, types.CodeType):
            self.codes.append(obj)
            # cloudpickle 3.1.3 replaces every file name by "<dynamic-code>".
            return _rebuild_code, (*cloudpickle.Pickler.dispatch_table[kind](obj), self._ship(obj.co_filename))
        if issubclass(kind, (type, types.FunctionType)):
            if getattr(obj, "__module__", None) in _sources.MAIN_MODULES:
                self.definitions.append(obj)  # type: ignore[arg-type]
        elif issubclass(kind, self._framework_types):
            self.framework_objects.append(obj)
            if issubclass(kind, frameworks.hugging_face_trainers()):
                self._stand_ins |= hugging_face_trainer.stand_ins(obj)
        elif type(obj) is types.ModuleType and "__path__" in vars(obj):
            self.packages.append(obj.__name__)
        reduced = super().reducer_override(obj)
        if type(obj) is types.FunctionType:
            code.add_globals_of_class_bodies(obj, reduced)
        return reduced

    def _ship(self, filename: str) -> str:
        """In a rank a cell's file is called `In[7]`, so that warnings, tracebacks and pdb all say so."""
        if filename not in self._filenames:
            self._filenames[filename] = filename
            for name, text in _sources.export_cells([filename]).values():
                shipped = name if self.cells.get(name, (name, text)) == (name, text) else filename
                self._filenames[filename], self.cells[shipped] = shipped, (name, text)
        return self._filenames[filename]


def _rebuild_code(build: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return build(*arguments).replace(co_filename=filename)
