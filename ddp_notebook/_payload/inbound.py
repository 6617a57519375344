"""The trip of a rank's return value back to the kernel."""

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from ddp_notebook._payload import copies
from ddp_notebook._payload.tensors import TensorPickler, same


class TooLarge(Exception):
    """The value's tensors take more than was allowed."""


def pack(value: object, classes: Sequence[type], most: float = math.inf) -> bytes:
    """`classes` came from the kernel. Sent back by value, they would overwrite the methods of the originals."""
    file = io.BytesIO()
    _ValuePickler(file, classes, most).dump(value)
    return file.getvalue()


def unpack(data: bytes, classes: Sequence[type | None]) -> Any:
    unpickler = _ValueUnpickler(io.BytesIO(data), classes)
    with copies.without_finalizers(unpickler):
        return unpickler.load()


class _ValuePickler(TensorPickler):
    def __init__(self, file: io.BytesIO, classes: Sequence[type], room: float) -> None:
        super().__init__(file)
        self._room = room
        self._indices = {id(kind): index for index, kind in enumerate(classes)}

    def buffer_of(self, storage: torch.UntypedStorage) -> pickle.PickleBuffer:
        self._room -= storage.nbytes()
        if self._room < 0:
            raise TooLarge
        return super().buffer_of(storage)

    def reducer_override(self, obj: object) -> Any:
        if id(obj) in self._indices:
            return _kernels_class, (self._indices[id(obj)],)
        if type(obj) is torch.nn.parallel.DistributedDataParallel:
            # The wrapper cannot exist without its process group, so the module comes back bare.
            return same, (obj.module,)
        return super().reducer_override(obj)


class _ValueUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, classes: Sequence[type | None]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _kernels_class.__name__):
            return self._classes.__getitem__
        return super().find_class(module, name)


def _kernels_class(index: int) -> type:
    raise pickle.UnpicklingError("Only the kernel that started a trial can load its values.")
