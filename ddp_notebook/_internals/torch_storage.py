"""Storages without the deprecation warning that their public accessors give."""

import gc
from typing import Any

import torch

from ddp_notebook._internals import torch_pickling


def untyped(storage: torch.storage.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def made_resizable(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """A storage like any other over the same memory, which `storage` gives up. None on a torch that cannot."""
    resizable: Any = torch.UntypedStorage(0)
    if not hasattr(resizable, "_swap_data_ptr_"):
        return None
    resizable._swap_data_ptr_(storage)
    return resizable  # type: ignore[no-any-return]


def on_gpus() -> dict[int, torch.UntypedStorage]:
    """By identity, the storages of all living CUDA tensors."""
    found = (torch_pickling.storage_of(obj) for obj in gc.get_objects()) if torch.cuda.is_initialized() else ()
    return {identity(storage): storage for storage in found if storage is not None and storage.device.type == "cuda"}
