"""Checkpoints are opened and made as usual, but no large tensor is read from one or written to one."""

import ctypes
import json
import math
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ddp_notebook._code import frames
from ddp_notebook._internals import names, patching, torch_cuda, torch_dispatch
from ddp_notebook._pretend_gpus import gaps, marks
from ddp_notebook._sizing import hollow, origins
from ddp_notebook._sizing.trace import MemoryTrace

_Span = tuple[int, int]
_LEFT_OUT = ".hollow"  # ends the name of the empty record that marks one


def install(trace: MemoryTrace) -> None:
    def is_hollow(memory: object) -> bool:
        return isinstance(memory, torch.UntypedStorage) and trace.of(memory).is_hollow

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mmap": False})

    def read(original: Callable[..., Any], archive: Any, name: str, size: int, *args: Any) -> Any:
        loading = (frame for frame in frames.outward(sys._getframe()) if gaps.module_of(frame) == "torch.serialization")
        dtype = next((frame.f_locals.get("dtype") for frame in loading), None) or torch.float32
        is_skipped = hollow.is_large(dtype, size // dtype.itemsize) or archive.has_record(name + _LEFT_OUT)
        with torch_dispatch.without_modes(), torch_cuda.without_modes():
            if is_skipped:
                tensor = hollow.tensor_on(hollow.storage(size), torch.uint8, torch.Size([size]), (1,))
            else:
                tensor = original(archive, name, size, *args)
            made = trace.add(tensor.untyped_storage())
        made.is_hollow = made.is_made_up = is_skipped
        made.place, made.is_float32 = origins.caller().place, dtype == torch.float32
        return tensor

    def write(original: Callable[..., None], archive: Any, name: str, content: Any, size: int) -> None:
        if not is_hollow(content):
            return original(archive, name, content, size)
        original(archive, name, "", 0)
        return original(archive, name + _LEFT_OUT, "", 0)

    def save_safetensors(original: Callable[..., Any], tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        kept = {name: tensor for name, tensor in tensors.items() if not is_hollow(marks.memory_of(tensor))}
        if len(kept) < len(tensors):
            trace.doubt = trace.doubt or "large tensors were left out of the safetensors file that it saved"
        return original(kept, *args, **kwargs)

    def map_file(original: Callable[..., Any], file: str, shared: bool = False, nbytes: int = 0) -> Any:
        """safetensors maps its whole file so, and then takes a slice for each tensor."""
        with torch_dispatch.without_modes(), torch_cuda.without_modes():
            found = _without_weights(file, nbytes) if nbytes and not shared else None
        if found is None:
            return original(file, shared, nbytes)
        memory, large[memory] = found
        return memory

    def take_slice(original: Callable[..., Any], memory: torch.UntypedStorage, span: Any) -> Any:
        taken = original(memory, span)
        if isinstance(span, slice) and (span.start, span.stop) in large.get(memory, ()):
            made = trace.of(taken)
            made.is_hollow = made.is_made_up = True
        return taken

    large: weakref.WeakKeyDictionary[torch.UntypedStorage, set[_Span]] = weakref.WeakKeyDictionary()
    patching.wrap((torch.UntypedStorage, "__getitem__"), take_slice)
    patching.wrap((torch.UntypedStorage, "from_file"), map_file)
    patching.wrap((torch.serialization, "load"), load)
    patching.wrap(names.READ_RECORD, read)
    patching.wrap(names.WRITE_RECORD, write)
    patching.wrap("safetensors.torch:save_file", save_safetensors)


def _without_weights(file: str, size: int) -> tuple[torch.UntypedStorage, set[_Span]] | None:
    """A safetensors file with only its small tensors read, and where the large ones lie. None for any other file."""
    with open(file, "rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if not 10 < start <= size or stream.peek(2)[:2] != b'{"':
            return None
        header, memory, large = json.loads(stream.read(start - 8)), hollow.storage(size), set()
        for entry in (entry for name, entry in header.items() if name != "__metadata__"):
            first, last = (start + offset for offset in entry["data_offsets"])
            if hollow.is_large(torch.float32 if "F" in entry["dtype"] else torch.int64, math.prod(entry["shape"])):
                large.add((first, last))
            elif start <= first < last <= size:
                content = os.pread(stream.fileno(), last - first, first)
                ctypes.memmove(memory.data_ptr() + first, content, len(content))
    return memory, large


def write_zeros(file: str | Path, tensors: Mapping[str, Mapping[str, Any]], metadata: Mapping[str, str] | None) -> None:
    """A safetensors file that is all hole after its header, and so takes no room on the disk."""
    entries = {name: {key: each[key] for key in ("dtype", "shape", "data_offsets")} for name, each in tensors.items()}
    header = json.dumps({"__metadata__": metadata or {}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with open(file, "wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(stream.tell() + max((each["data_offsets"][1] for each in tensors.values()), default=0))
