"""Pickles each storage once, so that views stay views, and loads it onto the receiver's own device."""

import ctypes
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from ddp_notebook._internals import torch_pickling, torch_storage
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

    def __init__(self, file: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._storages: dict[int, _Bytes] = {}

    def buffer_of(self, storage: torch.UntypedStorage) -> pickle.PickleBuffer:
        return pickle.PickleBuffer(content_of(storage))

    def reducer_override(self, obj: object) -> Any:
        if type(obj) is torch.storage.TypedStorage:
            storage = torch_pickling.untyped(obj)
            if storage.device.type != "meta":
                held = self._storages.setdefault(torch_pickling.identity(storage), _Bytes(storage))
                return torch_storage.typed, (held, obj.dtype)
        if type(obj) is _Bytes:
            return _restore, (self.buffer_of(obj.storage), obj.storage.device.type != "cpu")
        return extras.reduce(obj) or super().reducer_override(obj)


def content_of(storage: torch.UntypedStorage) -> memoryview:
    host = storage.cpu()
    view: Any = (ctypes.c_char * host.nbytes()).from_address(host.data_ptr())
    view.owner = host  # the view does not own its memory
    return memoryview(view).cast("B") if host.nbytes() else memoryview(bytearray())


class _Bytes:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage


def _restore(content: bytearray | memoryview, on_accelerator: bool) -> torch.UntypedStorage:
    host = torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8)
    device = _accelerator if on_accelerator else torch.device("cpu")
    is_mapped = isinstance(content, memoryview) and device.type == "cpu"
    if is_mapped and torch_storage.share_until_resized(host.untyped_storage()):
        return host.untyped_storage()
    # A copy, so that the storage is aligned and resizable like any other.
    return host.to(device, copy=True).untyped_storage()
