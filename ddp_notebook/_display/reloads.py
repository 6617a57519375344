"""Gives a reloaded page the outputs that it lost: those since it was last saved, and those of cells that still run.

The kernel keeps what we showed in each cell's newest execution. A widget that has no view carries that to the page.
"""

import time
from collections.abc import Mapping
from typing import Any

import anywidget
import traitlets

from ddp_notebook._code import sources
from ddp_notebook._display import markup, plain
from ddp_notebook._display.blocks import Block, Text, Verbatim
from ddp_notebook._internals.ipykernel_shell import listener_of

_MOST_CELLS = 50
_MOST_OUTPUTS = 100  # of one cell


class Executions(anywidget.AnyWidget):
    # Changed in place, which sends nothing. A page that is loaded asks for every widget's state.
    newest: Any = traitlets.List().tag(sync=True)

    def __init__(self, shell: Any) -> None:
        self._esm = markup.asset("elements.js") + markup.asset("reloads.js")
        super().__init__()
        self._shell = shell
        self._follower: str | None = None  # the session of the page that was loaded last
        self.on_msg(lambda _, session, buffers: self._greet(session))
        listener_of(shell.kernel).hearers[self.model_id] = self._greet
        shell.events.register("post_run_cell", self._end)

    def keep(self, request: Mapping[str, Any], data: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """It replaces an earlier output with the same name in its metadata."""
        execution = self._of(request)
        outputs = {each["metadata"]["ddp_notebook"]["name"]: each for each in execution["outputs"]}
        outputs[metadata["ddp_notebook"]["name"]] = {"output_type": "display_data", "data": data, "metadata": metadata}
        self._store(execution | {"outputs": list(outputs.values())[-_MOST_OUTPUTS:]})

    def _of(self, request: Mapping[str, Any]) -> dict[str, Any]:
        header, source, number = request["header"], request["content"]["code"], sources.cell_number()
        if known := next((each for each in self.newest if each["id"] == header["msg_id"]), None):
            return dict(known)
        said = f"This cell last ran as In[{number}], after the page was saved, and with this text:"
        note: list[Block] = [Text(said, "warn"), Verbatim("", source)]
        return {
            "id": header["msg_id"],
            "session": header["session"],
            "cell": request["metadata"]["cellId"],
            "source": source,
            "number": number,
            "ended": None,
            "outputs": [],
            "note": {"text/plain": plain.render(note), "text/html": markup.page(markup.render(note))},
        }

    def _end(self, result: Any) -> None:
        """Also of a cell that showed nothing of ours this time, whose earlier output is now stale."""
        request = self._shell.get_parent()
        if not any(each["cell"] == request.get("metadata", {}).get("cellId") for each in self.newest):
            return
        error = getattr(result, "error_before_exec", None) or getattr(result, "error_in_exec", None)
        self._store(self._of(request) | {"ended": time.time(), "raised": type(error).__name__ if error else ""})

    def _store(self, execution: dict[str, Any]) -> None:
        others = [each for each in self.newest if each["cell"] != execution["cell"]]
        self.newest[:] = [*others, execution][-_MOST_CELLS:]
        if self._follower not in (None, execution["session"]):
            self.send([execution])

    def _greet(self, session: str) -> None:
        self._follower = session
        self.send(list(self.newest))
