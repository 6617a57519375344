"""The several trials of one comparison, shown one after another in one place."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ddp_notebook._display import notebook, waiting
from ddp_notebook._results.live import Output, Request
from ddp_notebook._results.trial import Trial

if TYPE_CHECKING:
    from ddp_notebook._display.trial_widget import WidgetView


class Series:
    """The view of each of the trials in turn. Once one has been stopped, so is every later one."""

    def __init__(self, say: Callable[[str], None], widget: "WidgetView | None" = None) -> None:
        self.say, self._widget = say, widget
        self._label, self._is_stopped = "", False

    def of(self, label: str) -> "Series":
        self._label = label
        if self._widget:
            self._widget.begin_run(label)
        return self

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        if self._widget:
            self._widget.update(snapshot, output)
        else:
            activity = next((rank.activity for rank in snapshot.ranks if rank.activity), "")
            self.say(f"{self._label}, {activity}" if activity else self._label)

    def requests(self) -> Sequence[Request]:
        return ("stop",) if self._is_stopped else self._widget.requests() if self._widget else ()

    def close(self, result: Trial | None) -> None:
        self._is_stopped |= result is not None and result._is_interrupted


@contextlib.contextmanager
def series(title: str) -> Iterator[Series]:
    """A trial's widget in a kernel, and a line of progress elsewhere. Either is gone in the end."""
    if notebook.kernel() is None:
        with waiting.progress(f"Comparing {title}") as say:
            yield Series(say)
        return
    from ddp_notebook._display.trial_widget import WidgetView

    widget = WidgetView(f"the comparison of {title}")
    try:
        yield Series(lambda text: widget.say(f"Comparing {title}: {text}".removesuffix(": ")), widget)
    finally:
        widget.dismiss()
