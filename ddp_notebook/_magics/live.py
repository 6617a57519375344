"""%ddp_start, %%ddp and %ddp_stop."""

from typing import Any

from ddp_notebook._api import flags, start
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.trial import Trial

_START = flags.for_start(parser_of("%ddp_start [flags]"))
_CELL = flags.for_cell(parser_of("%%ddp [flags]"))
_STOP = parser_of("%ddp_stop")


class Live(Magics):
    @magic(_START)
    def ddp_start(self, line: str, local_ns: dict[str, Any] | None = None) -> start.LiveRanks:
        """Start ranks that stay alive, for %%ddp cells to run on. Those of an earlier %ddp_start are ended.

        %ddp_start -n 2
        """
        with self._reading(local_ns) as scope:
            ranks = start.start(**_START.read(scope.words(line)))
        earlier, self._notebook.ranks = self._notebook.ranks, ranks
        if earlier:
            earlier.close()
        return ranks

    @magic(_CELL, "cell")
    def ddp(self, line: str, cell: str, local_ns: dict[str, Any] | None = None) -> Trial:
        """Run a cell on the live ranks, which keep their variables for the next one.

            %%ddp
            loss = step(model, batch)

            %%ddp --rank 1
            model.module.head.weight

        It takes from the notebook what the ranks have not set themselves, and is watched as a trial is.
        """
        with self._reading(local_ns) as scope:
            options = _CELL.read(scope.words(line))
            if (ranks := self._ranks()) is None:
                raise WrongCall("%%ddp has no live ranks. Start some with %ddp_start -n 2, or use %%ddp_trial instead.")
            result = start.run_cell(ranks, cell, self._shell.user_global_ns, f"%%ddp {line}".strip(), **options)
            return self._hand_over(result)

    @magic(_STOP)
    def ddp_stop(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """End the live ranks, and with them their variables."""
        with self._reading(local_ns) as scope:
            _STOP.read(scope.words(line))
        if ranks := self._ranks():
            ranks.close()
        print(ranks or "%%ddp has no live ranks.")

    def _ranks(self) -> start.LiveRanks | None:
        """Those of %ddp_start. A notebook that does without it has the oldest of `ddp_notebook.start`."""
        return next((each for each in start.living() if self._notebook.ranks in (None, each)), None)
