"""Parameters that no wrapper holds."""

import os

import torch.distributed as dist

from ddp_notebook._internals import torch_distributed, torch_tensors
from ddp_notebook._parallelisms.base import Claims, Parallelism, Share
from ddp_notebook._parallelisms.models import training
from ddp_notebook._protocol import outbox
from ddp_notebook._taps import definitions


class Unwrapped(Parallelism):
    """Beside a model that is trained in parallel, they should agree on all of that model's ranks."""

    name = "unwrapped-parameter"

    def claim(self, claims: Claims) -> None:
        if claims.rest and claims.models and not torch_distributed.in_backward():
            self._claim_beside_a_model(claims)
        trained = (parameter for group in claims.optimizer.param_groups for parameter in group["params"])
        is_stale = any(not model.synced for model in claims.models) and all(p.grad is None for p in trained)
        if has_peers() and not (claims.shares or is_stale or training.has_left_one_out):
            outbox.unwatched(
                f"{type(claims.optimizer).__name__} trains parameters that neither DDP nor a mesh holds, so their "
                "replicas, gradients and data were not watched."
            )

    def _claim_beside_a_model(self, claims: Claims) -> None:
        model = max(reversed([share.model for share in claims.shares] or claims.models), key=lambda m: bool(m.synced))
        if not training.own_partners.isdisjoint(model.ranks[0].members):
            return  # the ranks' own collectives feed the loss, so each may hold a part of its own
        names, rest = definitions.names_in_scope(), claims.rest
        if claims.shares:
            names = {key: f"optimizer parameter {n} {list(p.shape)}" for n, (key, p) in enumerate(rest.items())} | names
        if named := {names[key]: p for key, p in rest.items() if key in names and torch_tensors.is_plain(p)}:
            claims.shares.append(Share(model, model.ranks, "beside" if claims.shares else "loose", named))


def has_peers() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_initialized() and dist.get_world_size() > 1)
