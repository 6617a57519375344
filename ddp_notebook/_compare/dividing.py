"""Works out, from names and shapes, how the parameters of one process are divided between the ranks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook._protocol.measures import Measure, RankPart

Shape = tuple[int, ...]
Tree = Mapping[str, Any]  # by each step of a name, a tree or a shape


class _Undivided(Exception):
    """The ranks have another model."""


def ways(measure: Measure, ranks: int) -> list[tuple[RankPart, ...]]:
    """A rank that numbers its experts from 0 may have a block of them, or every so many."""
    models = zip(
        measure.read("shapes", role="joined"), *(measure.read("shapes", r) for r in range(ranks)), strict=False
    )
    trees = [list(map(_tree, shapes)) for shapes in models]
    try:
        found = [
            tuple(
                part
                for number, (one, *others) in enumerate(trees)
                for part in _Pairing(number, in_blocks).parts(one, others, "")
            )
            for in_blocks in (True, False)
        ]
    except _Undivided:
        return []
    return [parts for parts in dict.fromkeys(found) if parts]


@dataclass(frozen=True)
class _Pairing:
    model: int
    in_blocks: bool

    def parts(self, one: Tree | Shape, ranks: Sequence[Any], path: str) -> Iterator[RankPart]:
        if any(type(each) is not type(one) for each in ranks):
            raise _Undivided
        if isinstance(one, tuple):
            yield from self._slices(one, ranks, path[:-1]) if set(ranks) != {one} else ()
            return
        holders = {key: [rank for rank, tree in enumerate(ranks) if key in tree] for key in one}
        is_named_alike = all(len(each) in (1, len(ranks)) for each in holders.values())
        if is_named_alike and all(tree.keys() <= one.keys() for tree in ranks):
            for key, (rank, *others) in holders.items():
                if others:
                    yield from self.parts(one[key], [tree[key] for tree in ranks], f"{path}{key}.")
                else:
                    yield from self._owned(rank, one[key], ranks[rank][key], f"{path}{key}.", f"{path}{key}.")
            return
        for rank, rows in enumerate(self._rows(len(one), list(map(len, ranks)))):
            for key, whole in zip(ranks[rank], list(one)[slice(*rows)], strict=True):
                yield from self._owned(rank, one[whole], ranks[rank][key], f"{path}{key}.", f"{path}{whole}.")

    def _owned(self, rank: int, one: Tree | Shape, own: Tree | Shape, name: str, whole: str) -> Iterator[RankPart]:
        if one != own:
            raise _Undivided
        if isinstance(one, tuple):
            yield RankPart(self.model, rank, name[:-1], whole[:-1])
            return
        for key, inner in one.items():
            yield from self._owned(rank, inner, inner, f"{name}{key}.", f"{whole}{key}.")

    def _slices(self, one: Shape, ranks: Sequence[Shape], name: str) -> Iterator[RankPart]:
        if any(len(shape) != len(one) for shape in ranks):
            raise _Undivided
        across = [at for at, size in enumerate(one) if any(shape[at] != size for shape in ranks)]
        if len(across) != 1:
            raise _Undivided
        for rank, rows in enumerate(self._rows(one[across[0]], [shape[across[0]] for shape in ranks])):
            yield RankPart(self.model, rank, name, name, across[0], rows)

    def _rows(self, total: int, sizes: list[int]) -> list[tuple[int, int, int]]:
        if sum(sizes) != total:
            raise _Undivided
        in_turn = [(rank, total, len(sizes)) for rank in range(len(sizes))]
        if not self.in_blocks and total > len(sizes) and sizes == [len(range(*rows)) for rows in in_turn]:
            return in_turn
        return [(*ends, 1) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _tree(shapes: Mapping[str, Shape]) -> Tree:
    tree: dict[str, Any] = {}
    for name, shape in shapes.items():
        *path, last = name.split(".")
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = shape
    return tree
