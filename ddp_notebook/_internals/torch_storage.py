"""Storages without the deprecation warning that their public accessors give."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, patching, torch_pickling

_borrowed: set[int] = set()


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def share_until_resized(storage: torch.UntypedStorage) -> bool:
    """A storage over foreign memory cannot grow, so it gets a copy of its own then. False on a torch that cannot."""
    if not names.SWAP_MEMORY.is_there:
        return False
    _copy_before_resizing()
    _borrowed.add(torch_pickling.identity(storage))
    return True


@functools.cache
def _copy_before_resizing() -> None:
    def resize(original: Callable[..., Any], resized: Any, *args: Any, **kwargs: Any) -> Any:
        storage = None if torch.compiler.is_compiling() else torch_pickling.storage_of(resized)
        if storage is not None and torch_pickling.identity(storage) in _borrowed and not storage.resizable():
            names.SWAP_MEMORY.value(storage, storage.clone())
        return original(resized, *args, **kwargs)

    for target in ((torch.UntypedStorage, "resize_"), (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_")):
        patching.wrap(target, resize)


def on_gpus() -> dict[int, torch.UntypedStorage]:
    """By identity, the storages of all living CUDA tensors."""
    found = (torch_pickling.storage_of(obj) for obj in gc.get_objects()) if torch.cuda.is_initialized() else ()
    return {
        torch_pickling.identity(storage): storage
        for storage in found
        if storage is not None and storage.device.type == "cuda"
    }
