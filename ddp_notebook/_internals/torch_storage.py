"""Storages without the deprecation warning that their public accessors give."""

import torch


def untyped(storage: torch.storage.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)
