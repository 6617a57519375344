"""Local SGD, in which the replicas of a DDP model drift between averagings."""

from ddp_notebook._frameworks.base import loaded
from ddp_notebook._parallelisms.base import Claims, Parallelism
from ddp_notebook._parallelisms.models import training

HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook"
DRIFTS = "under local SGD, replicas rightly drift between averagings"


class LocalSgd(Parallelism):
    name = "local SGD"

    def claim(self, claims: Claims) -> None:
        if isinstance(claims.optimizer, loaded(["torch.distributed.optim:PostLocalSGDOptimizer"])):
            for share in claims.shares:
                training.let_drift(share.model, DRIFTS)
