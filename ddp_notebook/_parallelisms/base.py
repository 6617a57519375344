"""The record of a way of training in parallel, and what it says of a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.divergence import Unreduced
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.listeners import Listener


@dataclass(eq=False)
class Model:
    """Weights that are trained together. It holds no wrapper, so that the user can still free that."""

    key: CallId  # by which every rank knows it
    data: CallId  # the ranks whose gradients are averaged, and which should therefore get different data
    ranks: CallId  # all that train it
    synced: Mapping[str, torch.Tensor] = field(default_factory=dict)  # the parameters that the wrapper made equal
    may_drift: bool = False  # its replicas are not meant to stay equal
    steps_a_shard: bool = False  # of replicas, which are then gathered, and so agree whatever each rank did
    step: int = 1  # the update of its weights that its gradients are for
    is_fresh: bool = False  # there was a backward pass since the last
    unreduced: Unreduced = ""  # in the latest backward pass
    reductions: int = 0
    backward_site: int = 0
    bare_site: int = 0  # where it was called past its wrapper, since it was last called through it
    has_unread_gradients: bool = False  # only the loss of its latest backward pass was told of


class Share(NamedTuple):
    """Those of an optimizer's parameters that the same ranks must agree on."""

    model: Model
    among: CallId
    # A wrapper syncs them; a mesh holds them; they are trained beside a model's own; the same, but they may be meant to
    # differ; or nothing says which ranks should agree on them.
    kind: Literal["step", "mesh", "beside", "loose", "own"]
    parameters: Mapping[str, torch.Tensor]


@dataclass
class Claims:
    """An optimizer's parameters, as they pass down the list of records."""

    optimizer: Optimizer
    rest: dict[int, torch.Tensor]  # by id, those that no record has taken
    models: list[Model]  # all that live
    shares: list[Share] = field(default_factory=list)

    def take(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in parameters if self.rest.pop(id(parameter), None) is not None}


class Parallelism(Listener):
    """Whatever a record leaves out does not apply to it. It tells `training` of its models' passes and gradients."""

    def models(self) -> list[Model]:
        """Those that live, oldest first."""
        return []

    def claim(self, claims: Claims) -> None:
        """Takes the parameters that it holds, and says which ranks must agree on each."""

    def explain(self, collective: CollectiveCall) -> None:
        """Fills in why it makes this collective, if it does. It is asked even once it has stood down."""
