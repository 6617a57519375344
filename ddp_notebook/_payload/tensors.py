"""Pickles each storage once, so that views stay views, and loads it onto the receiver's own device."""

import ctypes
import pickle
from typing import Any

import cloudpickle
import torch

from ddp_notebook._internals import torch_storage
from ddp_notebook._payload import extras

_accelerator = torch.device("cpu")


def receive_on(device: torch.device) -> None:
    """Tensors that were on any GPU are loaded onto `device`. Until this is called, that is the CPU."""
    global _accelerator
    _accelerator = device


def same(replacement: object) -> object:
    """What an object reduces to when another is sent in its place."""
    return replacement


class TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The base for both directions. Plain pickle writes a storage again for each view of it, which unties them."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self._storages: dict[int, _Bytes] = {}

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is torch.storage.TypedStorage:
            storage = torch_storage.untyped(obj)
            if storage.device.type != "meta":
                held = self._storages.setdefault(torch_storage.identity(storage), _Bytes(storage))
                return torch_storage.typed, (held, obj.dtype)
        return extras.reduce(obj) or super().reducer_override(obj)


class _Bytes:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        on_accelerator = self._storage.device.type != "cpu"
        self._host = self._storage.cpu()  # kept, because the buffer below does not own its memory
        view = (ctypes.c_char * self._host.nbytes()).from_address(self._host.data_ptr())
        return _restore, (pickle.PickleBuffer(view), on_accelerator)


def _restore(content: bytearray, on_accelerator: bool) -> torch.UntypedStorage:
    host = torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8)
    # A copy, so that the storage is aligned and resizable like any other.
    return host.to(_accelerator if on_accelerator else "cpu", copy=True).untyped_storage()
