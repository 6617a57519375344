"""Parameters that no wrapper holds: beside a wrapped model, or in a loop that has no wrapper at all."""

import os
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ddp_notebook._internals import torch_distributed, torch_tensors
from ddp_notebook._parallelisms.base import Claims, Model, Share
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._parallelisms.graphs import ReadThroughGraphs
from ddp_notebook._parallelisms.models import training
from ddp_notebook._protocol import outbox
from ddp_notebook._taps import channels, definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import CLOSE_STEPS, steps


class BareModel(Model):
    """All that a rank trains with no wrapper. Its `data` is the rank alone until it averages its gradients."""


class Unwrapped(ReadThroughGraphs):
    name = "unwrapped-parameter"

    def __init__(self) -> None:
        super().__init__()
        self._model: BareModel | None = None
        self._optimizers: set[int] = set()  # that live, and train it

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), by_hand]

    def models(self) -> list[Model]:
        return [self._model] if self._model else []

    def model_of_the_pass(self) -> Model | None:
        if self._model is None and self._may_meet():
            return self._meet() if any(torch_tensors.is_plain(node.variable) for node in backward.leaves()) else None
        return self._model

    def claim(self, claims: Claims) -> None:
        rest = {key: p for key, p in claims.rest.items() if torch_tensors.is_plain(p) and p.requires_grad}
        if not rest or torch_distributed.in_backward() or not training.knows_every_wrapper:
            return
        names = definitions.names_in_scope()
        if wrapped := [share.model for share in claims.shares] or [m for m in claims.models if m is not self._model]:
            self._claim_beside(max(reversed(wrapped), key=lambda model: bool(model.synced)), claims, rest, names)
        else:
            model = self._model or self._meet()
            claims.shares.append(Share(model, model.key, "own", _named(rest, names)))
            if self.names and self.names.keys().isdisjoint(rest) and not names.keys() & rest.keys() and has_peers():
                outbox.unwatched(
                    f"{type(claims.optimizer).__name__} trains copies or shards of a model that no wrapper holds, so "
                    "the model's own weights were not compared."
                )
            if (key := id(claims.optimizer)) not in self._optimizers:
                self._optimizers.add(key)
                weakref.finalize(claims.optimizer, self.guarded(self._let_go), key).atexit = False

    def _claim_beside(self, model: Model, claims: Claims, rest: dict[int, torch.Tensor], names: dict[int, str]) -> None:
        """They should agree on all of the model's ranks, unless those ranks' own collectives feed the loss."""
        # What is in no module and has no gradient was replaced after the optimizer was built.
        rest = {key: p for key, p in rest.items() if p.grad is not None or (key in names and steps.has_closure)}
        if not training.own_partners.isdisjoint(model.ranks[0].members):
            share = Share(model, channels.of_this_rank(), "own", _named(rest, names))
        elif claims.shares:  # a layer may be each rank's own on purpose, and a lone number, such as a temperature, not
            are_numbers = all(parameter.numel() == 1 for parameter in rest.values())
            share = Share(model, model.ranks, "beside" if are_numbers else "loose", _named(rest, names))
        else:
            share = Share(model, model.ranks, "loose", _named({k: p for k, p in rest.items() if k in names}, names))
        claims.shares += [share] if share.parameters else []

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        if len(forward.running) > 1 or not torch.is_grad_enabled() or not (self._model or self._may_meet()):
            return
        parameters = dict(module.named_parameters())
        if all(map(torch_tensors.is_plain, parameters.values())) and any(p.requires_grad for p in parameters.values()):
            self.names |= {id(parameter): definitions.bare(name) for name, parameter in parameters.items()}
            self.run_forward(self._model or self._meet(), module, inputs)

    @training.stepped.hear_closely
    def _on_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        model = self._model
        if model and shares and len(model.data[0].members) == 1 and steps.count <= CLOSE_STEPS:
            elements = sum(parameter.numel() for parameter in shares[0].parameters.values())
            model.data = channels.of_mesh(members) if (members := by_hand.averaged_with(elements)) else model.data

    @steps.counted.hear
    def _keep_count(self) -> None:
        if self._model:  # it may have several optimizers, and a scaler may skip them all
            self._model.step = steps.total + 1

    @training.found.hear
    def _give_way(self, model: Model) -> None:
        if model is not self._model:
            self._release()

    @run.groups_lost.hear
    def _release(self) -> None:
        if model := self._model:
            self._model, self.names = None, {}
            self._optimizers.clear()
            training.release(model)

    def _let_go(self, optimizer: int) -> None:
        if self._optimizers == {optimizer}:
            self._release()
        self._optimizers.discard(optimizer)

    def _may_meet(self) -> bool:
        return not training.living and training.knows_every_wrapper

    def _meet(self) -> BareModel:
        alone = channels.of_this_rank()
        self._model = BareModel(alone, alone, alone, step=steps.total + 1)
        training.add(self._model)
        return self._model


def _named(parameters: dict[int, torch.Tensor], names: dict[int, str]) -> dict[str, torch.Tensor]:
    named: dict[str, torch.Tensor] = {}
    for number, (key, parameter) in enumerate(parameters.items()):
        is_known = key in names and names[key] not in named
        named[names[key] if is_known else f"optimizer parameter {number} {list(parameter.shape)}"] = parameter
    return named


def has_peers() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_initialized() and dist.get_world_size() > 1)
