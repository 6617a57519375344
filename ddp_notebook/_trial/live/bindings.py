"""Hears which names the notebook's cells bind. After `steps = 4` is run again, nothing in the object shows it."""

import contextlib
from collections.abc import Collection
from typing import Any

from ddp_notebook._code import cells, sources


class Bindings(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._shell, self._bound, self._is_mixed = sources.shell(), set[str](), False
        if self._shell:
            self._shell.events.register("post_run_cell", self._after_a_cell)
            self.callback(self._shell.events.unregister, "post_run_cell", self._after_a_cell)

    def names(self, notebook: dict[str, Any]) -> Collection[str]:
        return self._bound if self._shell and notebook is self._shell.user_global_ns else ()

    def clear(self) -> None:
        """A cell is running on the ranks. The notebook's cell around it may bind names before that, or after."""
        self._bound, self._is_mixed = set(), True

    def _after_a_cell(self, result: Any) -> None:
        if not self._is_mixed and result and result.success:
            with contextlib.suppress(SyntaxError, RecursionError, MemoryError):
                self._bound |= cells.names(self._shell.transform_cell(result.info.raw_cell)).own
        self._is_mixed = False
