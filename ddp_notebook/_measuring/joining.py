"""Makes one batch of the ranks' batches."""

import copy
import dataclasses
import sys
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from ddp_notebook._findings import a
from ddp_notebook._probes import digests


class Kept(NamedTuple):
    batch: Any
    indices: list[Any]
    random_state: torch.Tensor  # torch's, after the fetch


class Unjoinable(Exception):
    pass


def join(loader: Any, parts: Sequence[Kept]) -> tuple[object, bool]:
    """The batch, and whether it had to be collated anew. Ranks that were given the same batch count once."""
    distinct = list({(digests.of_batch(part.batch).value, ascii(part.indices)): part for part in parts}.values())
    if len(distinct) == 1:
        return distinct[0].batch, False
    try:
        return _rows(
            [part.batch for part in distinct], [len(part.indices) or rows_of(part.batch) for part in distinct]
        ), False
    except Unjoinable:
        if not all(part.indices for part in distinct):
            raise
    for part in distinct:
        if digests.of_batch(_collate(loader, part.indices)).value != digests.of_batch(part.batch).value:
            raise Unjoinable("the ranks' batches differ in shape, and the data set does not give their samples again")
    return _collate(loader, [index for part in distinct for index in part.indices]), True


def _collate(loader: Any, indices: list[Any]) -> object:
    several = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(several(indices) if several else [loader.dataset[index] for index in indices])


def rows_of(batch: object) -> int:
    return next((len(leaf) for leaf in digests.leaves(batch) if getattr(leaf, "ndim", 0)), 0)  # type: ignore[arg-type]


def _rows(parts: list[Any], sizes: list[int]) -> Any:
    first = parts[0]
    if getattr(first, "ndim", 0) and hasattr(first, "dtype"):
        if [len(part) for part in parts] == sizes and len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(parts) if isinstance(first, torch.Tensor) else sys.modules["numpy"].concatenate(parts)
    elif isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
        joined = copy.copy(first)
        joined.update({key: _rows([part[key] for part in parts], sizes) for key in first})
        return joined
    elif dataclasses.is_dataclass(first) and hasattr(first, "__dict__"):
        record = copy.copy(first)
        vars(record).update(_rows([vars(part) for part in parts], sizes))
        return record
    elif isinstance(first, (list, tuple)):
        if [len(part) for part in parts] == sizes and all(isinstance(item, (str, int, float)) for item in first):
            return type(first)(item for part in parts for item in part)
        if len(set(map(len, parts))) == 1:
            fields = [_rows(list(column), sizes) for column in zip(*parts, strict=True)]
            return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    elif first is None or (isinstance(first, (str, bool)) and all(part == first for part in parts)):
        return first
    raise Unjoinable(f"the ranks' batches hold {a(type(first).__name__)} that cannot be joined row by row")
