"""Storages with a size and an address of their own, whose pages are never touched and so take no memory."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable

import torch

from ddp_notebook._internals import names

MOST_FRACTIONS = 2**15  # elements, in a floating-point tensor that is computed for real
MOST_WHOLES = 2**22  # in one of integers or booleans, which are data: tokens, masks and indices
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # or Linux refuses a mapping larger than its memory
_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
_FIXED = 0x10
_from_buffer = torch.frombuffer  # before pretend GPUs take its results for the CPU's
resize_with_content = torch.UntypedStorage.resize_
_map_at = ctypes.CDLL(None).mmap
_map_at.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


class Unfollowed(RuntimeError):
    """The program needs what an estimate cannot give it. That is never the user's fault."""


def is_large(dtype: torch.dtype, elements: int) -> bool:
    return elements > (MOST_FRACTIONS if dtype.is_floating_point or dtype.is_complex else MOST_WHOLES)


def storage(size: int) -> torch.UntypedStorage:
    if not names.SWAP_MEMORY.is_there:  # in torch 2.11, only memory from its own allocator can be resized
        with contextlib.suppress(RuntimeError):  # it is more than the machine has
            return _unreserved(torch.UntypedStorage(size))
    return _from_buffer(mmap.mmap(-1, size, _FLAGS), dtype=torch.uint8).untyped_storage()


def resize(resized: torch.UntypedStorage, size: int) -> None:
    """Its content is lost."""
    if names.SWAP_MEMORY.is_there:
        swap: Callable[..., object] = names.SWAP_MEMORY.value
        swap(resized, torch.UntypedStorage(0))
        if size:
            swap(resized, storage(size))
        return
    try:
        _unreserved(resize_with_content(resize_with_content(resized, 0), size))
    except RuntimeError as error:
        raise Unfollowed("this version of torch cannot resize a tensor that is larger than the machine") from error


def tensor_on(
    memory: torch.UntypedStorage, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int = 0
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, offset, shape, strides)


def _unreserved(memory: torch.UntypedStorage) -> torch.UntypedStorage:
    """Maps its whole pages anew. Linux would refuse to fork a process that has been promised more than it has."""
    start = -(-memory.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (memory.data_ptr() + memory.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _map_at(start, length, mmap.PROT_READ | mmap.PROT_WRITE, _FLAGS | _FIXED, -1, 0)
    return memory
