"""%ddp_load and %ddp_attach."""

from typing import Any

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._code import sources
from ddp_notebook._magics.base import Magics, magic, parser_of

_LOAD = parser_of("%ddp_load PATH")
_ATTACH = parser_of("%ddp_attach PID")


class PostMortem(Magics):
    @magic(_LOAD)
    def ddp_load(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Say why a job died or hung, from what it left behind. Nothing in those files is run.

        %ddp_load slurm-4812.out     a log
        %ddp_load logs/              a folder of logs, or of Flight Recorder dumps
        %ddp_load trial.json         a saved result, or a recording's folder
        """
        with self._reading(local_ns) as scope:
            return self._show(ddp_notebook.load(flags.path_among(_LOAD, scope.words(line))))

    @magic(_ATTACH)
    def ddp_attach(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Say where a job that is running on this machine hangs, and leave it running.

        %ddp_attach 31337            the process id of its launcher, or of any of its ranks
        """
        with self._reading(local_ns) as scope:
            words = [str(scope.names.get(word, word)) for word in scope.words(line)]
            return self._show(ddp_notebook.attach(flags.pid_among(_ATTACH, words)))

    def _show(self, result: Any) -> Any:
        self._notebook.loaded = sources.cell_number() or 0, result
        _display.show(result)
        return result
