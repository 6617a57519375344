"""A report's tree as Graphviz DOT, and as SVG laid out by the Graphviz inside pygraphviz."""

import contextlib
import html
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import graphviz

from ddp_notebook._display.folding import Folding
from ddp_notebook._display.wording import alike, clip, size
from ddp_notebook._errors import WrongCall, require_choice
from ddp_notebook._findings import count
from ddp_notebook._results.report import Report, Status, Tree

_INK, _FAINT_INK, _EDGE, _LINK = "#1f2328", "#57606a", "#8c959f", "#1a9ca6"
# The kernel lays the picture out and the browser draws it, with other fonts. Monospaced ones agree on their widths.
_CHARACTER_WIDTH = 0.605  # of the font's size
_MEASURED_FONT = "Courier"
_DRAWN_FONT = "Menlo,Consolas,'DejaVu Sans Mono','Liberation Mono',monospace"
_TITLE_SIZE, _FACTS_SIZE = 10, 8.5
_MOST_LINKS = 20
_BRANCH = re.compile(r'(class="edge">\s*<path [^>]*? d="M)([-\d.,C ]+)"')


@dataclass(frozen=True)
class Look:
    """The sign and the border say what the colour says, for those who cannot tell the colours apart."""

    meaning: str
    sign: str
    fill: str
    border: str
    style: str = "solid"
    width: float = 1


LOOKS: dict[Status, Look] = {
    "fine": Look("goes through", "✓", "#e2f5e6", "#3f9b57"),
    "culprit": Look("culprit", "✕", "#ffd9d6", "#d1242f", width=2.5),
    "holds-culprit": Look("holds a culprit", "!", "#fff0d4", "#c47f0a"),
    "warning": Look("warning", "⚠", "#fff8c5", "#9a6700", "dashed", 2.5),
    "cloudpickle-only": Look("only cloudpickle can send it", "~", "#ece2ff", "#8250df", width=2.5),
    "left-out": Look("left out by __getstate__", "ø", "#f0f1f3", "#8c959f", "dashed"),
    "undecided": Look("undecided", "?", "#dcedff", "#2b7bdc", "dotted", 2.5),
}


@dataclass(frozen=True)
class _Box:
    """A node as it is drawn. A stub has no title."""

    name: str
    parent: str
    column: int
    status: Status
    title: str
    facts: str
    tooltip: str
    skipped: int = 0  # levels between it and its parent

    @property
    def width(self) -> float:
        return max(_width(self.title, _TITLE_SIZE), _width(self.facts, _FACTS_SIZE))


def choose_tree(report: Report, transport: str | None) -> Tree:
    """The named transport's tree; by default, the first that has something wrong."""
    if not report.trees:
        raise WrongCall("This report has no tree to draw. Run the check again.")
    trees = {tree.transport: tree for tree in report.trees}
    if transport is None:
        failing = [tree for tree in report.trees if tree.nodes and tree.nodes[0].status not in ("fine", "warning")]
        warned = [tree for tree in report.trees if any(node.status == "warning" for node in tree.nodes)]
        return (*failing, *warned, *report.trees)[0]
    require_choice("transport", transport, trees)
    return trees[transport]


def graph(folding: Folding, *, legend: bool = True, background: str = "white") -> graphviz.Digraph:
    """Node 7 has the id `n7`, and the stub for its hidden children `more7`."""
    dot = graphviz.Digraph(
        "objects",
        graph_attr={"rankdir": "LR", "nodesep": "0.1", "ranksep": "0.32", "pad": "0.08"},
        node_attr={"shape": "box", "margin": "0.08,0.035", "height": "0.2", "fontsize": "10", "fontcolor": _INK},
        edge_attr={"color": _EDGE, "fontcolor": _EDGE, "fontsize": "8", "arrowhead": "none"},
    )
    dot.graph_attr["bgcolor"] = background
    for attributes in (dot.graph_attr, dot.node_attr, dot.edge_attr):
        attributes["fontname"] = _MEASURED_FONT
    if legend:
        dot.graph_attr.update(label=_legend(), labelloc="b", labeljust="l", fontsize="8", fontcolor=_INK)
    boxes = list(_boxes(folding))
    # Graphviz centres the boxes of a column, so they line up only when they are equally wide.
    columns = alike(boxes, lambda box: box.column)
    widths = {column: max(box.width for box in each) for column, each in columns.items()}
    for box in boxes:
        _add_box(dot, box, widths[box.column])
    _add_links(dot, folding)
    return dot


def lay_out(dot: graphviz.Digraph) -> str:
    import pygraphviz

    with _without_native_warnings():
        drawn: str = pygraphviz.AGraph(string=dot.source).draw(format="svg", prog="dot").decode()
    # Comments and titles hold only Graphviz's own names for the nodes, which a browser would show as tooltips.
    drawn = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", drawn[drawn.index("<svg") :], flags=re.DOTALL)
    drawn = re.sub(r'(<text [^>]*?) font-family="[^"]*"', r"\1", drawn)
    drawn = _BRANCH.sub(_smooth, drawn)
    return drawn.replace("<svg ", f'<svg font-family="{_DRAWN_FONT}" ', 1)


def _smooth(branch: re.Match[str]) -> str:
    """Graphviz's splines loop and cross in the narrow gap between two columns. One S-curve each does not."""
    (x1, y1), *_, (x2, y2) = (map(float, point.split(",")) for point in re.split("[C ]", branch[2]))
    bend = x1 + min(12, (x2 - x1) / 2)
    return f'{branch[1]}{x1},{y1}C{bend + 6:.1f},{y1} {bend - 6:.1f},{y2} {bend + 11:.1f},{y2}H{x2}"'


