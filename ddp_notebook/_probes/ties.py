"""Reports tied parameters that are trained apart."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.suspicions import Suspected
from ddp_notebook._internals import torch_sharding
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Share
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import definitions
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.ties import ties


class Ties(Listener):
    name = "broken-tie"

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), ties]

    @training.planned.hear
    def _on_plan(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for number, tie in enumerate(ties.ties):
            ends = {end: parameter for end in tie.ends if (parameter := end.parameter) is not None}
            if trained.isdisjoint(map(id, ends.values())) or len(set(map(_memory, ends.values()))) < 2:
                continue
            # A module that only lends a parameter to another model is no part of the same one.
            for root in definitions.roots():
                paths = {id(module): path for path, module in root.named_modules()}
                inside = {
                    definitions.bare(f"{paths[id(end.module())]}.{end.name}".lstrip(".")): parameter
                    for end, parameter in ends.items()
                    if id(end.module()) in paths
                }
                if len(set(map(_memory, inside.values()))) > 1:
                    sites = (tie.parted_at, tie.site, threads.site())
                    outbox.post(Suspected("untied", number, tuple(inside), len(inside), sites))


def _memory(parameter: torch.Tensor) -> object:
    """Two parameters over one memory are stepped twice, and stay equal."""
    local = torch_sharding.local(parameter)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided
    return (is_plain and local.numel() and local.data_ptr()) or id(parameter)
