"""Everything the user sees. Graphviz, IPython and the widgets load only when something needs them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ddp_notebook._display import markup, notebook, plain, reports
from ddp_notebook._display.blocks import Image, Text, Tone
from ddp_notebook._display.cells import CellView
from ddp_notebook._display.folding import Folding
from ddp_notebook._display.notebook import note_stop, take_stop
from ddp_notebook._display.outlines import outline
from ddp_notebook._display.series import Series, series
from ddp_notebook._display.terminal import TerminalView
from ddp_notebook._display.waiting import progress, progress_bar
from ddp_notebook._results.base import Result
from ddp_notebook._results.live import Output, View
from ddp_notebook._results.report import Mending, Report
from ddp_notebook._results.trial import Trial

if TYPE_CHECKING:
    import graphviz

__all__ = [
    "Series",
    "cell_view",
    "graph",
    "live_view",
    "note_stop",
    "progress",
    "progress_bar",
    "series",
    "show",
    "show_mending",
    "show_notes",
    "svg",
    "take_stop",
    "text",
]


def text(result: Result) -> str:
    return plain.render(outline(result))


def show(result: Result) -> None:
    """Draw a result where the user is, unless this cell has drawn it already."""
    if not notebook.first_showing(result):
        return
    if notebook.kernel() is not None and isinstance(result, Report) and result.trees:
        _show_tree(result)
    elif notebook.kernel() is not None and isinstance(result, Trial) and result._is_from_outside:
        _show_with_logs(result)
    else:
        notebook.put_result(outline(result))


def show_notes(notes: Sequence[str], tone: Tone = "warn") -> None:
    if notes:
        notebook.put("\n".join(notes), lambda: markup.page(markup.render(Text(note, tone) for note in notes)))


def show_mending(report: Report, mending: Mending | None) -> None:
    blocks = reports.mending(report, mending, "The cell below")
    notebook.put(plain.render(blocks), lambda: markup.page(markup.render(blocks)))


def graph(report: Report, transport: str | None = None) -> "graphviz.Digraph":
    from ddp_notebook._display import picture

    return picture.graph(Folding(picture.choose_tree(report, transport)))


def svg(report: Report, transport: str | None = None) -> str:
    from ddp_notebook._display import picture

    return picture.lay_out(graph(report, transport))


def live_view(title: str) -> View:
    """A widget in a kernel, and lines prefixed by rank elsewhere. Either shows the result when it is closed."""
    if notebook.kernel() is None:
        return TerminalView()
    from ddp_notebook._display.trial_widget import WidgetView

    return WidgetView(title)


def cell_view() -> View:
    return CellView(lambda: live_view("the cell"))


def _show_with_logs(trial: Trial) -> None:
    view = live_view(trial.target)
    view.update(trial, [Output(rank.rank, rank.log, rank.log.encode) for rank in trial.ranks if rank.log])
    view.close(trial)


def _show_tree(report: Report) -> None:
    from ddp_notebook._display import picture
    from ddp_notebook._display.tree_widget import TreeWidget

    widget = TreeWidget(report)
    widget.show()
    still = graph(report)
    still.graph_attr["bgcolor"] = "transparent"
    image = Image(picture.lay_out(still), f"The objects in {report.name}, with the paths to any culprits")
    html = widget.twin_html([reports.headline(report), image]) + markup.render(reports.details(report))
    notebook.publish(text(report), markup.page(html))
