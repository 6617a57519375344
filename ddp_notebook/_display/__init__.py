"""Everything the user sees. Graphviz, IPython and the widgets load only when something needs them."""

from contextlib import AbstractContextManager

from ddp_notebook._display import notebook, plain, waiting
from ddp_notebook._display.outlines import outline
from ddp_notebook._display.terminal import TerminalView
from ddp_notebook._results.base import Result
from ddp_notebook._results.live import View


def text(result: Result) -> str:
    return plain.render(outline(result))


def show(result: Result) -> None:
    """Draw a result where the user is, unless this cell has drawn it already."""
    if notebook.first_showing(result):
        print(text(result))


def progress(title: str) -> AbstractContextManager[waiting.Say]:
    """`with progress(title) as say:` shows what `say` was last told, once the work has taken a while."""
    return waiting.progress(title)


def live_view(title: str) -> View:
    """A widget in a kernel, and lines prefixed by rank elsewhere. Either shows the result when it is closed."""
    return TerminalView()
