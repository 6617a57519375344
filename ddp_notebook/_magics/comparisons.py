"""%ddp_compare."""

from typing import Any

import ddp_notebook
from ddp_notebook._api import flags
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.comparison import Comparison

_COMPARE = flags.for_compare(parser_of("%ddp_compare [flags] TARGET"))


class Comparisons(Magics):
    @magic(_COMPARE, "line_cell")
    def ddp_compare(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Comparison:
        """Run one target on a single device, under DP and under DDP, and show what passed and what failed.

            %ddp_compare model(batch)
            %ddp_compare train -n 4

        It takes the same targets as %ddp_trial. For a module with its batch, it also
        compares the loss and the gradients with those of the single device.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call(_COMPARE, line, cell, scope)
            return self._keep(ddp_notebook.compare(call.target, call.args, dict(call.kwargs), **options), call)
