"""What the two widgets share: each has a static twin in the next output, which shows whenever the widget does not.

A widget cannot be saved in a notebook, so the twin is what a reopened notebook, nbconvert and GitHub draw.
"""

import collections
import uuid
from collections.abc import Sequence
from typing import Any

import anywidget
import traitlets

from ddp_notebook._display import markup, notebook
from ddp_notebook._display.blocks import Block

_KEPT_ALIVE = 20  # older widgets are closed, and their twins take over
_alive: collections.deque["Widget"] = collections.deque()


class Widget(anywidget.AnyWidget):
    twin = traitlets.Unicode().tag(sync=True)  # the class by which the widget hides its twin

    def __init__(self, script: str, **state: Any) -> None:
        self._esm = markup.asset("elements.js") + markup.asset(script)
        self._css = markup.asset("result.css") + markup.asset("widgets.css")
        super().__init__(twin=f"dn-twin-{uuid.uuid4().hex[:12]}", **state)

    def show(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        # anywidget's own bundle carries the metadata by which Colab finds the widget's code.
        bundle: Any = self._repr_mimebundle_()
        data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
        data = {"application/vnd.jupyter.widget-view+json": view, **data, "text/plain": ""}
        self._output = notebook.CellOutput()
        self._output.show(data, metadata)
        _alive.append(self)
        while len(_alive) > _KEPT_ALIVE:
            _alive.popleft()._retire()

    def take_away(self) -> None:
        self._output.show(notebook.NOTHING)
        if self in _alive:
            _alive.remove(self)
            self._retire()

    def _retire(self) -> None:
        self.layout.close()
        self.close()

    def twin_html(self, blocks: Sequence[Block]) -> str:
        return f'<div class="dn-twin {self.twin}">{markup.render([*blocks, *notebook.stamp()])}</div>'
