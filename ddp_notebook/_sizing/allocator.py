"""CUDA's caching allocator, replayed on a trace. The sizes are those of torch's CUDACachingAllocator.cpp."""

import bisect
import collections
import math
import os
import re
from dataclasses import dataclass

import torch

MIB = 2**20
_UNIT = 512
_LARGEST_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_LARGEST_SHARED, _SHARED_SEGMENT = 10 * MIB, 20 * MIB  # larger requests get a segment of their own size
_SEGMENT_UNIT = 2 * MIB

Pool = tuple[int, bool]  # a stream, and whether it is for small requests


@dataclass(slots=True, eq=False)
class CachedBlock:
    pool: Pool
    address: int
    size: int
    is_free: bool = False
    before: "CachedBlock | None" = None  # in its segment
    after: "CachedBlock | None" = None


class CachingAllocator:
    """A freed block stays reserved, and serves only its own stream. With no room left, unused segments go back."""

    def __init__(self, room: int | None) -> None:
        self.reserved = self.most_reserved = self._address = 0
        self.room = room
        self._least_unsplit = int(_setting("max_split_size_mb") or 0) * MIB or math.inf
        self._free: collections.defaultdict[Pool, list[CachedBlock]] = collections.defaultdict(list)

    def allocate(self, size: int, stream: int) -> CachedBlock | None:
        """None is running out of memory."""
        size = _rounded(size, _UNIT)
        pool = stream, size <= _LARGEST_SMALL
        free = self._free[pool]
        index = bisect.bisect_left(free, (size, 0), key=_order)
        block = free.pop(index) if index < len(free) and self._suits(free[index], size) else self._reserve(pool, size)
        if block is None:
            return None
        block.is_free, rest = False, block.size - size
        if self._splits(pool, size, rest):
            remainder = CachedBlock(pool, block.address + size, rest, True, block, block.after)
            if block.after:
                block.after.before = remainder
            block.after, block.size = remainder, size
            bisect.insort(free, remainder, key=_order)
        return block

    def free(self, block: CachedBlock) -> None:
        if block.before and block.before.is_free:
            self._take(block.before)
            block = _joined(block.before, block)
        if block.after and block.after.is_free:
            self._take(block.after)
            _joined(block, block.after)
        block.is_free = True
        bisect.insort(self._free[block.pool], block, key=_order)

    def empty_cache(self) -> None:
        for free in self._free.values():
            self.reserved -= sum(block.size for block in free if not block.before and not block.after)
            free[:] = [block for block in free if block.before or block.after]

    def _suits(self, block: CachedBlock, size: int) -> bool:
        """One that is too large to be split serves only a request of about its size."""
        return block.size < (self._least_unsplit if size < self._least_unsplit else size + _SHARED_SEGMENT)

    def _splits(self, pool: Pool, size: int, rest: int) -> bool:
        return rest >= _UNIT if pool[1] else rest > _LARGEST_SMALL and size < self._least_unsplit

    def _reserve(self, pool: Pool, size: int) -> CachedBlock | None:
        size = (
            _SMALL_SEGMENT if pool[1] else _SHARED_SEGMENT if size < _LARGEST_SHARED else _rounded(size, _SEGMENT_UNIT)
        )
        if not self._grow(size):
            return None
        self._address += size
        return CachedBlock(pool, self._address - size, size)

    def _grow(self, size: int) -> bool:
        if self.room is not None and self.reserved + size > self.room:
            self.empty_cache()
            if self.reserved + size > self.room:
                return False
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return True

    def _take(self, block: CachedBlock) -> None:
        free = self._free[block.pool]
        del free[bisect.bisect_left(free, _order(block), key=_order)]


class ExpandableAllocator(CachingAllocator):
    """With `expandable_segments`, each pool is one endless segment, whose pages are mapped when they are first used."""

    def __init__(self, room: int | None) -> None:
        super().__init__(room)
        self._users: dict[tuple[Pool, int], int] = {}  # by mapped page, the blocks that lie on it

    def allocate(self, size: int, stream: int) -> CachedBlock | None:
        block = super().allocate(size, stream)
        assert block is not None
        pages = _pages(block)
        fresh = sum(page not in self._users for page in pages)
        self._users.update({page: self._users.get(page, 0) + 1 for page in pages})
        return block if self._grow(fresh * _page_size(block.pool)) else None

    def free(self, block: CachedBlock) -> None:
        for page in _pages(block):
            self._users[page] -= 1
        super().free(block)

    def empty_cache(self) -> None:
        self.reserved -= sum(_page_size(pool) for (pool, _), users in self._users.items() if not users)
        self._users = {page: users for page, users in self._users.items() if users}

    def _suits(self, block: CachedBlock, size: int) -> bool:
        return True

    def _splits(self, pool: Pool, size: int, rest: int) -> bool:
        return rest >= _UNIT

    def _reserve(self, pool: Pool, size: int) -> CachedBlock:
        return CachedBlock(pool, 0, 2**62)


def chosen() -> type[CachingAllocator]:
    return ExpandableAllocator if _setting("expandable_segments") == "True" else CachingAllocator


def _setting(name: str) -> str | None:
    newer = os.environ.get("PYTORCH_ALLOC_CONF", "") if torch.__version__ >= "2.10" else ""  # earlier ones ignore it
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", newer)
    return found[1] if (found := re.search(rf"\b{name}\s*:\s*(\d+|True|False)", settings)) else None


def _joined(first: CachedBlock, second: CachedBlock) -> CachedBlock:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _pages(block: CachedBlock) -> list[tuple[Pool, int]]:
    size = _page_size(block.pool)
    return [(block.pool, page) for page in range(block.address // size, (block.address + block.size - 1) // size + 1)]


def _page_size(pool: Pool) -> int:
    return _SMALL_SEGMENT if pool[1] else _SHARED_SEGMENT


def _order(block: CachedBlock) -> tuple[int, int]:
    return block.size, block.address


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
