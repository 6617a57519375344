"""The result of a check."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ddp_notebook import _json
from ddp_notebook._findings import Finding
from ddp_notebook._results.base import Result

if TYPE_CHECKING:
    import graphviz

Status = Literal["fine", "culprit", "holds-culprit", "cloudpickle-only", "left-out", "undecided", "warning"]


@dataclass(frozen=True)
class Node:
    """One object in a tree. Nodes refer to each other by their index in `Tree.nodes`."""

    parent: int | None
    label: str  # the step from the parent, such as `.logger` or `[0]`; the root's is its name
    path: str
    type: str
    status: Status
    tensor_bytes: int = 0  # of the whole branch, each storage counted once
    summary: str = ""  # a few safe words: a shape, a length, a short value
    error: str = ""
    finding: int | None = None  # index in `Report.findings`
    links: tuple[tuple[str, int], ...] = ()  # label and index of children that are drawn elsewhere
    omitted: int = 0  # children that the tree has no room for


@dataclass(frozen=True)
class Tree:
    """What one transport meets. The root is node 0, and a parent comes before its children."""

    transport: str
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Changes:
    """How a report differs from an earlier one."""

    since: str
    broke: tuple[Finding, ...] = ()
    mended: tuple[Finding, ...] = ()
    versions: tuple[tuple[str, str, str], ...] = ()  # package, then, now; empty text where it was absent


@dataclass(frozen=True)
class Mending:
    """A proven cell, or why there is none."""

    cell: str = ""
    left: tuple[tuple[str, str], ...] = ()  # the path of each thing that still fails, and why
    notes: tuple[str, ...] = ()


class Mender:
    """Works a cell out on request. It holds the checked object, so no copy of a report has one."""

    def __init__(self, work: Callable[[], Mending]) -> None:
        self._work = work
        self.latest: Mending | None = None

    def again(self) -> Mending:
        self.latest = self._work()
        return self.latest

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(frozen=True, repr=False)
class Report(Result):
    """What `check` found: `findings`, and a tree of the object for each transport."""

    saved_as = "report"

    name: str
    findings: tuple[Finding, ...]
    trees: tuple[Tree, ...]
    notes: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    changes: Changes | None = None
    _origin: Any = field(default=None, compare=False, metadata=_json.UNSAVED)  # for `reproduce`
    _mender: Any = field(default=None, compare=False, metadata=_json.UNSAVED)

    @property
    def fix_cell(self) -> str:
        """Source to run in the notebook, proven to mend all that it can; "" if there is nothing to offer.

        It is worked out when it is first asked for. A report that was saved or pickled has none.
        """
        return (self._mender.latest or self._mender.again()).cell if self._mender else ""

    def graph(self, transport: str | None = None) -> "graphviz.Digraph":
        """The tree as it first opens: the paths to the culprits, with healthy branches folded."""
        return Result._renderer().graph(self, transport)
