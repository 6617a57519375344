"""A live cell: a few lines if it ends well, and else all that a trial shows. While a long one runs, that shows too."""

import time
from collections.abc import Callable, Sequence

from ddp_notebook._display import files, notebook, outlines, plain, screen, trials
from ddp_notebook._display.wording import alike
from ddp_notebook._results.live import Output, Request, View
from ddp_notebook._results.trial import Trial

_SECONDS_SHORT = 1.0
_UNDER_WAY = {"starting", "running", "waiting"}
_LINES = 200  # of each rank's log


class CellView:
    def __init__(self, open_view: Callable[[], View]) -> None:
        self._open_view, self._opens_at = open_view, time.monotonic() + _SECONDS_SHORT
        self._view: View | None = None
        self._output: list[Output] = []

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        self._output += output
        states = {rank.state for rank in snapshot.ranks}
        if not self._view and ("debugging" in states or (time.monotonic() > self._opens_at and states & _UNDER_WAY)):
            self._view = self._open_view()
        if self._view:
            self._view.update(snapshot, self._output)
            self._output = []

    def requests(self) -> Sequence[Request]:
        return self._view.requests() if self._view else ()

    def close(self, result: Trial | None) -> None:
        dismiss = getattr(self._view, "dismiss", None)  # a terminal cannot take back what it has printed
        if dismiss and result and _is_well(result) and all(rank.log.count("\n") <= _LINES for rank in result.ranks):
            dismiss()  # what a cell leaves on the page does not depend on how long it took
            self._view = None
        if self._view:
            self._view.close(result)
        if result is None:
            return
        if result._is_interrupted:
            notebook.note_stop()
        is_brief = not self._view and _is_well(result)
        if not self._view and notebook.first_showing(result) and not is_brief:
            notebook.put_result(outlines.outline(result))
        _show_outputs(result, with_logs=is_brief)
        if is_brief and (remarks := [*result.notes, *filter(None, [plain.render(files.blocks(result.files))])]):
            notebook.put("\n".join(remarks))


def _is_well(result: Trial) -> bool:
    return result.ok and not result.findings


def _show_outputs(result: Trial, *, with_logs: bool) -> None:
    """Ranks that have the same to show share it."""
    lines: list[str] = []
    groups = alike(
        result.ranks, lambda rank: (rank.log * with_logs, tuple(tuple(each.items()) for each in rank._shown))
    )
    for (log, _), ranks in groups.items():
        label = f"[{trials.name(result, ranks)}]"
        lines += _labelled(label, screen.ending(log, _LINES) if log else "")
        for bundle in ranks[0]._shown:
            if bundle.keys() <= {"text/plain"} or notebook.kernel() is None:
                lines += _labelled(label, bundle.get("text/plain", ""))
            else:
                notebook.put("\n".join([*lines, label]))
                notebook.publish_bundle(bundle)
                lines = []
    if lines:
        notebook.put("\n".join(lines))


def _labelled(label: str, text: str) -> list[str]:
    return [f"{label} {line}" for line in text.splitlines()]
