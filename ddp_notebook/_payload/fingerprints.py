"""Tells whether an object has changed in place, in a time that is bounded whatever its size."""

import copyreg
import pickle
import sys
import types
import zlib
from typing import Any, NamedTuple

import torch

from ddp_notebook._code import sources
from ddp_notebook._internals import names
from ddp_notebook._payload import hooks, tensors

_SMALL = 2**20  # bytes; so much is read of plain data, and as much of arrays
_MOST_OBJECTS = 5000
_SAMPLES = 256  # of each further array
TRAINED = (torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer)


class Fingerprint(NamedTuple):
    checksum: int
    is_small_data: bool  # all of it was read, and no part of it is a model
    has_arrays: bool


def of(value: object) -> Fingerprint:
    """Only those from one process can be compared. No pickling hook of the user's runs."""
    checksum = _Checksum()
    reader = _Reader(checksum, value)
    try:
        reader.dump((len(value) if type(value) in (list, dict, set) else 0, value))  # type: ignore[arg-type]
    except _ReadEnough:
        return Fingerprint(checksum.value, False, reader.array_bytes > 0)
    except Exception:  # the user's containers ran, or are nested too deeply
        return Fingerprint(0, False, False)
    return Fingerprint(checksum.value, reader.is_data and reader.array_bytes <= _SMALL, reader.array_bytes > 0)


class _ReadEnough(BaseException):
    pass


class _Checksum:
    value = size = 0

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        self.value, self.size = zlib.crc32(view[:_SMALL], self.value), self.size + view.nbytes
        if self.size > _SMALL:
            raise _ReadEnough


class _Reader(pickle.Pickler):
    """Pickle walks Python's own containers at C's speed. Every other object is written as a list of its contents."""

    def __init__(self, file: _Checksum, root: object) -> None:
        super().__init__(file, protocol=5)
        self._root, self._objects = root, 0
        self.is_data, self.array_bytes = True, 0

    def reducer_override(self, obj: Any) -> Any:
        if obj is list:
            return NotImplemented
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise _ReadEnough
        self.is_data &= not issubclass(type(obj), TRAINED)
        return list, (), (type(obj).__qualname__, self._contents(obj))

    def _contents(self, obj: Any) -> object:
        kind = type(obj)
        if kind is types.FunctionType:
            is_a_cells = obj.__module__ in sources.MAIN_MODULES
            return (id(obj), hash(obj.__code__)) if is_a_cells else (obj.__module__, obj.__qualname__)
        if issubclass(kind, type):
            is_a_cells = obj.__module__ in sources.MAIN_MODULES
            return _settings_of(obj) if is_a_cells and id(obj) == id(self._root) else (obj.__module__, obj.__qualname__)
        if issubclass(kind, types.ModuleType):
            self.is_data &= obj is not self._root  # each rank has a module of its own
            return id(obj)
        if issubclass(kind, torch.Tensor):
            return self._tensor(obj)
        if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            return obj.shape, obj.dtype.str, zlib.crc32(obj.flat[:: self._step(obj.nbytes, obj.size)].tobytes())
        if issubclass(kind, torch.nn.Module):  # most of its attributes are empty tables of hooks
            return [pair for pair in vars(obj).items() if not issubclass(type(pair[1]), dict) or pair[1]]
        if hooks.are_only_readers(kind):
            try:
                reducer = copyreg.dispatch_table.get(kind)
                reduced = reducer(obj) if reducer else obj.__reduce_ex__(5)
                return reduced if isinstance(reduced, str) else (reduced[:3], [list(it) for it in reduced[3:5] if it])
            except Exception:  # it cannot be pickled, or the user's __getattr__ ran
                pass
        return self._attributes(obj)

    def _attributes(self, obj: Any) -> object:
        items = list(dict.items(obj)) if issubclass(type(obj), dict) else obj[:] if issubclass(type(obj), list) else ()
        if type(obj).__dictoffset__:
            return items, object.__getattribute__(obj, "__dict__")
        self.is_data = False
        return items

    def _tensor(self, tensor: torch.Tensor) -> object:
        self.is_data &= not tensor.requires_grad
        if torch.nn.parameter.is_lazy(tensor):
            return None
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided:
            content = tensors.content_of(tensor.untyped_storage())
            step = self._step(len(content), len(content))
            checksum = zlib.crc32(content[::step].tobytes())
        else:
            step, checksum = 0, id(tensor)
            self.array_bytes += tensor.numel() * tensor.element_size()
        # torch counts the writes that a sample may miss, other than those through `.data`.
        writes = 0 if step == 1 or tensor.is_inference() else names.TENSOR_VERSION.of(tensor)
        return tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, checksum, writes

    def _step(self, size: int, items: int) -> int:
        self.array_bytes += size
        return 1 if self.array_bytes <= _SMALL else items // _SAMPLES | 1


def _settings_of(kind: type) -> object:
    """A class may serve as a configuration, and may be given new methods."""
    return [
        (name, id(value) if hasattr(type(value), "__get__") else value)
        for name, value in vars(kind).items()
        if not name.startswith("_") or type(value) is types.FunctionType
    ]
