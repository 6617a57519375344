"""Asks the records, and tells probes of models, whichever way they are trained in parallel."""

import operator
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ddp_notebook._internals import torch_distributed, torch_tensors
from ddp_notebook._parallelisms.base import Claims, Model, Parallelism, Share
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, listeners
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.dataflow import Flow, dataflow
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_is_up = operator.attrgetter("is_up")


class Training(Tap):
    name = "model"

    def __init__(self) -> None:
        self.found: Signal[[Model]] = Signal(self)
        self.running: Signal[[Model, object]] = Signal(self)  # forward with these inputs, also as a part of backward
        self.fed: Signal[[Model, nn.Module, object]] = Signal(self)  # then, unless it is a part of backward
        self.reached: Signal[[Model]] = Signal(self)  # by a backward pass
        self.gradient: Signal[[Model, str, torch.Tensor]] = Signal(self)  # this rank's own, before any reduction
        self.gradients: Signal[[Model, torch.Tensor]] = Signal(self)  # in its place, several end to end
        self.planned: Signal[[Optimizer, Sequence[Share]]] = Signal(self)  # before its first step with these
        self.stepping: Signal[[Optimizer, Sequence[Share]]] = Signal(self)
        self.stepped: Signal[[Optimizer, Sequence[Share]]] = Signal(self)
        self.updated: Signal[[Model]] = Signal(self)  # its gradients have been used
        self.released: Signal[[Model]] = Signal(self)
        self.kinds: Sequence[type[Parallelism]] = ()
        self.living = self._added = 0  # models
        self.partners: set[int] = set()  # with which this rank has exchanged tensors on the way to a loss
        self.own_partners: set[int] = set()  # those for which the code asked, and not a DTensor
        self._has_left_one_out = False
        self._undecided: list[tuple[Flow, set[int]]] = []
        self._followed_sites: set[int] = set()
        self._records: list[Parallelism] = []
        self._explaining: list[Parallelism] = []
        self._plans: weakref.WeakKeyDictionary[Optimizer, tuple[object, list[Share]]] = weakref.WeakKeyDictionary()

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), forward]

    def install(self) -> None:
        self._records = [listeners.the(kind) for kind in self.kinds]
        self._explaining = [each for each in self._records if type(each).explain is not Parallelism.explain]

    @property
    def knows_every_wrapper(self) -> bool:
        """Otherwise what looks like a bare model may be held by a wrapper that is not followed."""
        return not self._has_left_one_out and all(map(_is_up, self._records))

    def models(self) -> list[Model]:
        return [model for record in self._records if record.is_up for model in record.models()]

    def add(self, model: Model) -> None:
        self.living, self._added = self.living + 1, self._added + 1
        self.found.send(model)

    def release(self, model: Model) -> None:
        self.living -= 1
        self.released.send(model)

    def run_forward(self, model: Model, module: nn.Module, inputs: object) -> None:
        self.running.send(model, inputs)
        if not torch_distributed.in_backward():
            forward.begin()
            self.fed.send(model, module, inputs)

    def run_backward(self, model: Model) -> None:
        model.is_fresh, model.backward_site = True, callers.backward_site()
        self.reached.send(model)

    def update(self, model: Model) -> None:
        model.step, model.is_fresh = model.step + 1, False
        self.updated.send(model)

    def leave_out(self, why: str) -> None:
        self._has_left_one_out = True
        outbox.unwatched(why)

    def let_drift(self, model: Model, why: str) -> None:
        model.may_drift = True
        outbox.unwatched(f"The ranks' weights were not compared: {why}.")

    @collectives.explaining.hear
    def _explain(self, collective: CollectiveCall) -> None:
        for record in self._explaining:
            record.explain(collective)
            if collective.origin != "user":
                return

    @collectives.exchanging.hear
    @collectives.redistributing.hear
    def _note_partners(self, collective: CollectiveCall) -> None:
        if not (forward.is_in_pass and collective.may_feed_the_loss()):
            return
        site, peers = threads.site(collective.stack), set(collective.members) - {dist.get_rank()}
        is_own = collective.origin == "user"
        # A functional collective's output is of another class, and cannot be followed.
        is_plain = is_own and not collective.is_made_in("functional_collectives")
        if flow := dataflow.follow(collective.stack, collective.received) if is_plain else None:
            self._followed_sites.add(site)
            self._undecided.append((flow, peers))
        elif site not in self._followed_sites:
            self.partners |= peers
            self.own_partners |= peers if is_own else set()

    @backward.beginning.hear_closely
    def _take_those_that_fed_the_loss(self, losses: object) -> None:
        for flow, peers in self._undecided:
            if flow.has_fed_the_loss or flow.has_left_sight:
                self.partners |= peers
                self.own_partners |= peers

    @dataflow.settling.hear
    def _forget_flows(self) -> None:
        self._undecided.clear()

    @steps.before.hear
    def _before_step(self, optimizer: Optimizer) -> None:
        if steps.is_nested:  # under ZeRO, it steps only this rank's part, and the weights are exchanged after it
            return
        known, shares = self._plans.get(optimizer) or (None, [])
        if known != self._fingerprint(optimizer):
            trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
            claims = Claims(optimizer, {id(p): p for p in trained if torch_tensors.is_readable(p)}, self.models())
            for record in self._records:
                record.guarded(record.claim)(claims)
            self._plans[optimizer] = self._fingerprint(optimizer), (shares := claims.shares)
            self.planned.send(optimizer, shares)
        if not torch_distributed.in_backward():
            self.stepping.send(optimizer, shares)

    def _fingerprint(self, optimizer: Optimizer) -> object:
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        return self.living, self._added, sum(map(_is_up, self._records)), sizes

    @steps.after.hear
    def _after_step(self, optimizer: Optimizer) -> None:
        if steps.is_nested:
            return
        _, shares = self._plans.get(optimizer) or (None, [])
        if torch_distributed.in_backward():
            for share in shares:
                self.let_drift(share.model, "the optimizer steps inside backward")
            return
        self.stepped.send(optimizer, shares)
        for model in {share.model: None for share in shares if share.kind != "loose"}:
            if model.is_fresh or not model.synced:
                self.update(model)

    @run.groups_lost.hear
    def _forget_plans(self) -> None:
        self._plans.clear()


training = Training()