@contextlib.contextmanager
def _without_native_warnings() -> Iterator[None]:
    """The fontconfig in pygraphviz 2.0's wheels is older than most systems' font settings, and complains of them."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _boxes(folding: Folding) -> Iterator[_Box]:
    hanging = folding.hanging()
    stack = [(0, 0, "", 0)] if hanging else []
    numbered = any(folding.nodes[index].finding for index in hanging)  # as in the list of findings
    stubs = []
    while stack:
        index, column, parent, skipped = stack.pop()
        node, name = folding.nodes[index], f"n{index}"
        look = LOOKS[node.status]
        inside = 0 if hanging[index] else len(folding.children[index]) + node.omitted
        facts = _facts(clip(node.type, 28), node.tensor_bytes and size(node.tensor_bytes), inside and f"+{inside:,}")
        number = f"  #{node.finding + 1}" if numbered and node.finding is not None else ""
        title, tooltip = f"{look.sign} {clip(node.label, 32)}{number}", f"{node.path}: {look.meaning}"
        yield _Box(name, parent, column, node.status, title, facts, tooltip, skipped)
        stack += [(child, column + 1, name, levels) for child, levels in reversed(hanging[index])]
        if hanging[index] and (folding.hidden(index) or node.omitted):
            stubs.append(_stub(folding, index, column + 1))
    yield from stubs


def _stub(folding: Folding, index: int, column: int) -> _Box:
    """What stands for the children that are not shown: how many, and how they fare."""
    hidden, omitted = [folding.nodes[child] for child in folding.hidden(index)], folding.nodes[index].omitted
    troubled = any(node.status not in ("fine", "left-out") for node in hidden)
    weight = sum(node.tensor_bytes for node in hidden)
    number = f"+ {len(hidden) + omitted:,} more" if hidden else f"{omitted:,} more, not drawn"
    facts = _facts(number + ", not all fine" * troubled, weight and size(weight))
    status: Status = "holds-culprit" if troubled else "fine" if hidden else "left-out"
    return _Box(f"more{index}", f"n{index}", column, status, "", facts, f"more in {folding.nodes[index].path}")


def _facts(*facts: str | int) -> str:
    return " · ".join(str(fact) for fact in facts if fact)


def _add_box(dot: graphviz.Digraph, box: _Box, width: float) -> None:
    look = LOOKS[box.status]
    rows = [
        box.title and _cell(box.title, _TITLE_SIZE, _INK, width, bold=True),
        box.facts and _cell(box.facts, _FACTS_SIZE, _FAINT_INK, width),
    ]
    style = {"style": f"filled,{look.style}", "color": look.border, "penwidth": str(look.width)}
    dot.node(
        box.name,
        _table(rows, 'cellspacing="0" cellpadding="0"'),
        id=box.name,
        tooltip=_text(clip(box.tooltip, 200)),
        **{"class": box.status + " stub" * (not box.title)},
        fillcolor=look.fill,
        **(style if box.title else {"style": "filled", "color": look.fill}),
    )
    if box.parent:
        gap = {"label": f"… {count(box.skipped, 'level')}", "style": "dotted"} if box.skipped else {}
        dot.edge(box.parent, box.name, tailport="e", headport="w", **gap)


def _add_links(dot: graphviz.Digraph, folding: Folding) -> None:
    """A link is a child that is drawn elsewhere, so a folded node shows none."""
    links = {
        (index, target): label
        for index, below in sorted(folding.hanging().items())
        for label, target in folding.nodes[index].links
        if target in folding.shown and target != index and (below or not folding.children[index])
    }
    style = {"style": "dashed", "color": _LINK, "arrowhead": "vee", "arrowsize": "0.6", "class": "link"}
    for (index, target), label in list(links.items())[:_MOST_LINKS]:
        tooltip = _text(clip(f"{folding.nodes[index].path}{label} is {folding.nodes[target].path}", 200))
        dot.edge(f"n{index}", f"n{target}", constraint="false", tooltip=tooltip, **style)


def _legend() -> str:
    cells = [
        _cell(f"{look.sign} {look.meaning}", 8, _INK, 0, f'bgcolor="{look.fill}" color="{look.border}" border="1"')
        for look in LOOKS.values()
    ]
    key = _cell("sizes are tensor bytes; a dashed arrow leads to a shared object", 8, _EDGE, 0, 'colspan="4"')
    rows = ['<td colspan="4" height="8"></td>', "".join(cells[:4]), "".join(cells[4:]), key]
    return _table(rows, 'cellspacing="3" cellpadding="2"')


def _table(rows: list[str], attributes: str) -> str:
    return f'<<table border="0" {attributes}>{"".join(f"<tr>{row}</tr>" for row in rows if row)}</table>>'


def _width(words: str, points: float) -> float:
    return len(words) * points * _CHARACTER_WIDTH


def _cell(words: str, points: float, colour: str, width: float = 0, attributes: str = "", bold: bool = False) -> str:
    # With its size given, a cell is large enough even where the kernel's machine has no fonts to measure.
    room = f'width="{width or _width(words, points):.0f}" height="{points * 1.35:.0f}"'
    content = f"<b>{_text(words)}</b>" if bold else _text(words)
    return f'<td align="left" {room} {attributes}><font point-size="{points}" color="{colour}">{content}</font></td>'


def _text(text: str) -> str:
    """Users' text for a label or tooltip. Graphviz expands `\\N` and its kin even inside HTML labels."""
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;")
