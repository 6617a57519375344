"""The tree that the user can unfold and search. The browser asks, and the kernel lays it out again."""

from typing import Any

import traitlets

from ddp_notebook._display import markup, picture, reports
from ddp_notebook._display.blocks import Text, Verbatim
from ddp_notebook._display.folding import Folding
from ddp_notebook._display.widget import Widget
from ddp_notebook._display.wording import clip, printable, size
from ddp_notebook._findings import count
from ddp_notebook._results.report import Report, Tree

_MOST_LINKS = 12


def _tab_title(report: Report, tree: Tree) -> str:
    met = [finding for finding in report.findings if reports.meets(finding, tree.transport)]
    if any(finding.severity == "error" and finding.kind != "undecided" for finding in met):
        sign = picture.LOOKS["culprit"].sign
    elif not tree.nodes or any(finding.kind == "undecided" for finding in met):
        sign = picture.LOOKS["undecided"].sign
    else:
        sign = picture.LOOKS["warning" if met else "fine"].sign
    return f"{sign} {tree.transport}"


class TreeWidget(Widget):
    headline = traitlets.Unicode().tag(sync=True)
    transports: Any = traitlets.Dict().tag(sync=True)  # each one's name, and the title of its tab
    legend: Any = traitlets.List().tag(sync=True)
    drawing: Any = traitlets.Dict().tag(sync=True)
    can_fix = traitlets.Bool().tag(sync=True)
    fix: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, report: Report) -> None:
        self._report = report
        self._foldings: dict[str, Folding] = {}
        self._transport = picture.choose_tree(report, None).transport
        self._answers = 0
        super().__init__(
            "tree.js",
            headline=markup.render([reports.headline(report)]),
            transports={tree.transport: _tab_title(report, tree) for tree in report.trees},
            legend=[[status, f"{look.sign} {look.meaning}"] for status, look in picture.LOOKS.items()],
            drawing=self._draw(),
            can_fix=report._mender is not None,
        )
        self.on_msg(self._answer)

    @property
    def _folding(self) -> Folding:
        if self._transport not in self._foldings:
            self._foldings[self._transport] = Folding(picture.choose_tree(self._report, self._transport))
        return self._foldings[self._transport]

    def _answer(self, widget: object, request: dict[str, Any], buffers: object) -> None:
        folding, select, found = self._folding, None, ""
        match request:
            case {"do": "unfold", "node": int(node)} if node in folding.shown:
                folding.unfold(node)
            case {"do": "fold", "node": int(node)} if node in folding.shown:
                folding.fold(node)
            case {"do": "reveal", "node": int(node)} if 0 <= node < len(folding.nodes):
                folding.reveal(select := node)
            case {"do": "search", "words": str(words), "step": int(step)}:
                found = "no match"
                matches, matched = folding.search(words)
                if matches:
                    folding.reveal(select := matches[step % len(matches)])
                    found = f"{step % len(matches) + 1:,} of {len(matches):,}"
                    found += f" for {clip(matched, 60)}" * bool(matched) + ", Enter for the next" * bool(matches[1:])
                if omitted := sum(node.omitted for node in folding.nodes):
                    found += f" (not searched: {count(omitted, 'object')} that the tree has no room for)"
            case {"do": "fix"} if self.can_fix:
                mending = self._report._mender.again()
                told = markup.render(reports.mending(self._report, mending, "This cell"))
                self.fix = {"answer": self._answers, "told": told, "cell": mending.cell}
            case {"do": "switch", "transport": str(transport)} if transport in self.transports:
                self._transport = transport
            case {"do": "reset"}:
                del self._foldings[self._transport]
        self.drawing = self._draw(select, found)

    def _draw(self, select: int | None = None, found: str = "") -> dict[str, Any]:
        folding = self._folding
        to_save = picture.graph(folding)
        self._answers += 1
        return {
            "answer": self._answers,  # so that an answer that changes nothing still arrives
            "transport": self._transport,
            "verdict": markup.render(reports.under(self._report, self._transport)),
            "svg": picture.lay_out(picture.graph(folding, legend=False, background="transparent")),
            "files": {"svg": picture.lay_out(to_save), "dot": to_save.source},
            "nodes": self._describe(folding),
            "select": select,
            "found": found,
        }

    def _describe(self, folding: Folding) -> list[dict[str, Any]]:
        hanging = folding.hanging()
        described = []
        stack: list[tuple[int, int | None, int]] = [(0, None, 1)] if hanging else []
        while stack:
            index, parent, level = stack.pop()
            node = folding.nodes[index]
            links = [(label, to) for label, to in node.links[:_MOST_LINKS] if 0 <= to < len(folding.nodes)]
            described.append(
                {
                    "index": index,
                    "parent": parent,
                    "level": level,
                    "path": printable(node.path),
                    "name": clip(f"{node.path}, {node.type}, {picture.LOOKS[node.status].meaning}", 300),
                    "open": bool(hanging[index]),
                    "more": bool(folding.hidden(index)),
                    "faulty": node.finding is not None,
                    "finding": node.finding,
                    "detail": self._detail(folding, index),
                    "links": [[clip(label, 40), clip(folding.nodes[to].path, 80), to] for label, to in links],
                }
            )
            stack += [(child, index, level + 1) for child, _ in reversed(hanging[index])]
        return described

    def _detail(self, folding: Folding, index: int) -> str:
        node, findings = folding.nodes[index], self._report.findings
        facts = [node.type, node.summary, picture.LOOKS[node.status].meaning]
        facts.append(f"{size(node.tensor_bytes)} of tensors" if node.tensor_bytes else "")
        facts.append(f"{count(node.omitted, 'child', 'children')} not drawn" if node.omitted else "")
        finding = findings[node.finding] if node.finding is not None and 0 <= node.finding < len(findings) else None
        detail = markup.render([Text(" · ".join(clip(fact, 200) for fact in facts if fact), "quiet")])
        if node.error and (finding is None or (finding.errors and node.error not in finding.errors)):
            detail += markup.render([Verbatim("", node.error)])
        return detail + (markup.finding(finding) if finding else "")
