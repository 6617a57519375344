"""Storages without the deprecation warning that their public accessors give."""

import functools
import gc
from typing import Any

import torch

from ddp_notebook._internals import torch_pickling

_borrowed: set[int] = set()


def untyped(storage: torch.storage.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def share_until_resized(storage: torch.UntypedStorage) -> bool:
    """A storage over foreign memory cannot grow, so it gets a copy of its own then. False on a torch that cannot."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    _copy_before_resizing()
    _borrowed.add(identity(storage))
    return True


@functools.cache
def _copy_before_resizing() -> None:
    def wrap(owner: type, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def resize(resized: Any, *args: Any, **kwargs: Any) -> Any:
            storage = None if torch.compiler.is_compiling() else torch_pickling.storage_of(resized)
            if storage is not None and identity(storage) in _borrowed and not storage.resizable():
                storage._swap_data_ptr_(storage.clone())
            return original(resized, *args, **kwargs)

        setattr(owner, name, resize)

    for seam in ((torch.UntypedStorage, "resize_"), (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_")):
        wrap(*seam)


def on_gpus() -> dict[int, torch.UntypedStorage]:
    """By identity, the storages of all living CUDA tensors."""
    found = (torch_pickling.storage_of(obj) for obj in gc.get_objects()) if torch.cuda.is_initialized() else ()
    return {identity(storage): storage for storage in found if storage is not None and storage.device.type == "cuda"}
