"""%ddp_trial and %ddp_last."""

from typing import Any

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.trial import Trial

_TRIAL = flags.for_trial(parser_of("%ddp_trial [flags] TARGET"))
_LAST = parser_of("%ddp_last")


class Trials(Magics):
    @magic(_TRIAL, "line_cell")
    def ddp_trial(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Trial:
        """Run your code on several ranks, with live logs, and say why it crashed, hung or trained wrong.

            %ddp_trial --steps 5 trainer.fit(model)   a smoke test, which leaves your files as they were
            %ddp_trial train                          a function; rank and world_size are filled in
            %ddp_trial trainer.fit(model, loader)     a call, which is made in the ranks
            %ddp_trial model(batch) --strategy dp     a module with its batch
            %ddp_trial -n 4 train.py --lr 0.1         a script; what follows its name is its own
            %ddp_trial -m package.train               a module, as for python -m

            %%ddp_trial -n 2
            print(dist.get_rank())                    a cell, with the variables that it uses

        Ranks get copies, so the notebook's objects are left as they were. After
        `trial = %ddp_trial train`, what rank 0 returned is in trial.ranks[0].value.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call(_TRIAL, line, cell, scope)
            return self._keep(ddp_notebook.trial(call.target, call.args, dict(call.kwargs), **options), call)

    @magic(_LAST)
    def ddp_last(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Show this kernel's newest trial, comparison or check again, as when the page has lost its output."""
        with self._reading(local_ns) as scope:
            _LAST.read(scope.words(line))
            cell, result = self._notebook.loaded
            if (ran := self._newest(scope)) is not None and (ran._origin.cell or 0) >= cell:
                cell, result = ran._origin.cell, ran
            if result is None:
                raise WrongCall(
                    "This kernel has no result. Any on the page is from before it started: run that cell again."
                )
        _display.show_notes([f"The newest result is that of In[{cell}]."], "quiet")
        _display.show(result)
        return result
