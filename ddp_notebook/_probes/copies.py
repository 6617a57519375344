"""Tells of a rank that trained, and exchanged nothing that could carry what it learnt."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.separate_copies import Alone
from ddp_notebook._diagnose.faults.unwrapped import UNKNOWN
from ddp_notebook._internals import torch_tensors
from ddp_notebook._parallelisms import training
from ddp_notebook._parallelisms.base import Model, Share
from ddp_notebook._parallelisms.by_hand import by_hand
from ddp_notebook._parallelisms.unwrapped import BareModel, has_peers
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._probes.unwrapped import UnwrappedWeights
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import listeners
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_METRICS = 8  # elements; more than this between a backward pass and its step may be a compressed gradient
_PASSES = 16
_NO_PEER = "The model's wrapper has only one rank in its group, so its weights were not compared with any others."


class Copies(Listener):
    name = "separate-copies"

    def __init__(self) -> None:
        self._site: int | None = None  # of the first step
        self._start: Reading[tuple[int, ...]] = Reading((), tuple)
        self._is_wrapped = False  # with no other rank in its group
        self._may_share = self._is_understood = False
        self._unwrapped = listeners.the(UnwrappedWeights)
        self._before_any_step: dict[int, Reading[tuple[int, ...]]] = {}  # by a module's id

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), by_hand, self._unwrapped]

    @training.fed.hear_closely
    def _on_model(self, model: Model, module: nn.Module, inputs: object) -> None:
        if not isinstance(model, BareModel) or steps.calls or backward.count > _PASSES:
            return
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if backlog.may_compute_on(trained[0]):
            earlier, now = self._before_any_step.get(id(module)), digests.Parameters(trained).take(whole=False)
            self._before_any_step[id(module)] = now
            if earlier and backward.count:
                backlog.after([earlier, now], self, lambda: _say_if_changed(earlier.value, now.value))

    @training.stepping.hear
    def _before_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        if self._site is not None or self._is_understood or not has_peers():
            return
        is_left_out = not shares and collectives.has_exchanged  # as when it steps copies of a wrapped model's weights
        if is_left_out or any(len(r[0].members) > 1 for s in shares for r in (s.among, s.model.data, s.model.ranks)):
            self._is_understood = True  # a wrapper joins it to other ranks
            return
        trained = [p for group in optimizer.param_groups for p in group["params"] if torch_tensors.is_readable(p)]
        self._site = threads.site()
        self._is_wrapped = any(not isinstance(share.model, BareModel) for share in shares)
        self._may_share = any(map(by_hand.mark_of, trained))
        if any(torch_tensors.is_plain(p) and p.is_cpu and p.is_shared() for p in trained):
            self._site, self._is_understood = None, True  # as in Hogwild, which needs no collective
            outbox.unwatched("The ranks share their parameters' memory, so they have no replicas to compare.")
        elif trained and backlog.may_compute_on(trained[0]):
            self._start = digests.Parameters(trained).take(whole=False)

    @training.stepped.hear
    def _after_step(self, optimizer: Optimizer, shares: Sequence[Share]) -> None:
        if self._is_understood:
            return
        elements = sum(parameter.numel() for share in shares for parameter in share.parameters.values())
        self._is_understood = bool(by_hand.linked or training.partners or by_hand.averaged_with(elements))
        self._may_share |= by_hand.since_backward.total() > _METRICS or not backward.total

    @by_hand.between_steps.hear
    def _on_exchange(self) -> None:
        self._may_share |= self._is_wrapped  # it may be its weights, as in local SGD

    @run.ended.hear
    def _on_end(self, failed: bool) -> None:
        backlog.clear()
        site, self._site = self._site, None
        if site is None or failed or self._unwrapped.has_mixed:
            return
        is_all_seen = training.knows_every_wrapper and not collectives.has_met_an_unknown
        shares = self._is_understood or self._may_share
        if not collectives.has_exchanged or (is_all_seen and not shares):
            start = hash(self._start.value) if self._start.value else None
            outbox.post(Alone(site, start, collectives.has_exchanged, self._is_wrapped))
        if collectives.has_exchanged and not self._is_understood:
            outbox.unwatched(_NO_PEER if self._is_wrapped else UNKNOWN)


def _say_if_changed(earlier: tuple[int, ...], now: tuple[int, ...]) -> None:
    if earlier != now:
        outbox.unwatched("Weights that are updated with neither a wrapper nor an optimizer were not watched.")
