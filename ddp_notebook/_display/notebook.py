"""What the display needs to know of IPython. None of it imports IPython where it is not running."""

import functools
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._display import markup, plain
from ddp_notebook._display.blocks import Block, Text
from ddp_notebook._results.base import Result
from ddp_notebook._results.trial import Trial

NOTHING = {"text/plain": ""}


class _RunningCell:
    def __init__(self, shell: Any) -> None:
        self.shown: list[weakref.ref[Any]] = []
        self.was_stopped = False
        shell.events.register("pre_run_cell", self._begin)
        shell.events.register("post_run_cell", self._end)

    def _begin(self, *event: object) -> None:
        self.shown, self.was_stopped = [], False

    def _end(self, result: Any) -> None:
        """A function has returned its result in spite of the stop. The kernel cancels its queue after a failed cell."""
        if self.was_stopped and kernel() is not None and result is not None and result.success:
            result.error_in_exec = KeyboardInterrupt()
            put("Stopped. Any cells that were waiting to run are cancelled.")


_running_cell = functools.cache(_RunningCell)


def kernel() -> Any:
    """The running Jupyter kernel; None in a terminal or a script."""
    return getattr(sources.shell(), "kernel", None)


def request() -> Mapping[str, Any]:
    """The message that made the kernel run this cell."""
    return dict(sources.shell().get_parent()) if hasattr(sources.shell(), "get_parent") else {}


def first_showing(result: Result) -> bool:
    """Whether this cell has yet to draw `result`. From now on it counts as drawn."""
    if (shell := sources.shell()) is None:
        return True
    # A trial is copied when its origin is attached, and its ranks and findings are what the copies share.
    identity = next(iter((*result.ranks, *result.findings)), result) if isinstance(result, Trial) else result
    if any(shown() is identity for shown in _running_cell(shell).shown):
        return False
    _running_cell(shell).shown.append(weakref.ref(identity))
    return True


def note_stop() -> None:
    """The user has stopped what this cell ran, so the cells that are queued must not run."""
    if (shell := sources.shell()) and threading.current_thread() is threading.main_thread():
        _running_cell(shell).was_stopped = True


def take_stop() -> bool:
    """Whether there was one, for a caller that will raise `KeyboardInterrupt` for it."""
    cell = _running_cell(sources.shell())
    was_stopped, cell.was_stopped = cell.was_stopped, False
    return was_stopped


def stamp() -> list[Block]:
    """For an output that may be saved, and seen again after its cell has had a newer one."""
    if not _is_from_a_page(request()):
        return []
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    stale = "It is stale if the cell has run since: %ddp_last shows the kernel's newest result."
    return [Text(f"This is the output of In[{sources.cell_number()}], from {when}. {stale}", "quiet")]


def put(text: str, html: Callable[[], str] | None = None) -> None:
    """Shows it in a notebook, and prints it elsewhere."""
    if kernel() is None:
        plain.write(text + "\n")
    else:
        publish_bundle({"text/plain": text} | ({"text/html": html()} if html else {}))


def put_result(blocks: Sequence[Block]) -> None:
    put(plain.render(blocks), lambda: markup.page(markup.render([*blocks, *stamp()])))


def publish(text: str, html: str) -> None:
    publish_bundle({"text/plain": text, "text/html": html})


def publish_bundle(bundle: Mapping[str, str]) -> None:
    CellOutput().show(bundle)


class CellOutput:
    """One output of the running cell, which can be replaced. All that we show in a notebook passes through here."""

    def __init__(self) -> None:
        self._request, self._name, self._is_shown = request(), uuid.uuid4().hex, False

    def show(self, bundle: Mapping[str, Any], metadata: Mapping[str, Any] | None = None, unfinished: str = "") -> None:
        """`unfinished` takes its place if the kernel goes away."""
        from IPython.display import display

        data, metadata = dict(bundle), dict(metadata or {})
        if _is_from_a_page(self._request):
            mark = {"execution": self._request["header"]["msg_id"], "name": self._name, "unfinished": unfinished}
            metadata["ddp_notebook"] = mark
            _executions(sources.shell()).keep(self._request, data, metadata)
        display(data, metadata=metadata, raw=True, display_id=self._name, update=self._is_shown)
        self._is_shown = True


def _is_from_a_page(message: Mapping[str, Any]) -> bool:
    return "cellId" in (message.get("metadata") or ()) and "code" in message["content"]


@functools.cache
def _executions(shell: Any) -> Any:
    from ddp_notebook._display.reloads import Executions

    return Executions(shell)
