"""Hears what the notebook's cells assign, where the objects do not show it: `steps = 4` again, or `huge[5] = 0`."""

import contextlib
from collections.abc import Collection
from typing import Any

from ddp_notebook._code import cells, sources


class Bindings(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._shell, self._bound, self._is_mixed = sources.shell(), set[str](), False
        self._stored_in: set[str] = set()
        if self._shell:
            self._shell.events.register("post_run_cell", self._after_a_cell)
            self.callback(self._shell.events.unregister, "post_run_cell", self._after_a_cell)

    def names(self, notebook: dict[str, Any]) -> tuple[Collection[str], Collection[str]]:
        """Those that were bound, and those with a part that was."""
        return (self._bound, self._stored_in) if self._shell and notebook is self._shell.user_global_ns else ((), ())

    def clear(self) -> None:
        """A cell is running on the ranks. The notebook's cell around it may bind names before that, or after."""
        self._bound, self._stored_in, self._is_mixed = set(), set(), True

    def _after_a_cell(self, result: Any) -> None:
        if not self._is_mixed and result and result.success:
            with contextlib.suppress(SyntaxError, RecursionError, MemoryError):
                source = self._shell.transform_cell(result.info.raw_cell)
                self._bound |= cells.names(source).own
                self._stored_in |= cells.stores(source)
        self._is_mixed = False
