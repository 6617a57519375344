"""torch's ZeroRedundancyOptimizer, which divides the optimizer's state of a DDP model between the ranks."""

from ddp_notebook._frameworks.base import loaded
from ddp_notebook._parallelisms.base import Claims, Parallelism
from ddp_notebook._parallelisms.models import training


class Zero(Parallelism):
    name = "ZeRO"

    def claim(self, claims: Claims) -> None:
        if isinstance(claims.optimizer, loaded(["torch.distributed.optim:ZeroRedundancyOptimizer"])):
            for share in claims.shares:
                training.let_drift(share.model, "under ZeRO, each rank rightly steps only its own shard")
