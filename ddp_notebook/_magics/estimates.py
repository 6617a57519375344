"""%ddp_estimate."""

from typing import Any

import ddp_notebook
from ddp_notebook._api import flags
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.estimate import Estimate

_ESTIMATE = flags.for_estimate(parser_of("%ddp_estimate [flags] TARGET"))


class Estimates(Magics):
    @magic(_ESTIMATE, "line_cell")
    def ddp_estimate(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Estimate:
        """Say whether the real model fits on the real number of GPUs, and what would help if not. It needs no GPU.

            %ddp_estimate -n 8 --gpu A100-80GB train.py --model llama-7b   a script
            %ddp_estimate -n 8 --nnodes 64 --gpu H100 train                a function, on 512 GPUs
            %ddp_estimate -n 8 --gpu 24 --largest batch_size train         the largest batch that fits in 24 GiB

        It takes the same targets as %ddp_trial. Build the model inside the target, where its size costs nothing.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call(_ESTIMATE, line, cell, scope)
            return self._keep(ddp_notebook.estimate(call.target, call.args, dict(call.kwargs), **options), call)
