"""Finds the rows of a batch, and takes a share of them."""

import collections
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return isinstance(value, torch.Tensor) or (numpy is not None and isinstance(value, numpy.ndarray))


def parts(value: Any) -> list[tuple[str, Any]]:
    """What a container or a record holds, each with the Python text that selects it."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, (list, tuple, collections.deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    return [(f".{name}", item) for name, item in _fields(value).items()]


def arrays(value: Any, depth: int = 8) -> Iterator[Any]:
    if is_array(value):
        yield value
    elif depth:
        for _, part in parts(value):
            yield from arrays(part, depth - 1)


def count_rows(batch: Any, dim: int = 0) -> int:
    """The batch size: the commonest length among its tensors, or that of its first list. Zero where it has neither."""
    lengths = collections.Counter(_lengths(batch, dim, 8))
    if lengths:
        return lengths.most_common(1)[0][0]
    if isinstance(batch, list):
        return len(batch)
    return next(
        (rows for _, part in parts(batch) if isinstance(part, (list, tuple, dict)) and (rows := count_rows(part))), 0
    )


def even_shares(rows: int, count: int) -> list[int]:
    """The rows that each of `count` ranks gets."""
    return [rows // count + (index < rows % count) for index in range(count)]


def chunk_shares(rows: int, count: int) -> list[int]:
    """The rows that each replica gets from DataParallel, which may leave the last ones idle."""
    return [len(chunk) for chunk in torch.empty(rows, device="meta").chunk(count)]


def for_rank(batch: Any, rank: int, ranks: int) -> Any:
    """One rank's share of a call's `args` and `kwargs`; all of them if they have no rows."""
    rows = count_rows(batch)
    if 0 < rows < ranks:
        raise ValueError(f"A batch of {rows} cannot be shared among {ranks} ranks. Give at least {ranks} rows.")
    return share(batch, even_shares(rows, ranks), rank) if rows else batch


def share(batch: Any, shares: list[int], index: int) -> Any:
    """One share of the batch's rows. Whatever is not as long as the batch goes to every share whole."""
    rows, start = sum(shares), sum(shares[:index])
    wanted = slice(start, start + shares[index])

    def take(value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return pack_sequence(unpack_sequence(value)[wanted], enforce_sorted=False)
        if is_array(value):
            return value[wanted] if value.ndim and len(value) == rows else value
        if type(value) in (list, tuple) and len(value) == rows and not _holds_batches(value, rows):
            return value[wanted]
        return _rebuild(value, take)

    args, kwargs = batch
    return tuple(map(take, args)), {name: take(value) for name, value in kwargs.items()}


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, (torch.Tensor, PackedSequence)):
        return value.to(device)  # type: ignore[arg-type]
    return _rebuild(value, lambda part: to_device(part, device))


def _lengths(value: Any, dim: int, depth: int) -> Iterator[int]:
    if isinstance(value, PackedSequence):
        yield int(value.batch_sizes[0])
    elif is_array(value):
        yield from value.shape[dim : dim + 1]
    elif depth:
        for _, part in parts(value):
            yield from _lengths(part, dim, depth - 1)


def _holds_batches(items: Any, rows: int) -> bool:
    """Tells `[inputs, labels]` with two rows from a list of two samples."""
    return any(array.ndim and len(array) == rows for array in arrays(items))


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = {} if callable(value) or is_array(value) else getattr(value, "__dict__", {})
    return dict(attributes) if any(map(is_array, attributes.values())) else {}


def _rebuild(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, MutableMapping):
        rebuilt = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = change(item)
        return rebuilt
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(change, value))
    if type(value) in (list, tuple):
        return type(value)(map(change, value))
    if fields := _fields(value):
        value = copy.copy(value)
        for name, item in fields.items():
            object.__setattr__(value, name, change(item))
    return value
