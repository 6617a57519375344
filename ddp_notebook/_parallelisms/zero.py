"""torch's ZeroRedundancyOptimizer, which divides the optimizer's state of a DDP model between the ranks."""

from ddp_notebook._frameworks.base import loaded
from ddp_notebook._parallelisms.base import Claims, Parallelism


class Zero(Parallelism):
    name = "ZeRO"

    def claim(self, claims: Claims) -> None:
        if isinstance(claims.optimizer, loaded(["torch.distributed.optim:ZeroRedundancyOptimizer"])):
            for share in claims.shares:
                share.model.steps_a_shard = True
