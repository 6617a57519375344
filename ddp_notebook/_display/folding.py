"""Which of a tree's nodes are on show."""

import re

from ddp_notebook._results.report import Tree

_FAULTY = ("culprit", "cloudpickle-only", "undecided", "warning")
_REGISTRIES = ("getattr", "_modules", "_parameters", "_buffers")  # in a path, and not in the name that torch gives
_PAGE = 12  # children that one unfolding adds
_FIRST_VIEW = 40  # nodes
_FAULTY_SIBLINGS = 6
_PATH_ENDS = 4  # of a very long path, only this many nodes at each end are shown


def _steps(path: str) -> list[str]:
    return [word for word in re.findall(r"\w+", path.casefold()) if word not in _REGISTRIES]


class Folding:
    """It opens on the paths to the culprits. A shown node hangs from its nearest shown ancestor."""

    def __init__(self, tree: Tree) -> None:
        self.nodes = tree.nodes
        self.children: list[list[int]] = [[] for _ in tree.nodes]
        self._parents: list[int | None] = []
        for index, node in enumerate(tree.nodes):
            # A loaded file may be damaged; trusting only earlier parents rules out cycles.
            parent = node.parent if node.parent is not None and 0 <= node.parent < index else 0 if index else None
            self._parents.append(parent)
            if parent is not None:
                self.children[parent].append(index)
        self.shown = {0} if tree.nodes else set()
        self._open_on_culprits()

    def ancestors(self, index: int) -> list[int]:
        """Nearest first."""
        path = []
        parent = self._parents[index]
        while parent is not None:
            path.append(parent)
            parent = self._parents[parent]
        return path

    def hanging(self) -> dict[int, list[tuple[int, int]]]:
        """For each shown node, those that hang from it, each with the number of levels skipped on the way."""
        below: dict[int, list[tuple[int, int]]] = {index: [] for index in self.shown}
        for index in sorted(self.shown - {0}):
            skipped, above = next(pair for pair in enumerate(self.ancestors(index)) if pair[1] in self.shown)
            below[above].append((index, skipped))
        return below

    def hidden(self, index: int) -> list[int]:
        return [child for child in self.children[index] if child not in self.shown]

    def reveal(self, index: int) -> None:
        path = [index, *self.ancestors(index)]
        self.shown.update(path if len(path) <= 3 * _PATH_ENDS else path[:_PATH_ENDS] + path[-_PATH_ENDS:])

    def unfold(self, index: int, most: int = _PAGE) -> None:
        """Show more children: those in trouble first, then the heaviest, then the public ones that hold something."""

        def interest(child: int) -> tuple[bool, int, bool, bool]:
            node = self.nodes[child]
            return node.status == "fine", -node.tensor_bytes, node.label.startswith("._"), not self.children[child]

        self.shown.update(sorted(self.hidden(index), key=interest)[:most])

    def fold(self, index: int) -> None:
        self.shown = {each for each in self.shown if index not in self.ancestors(each)}

    def search(self, words: str) -> tuple[list[int], str]:
        """Nodes whose name or type holds `words`, or whose path ends in them; and the words, if only some matched.

        Punctuation does not count in a path, so `layers.3.linear1`, as torch names it, finds `layers[3].linear1`. The
        user may reach an object by another way than the tree does, so a path's first steps may go unmatched.
        """
        wanted = words.strip().casefold()
        steps, paths = _steps(wanted), [_steps(node.path) for node in self.nodes]
        named = [wanted and wanted in f"{node.label}\n{node.type}".casefold() for node in self.nodes]
        if not steps[1:]:
            return [index for index, is_named in enumerate(named) if is_named], ""
        for start in (start for start, step in enumerate(steps) if not (start and step.isdigit())):
            end = steps[start:]
            if found := [index for index, path in enumerate(paths) if named[index] or path[-len(end) :] == end]:
                return found, ".".join(end) if start else ""
        return [], ""

    def _open_on_culprits(self) -> None:
        faulty = [index for index, node in enumerate(self.nodes) if node.status in _FAULTY]
        # One node for each finding comes first, so that a thousand culprits of one kind hide no other.
        firsts = {self.nodes[index].finding: index for index in reversed(faulty)}
        for index in sorted(firsts.values()):
            if len(self.shown) < 2 * _FIRST_VIEW:
                self.reveal(index)
        for index in faulty:
            if len(self.shown) >= _FIRST_VIEW:
                break
            if sum(self.nodes[each].finding == self.nodes[index].finding for each in self.shown) < _FAULTY_SIBLINGS:
                self.reveal(index)
        if len(self.shown) == 1 and not faulty:
            self.unfold(0, _PAGE // 2)
        # A stub that stands for a single child saves no room.
        for index, below in self.hanging().items():
            if below and len(self.hidden(index)) == 1 and not any(skipped for _, skipped in below):
                self.unfold(index)
