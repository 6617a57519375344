"""Arguments that DataParallel does not split as the batch is split."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ddp_notebook._data_parallel import lines
from ddp_notebook._findings import Finding, Location, Severity
from ddp_notebook._training import batches


def by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments under the names that `function` knows them by."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # TorchScript
        parameters = inspect.Signature().parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(args))]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def faults(arguments: Mapping[str, Any], dim: int, count: int, at: Location | None) -> Iterator[Finding]:
    """A warning where only the user knows whether the argument goes with the rows; an error where it cannot work."""
    rows = batches.count_rows(list(arguments.values()), dim)
    for name, value in arguments.items():
        for path, severity, message, fix in _faults(name, value, rows, dim, count):
            yield Finding("not-split", severity, message + lines.quoted(at), fix, (path,), locations=lines.present(at))


def _faults(path: str, value: Any, rows: int, dim: int, count: int) -> Iterator[tuple[str, Severity, str, str]]:
    subject = f"The argument {path} ({type(value).__name__})"
    if isinstance(value, torch.Tensor):
        yield from _tensor_faults(path, value, rows, dim, count)
    elif isinstance(value, PackedSequence):
        message = f"{subject} is cut up as if it were a tuple of batches, which scrambles it."
        yield path, "error", message, "Pass the padded batch and its lengths, and pack inside forward."
    elif isinstance(value, (list, tuple)) and len(value) == rows > 1 and not _has_batch(value, rows, dim):
        if any(isinstance(array, torch.Tensor) for array in batches.arrays(value)):
            why = "DataParallel cuts up each tensor inside it, and gives every replica a piece of every item."
        else:
            why = f"Every replica gets all {rows} items beside only its own rows, so items and rows stop matching."
        fix = (
            "Turn it into a tensor with one row for each sample, or pass torch.arange(batch_size) too and index with "
            "it."
        )
        yield path, "warning", f"{subject} has one item for each row, and is not split with the batch.\n{why}", fix
    elif isinstance(value, (list, tuple, dict)):
        for step, part in batches.parts(value):
            yield from _faults(path + step, part, rows, dim, count)
    elif rows > 1 and _has_batch(value, rows, dim):
        message = (
            f"{subject} holds the batch's rows, and is not split.\n"
            "DataParallel splits only tensors, alone or inside tuples, lists and dicts. Every replica gets all of this."
        )
        yield path, "warning", message, "Pass tensors, alone or in a dict or NamedTuple."


def _tensor_faults(
    path: str, tensor: torch.Tensor, rows: int, dim: int, count: int
) -> Iterator[tuple[str, Severity, str, str]]:
    if tensor.dim() <= max(dim, 0):
        message = f"The argument {path} is a tensor with no batch dimension, and DataParallel cannot split it."
        yield (
            path,
            "error",
            message,
            f"Pass it as a number, as in {path}.item(), or expand it to one value for each row.",
        )
    elif tensor.shape[dim] != rows:
        used, due = (len(batches.chunk_shares(length, count)) for length in (tensor.shape[dim], rows))
        why = "DataParallel cuts every tensor along that dimension, so each replica gets only a piece of it."
        if used < due:
            why = f"It makes only {used} of the {due} pieces, so the rows of the other replicas are dropped or fail."
        message = (
            f"The argument {path} has shape {list(tensor.shape)}, whose dimension {dim} is not the batch of {rows}.\n"
            f"{why}"
        )
        fix = (
            "If it belongs to the rows, put its batch dimension first. If all rows share it, register it as a buffer, "
            "or expand it over the batch and take [0] inside forward."
        )
        yield path, "error" if used < due else "warning", message, fix


def _has_batch(value: Any, rows: int, dim: int) -> bool:
    return any(array.shape[dim : dim + 1] == (rows,) for array in batches.arrays(value))
