"""The magics. Each reads its line, calls the public function of the same name, and shows and returns the result."""

import functools
import sys
from typing import Any

from ddp_notebook._api.reproduce import note_failures
from ddp_notebook._api.trial import warm_up
from ddp_notebook._magics.base import MagicsState
from ddp_notebook._magics.checks import Checks
from ddp_notebook._magics.comparisons import Comparisons
from ddp_notebook._magics.estimates import Estimates
from ddp_notebook._magics.live import Live
from ddp_notebook._magics.post_mortem import PostMortem
from ddp_notebook._magics.reproductions import Reproductions
from ddp_notebook._magics.trials import Trials

_FAMILIES = (Checks, Trials, Live, Comparisons, Estimates, Reproductions, PostMortem)


def register(shell: Any) -> None:
    notebook = MagicsState(shell)
    for family in _FAMILIES:
        family(notebook).register()
    note_failures(shell)
    warm_up()
    # Again after each cell, so that the frameworks it imported are loaded before the first trial needs them.
    if _warm_up_again not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _warm_up_again)


def _warm_up_again(result: object) -> None:
    _warm_up_for(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _warm_up_for(modules: int) -> None:
    warm_up()
