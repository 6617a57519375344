"""Looks, after steps 1, 2, 4, 8 and so on, for parameters that have gradients and that no optimizer holds."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from ddp_notebook._diagnose.faults.suspicions import Sign, Suspected
from ddp_notebook._internals import interpreter, torch_distributed, torch_modules, torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import backlog, digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls, definitions
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_NAMED = 8
_TEACHER_STEPS = 256


@dataclass
class _Orphan:
    """It names its parameters, since torch will not swap one to which there is a weak reference."""

    number: int
    root: Callable[[], nn.Module | None]
    before: dict[str, Reading[tuple[int, ...]]]
    sign: Sign
    sites: tuple[int, ...]
    optimizer: str
    is_a_twin: bool  # it has a trained model's shapes, so it may be a teacher that follows only now and then


class Orphans(Listener):
    name = "stale-optimizer"

    def __init__(self) -> None:
        self._looked_at = 0
        self._made_at: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._suspects: list[_Orphan] = []
        self._numbers = itertools.count()
        self._first_step, self._is_in_a_new_cell = 0, False

    @run.cell_began.hear
    def _begin_again(self) -> None:
        self._is_in_a_new_cell = True

    @calls.optimizer_built.hear
    def _remember(self, _: None, optimizer: Optimizer, *arguments: object) -> None:
        self._made_at[optimizer] = threads.site()

    @steps.after.hear
    def _on_step(self, optimizer: Optimizer) -> None:
        if (is_new := optimizer not in self._stepped) and self._is_in_a_new_cell:
            self._first_step, self._looked_at, self._is_in_a_new_cell = steps.total - 1, 0, False
        step = steps.total - self._first_step
        is_due = step.bit_length() > self._looked_at.bit_length()
        if is_new:
            self._stepped.add(optimizer)
        for suspect in self._suspects if steps.count <= _TEACHER_STEPS else ():
            if suspect.is_a_twin and not is_due and not torch_distributed.in_backward():
                self._review(suspect, set(), is_later=False)
        if not (is_due or (is_new and self._suspects)) or torch_distributed.in_backward():
            return
        stepped = {id(parameter) for each in self._stepped for parameter in _parameters(each)}
        held = {id(parameter) for each in interpreter.instances(Optimizer) for parameter in _parameters(each)}
        for suspect in self._suspects:
            self._review(suspect, stepped if suspect.sign == "idle optimizer" else held, is_later=is_due)
        if is_due:
            self._looked_at = step
            self._look(optimizer, held, stepped)

    def _look(self, optimizer: Optimizer, owned: set[int], stepped: set[int]) -> None:
        roots, own = definitions.roots(), _parameters(optimizer)
        in_models = {id(parameter) for root in roots for parameter in root.parameters()}
        if any(_has_gradient(p) and id(p) not in in_models and p.numel() > 1 for p in own):
            return  # copies, which the code writes back
        is_idle = not any(map(_has_gradient, own)) and not optimizer.state
        is_outdated = not is_idle and any(p.requires_grad and p.grad is None and id(p) not in in_models for p in own)
        held = stepped if is_idle else owned  # an optimizer may step only now and then
        trained = [_layout(root) for root in roots if any(id(p) in held for p in root.parameters())]
        known = {(id(suspect.root()), name) for suspect in self._suspects for name in suspect.before}
        for root in roots if len(self._suspects) < _NAMED else ():
            unheld = {
                f"{path}.{name}".lstrip("."): parameter
                for path, module in root.named_modules()
                for name, parameter in torch_modules.own_tensors(module).items()
                if id(parameter) not in held and _has_gradient(parameter) and (module.training or is_idle)
                if isinstance(parameter, nn.Parameter) and is_plain(torch_sharding.local(parameter))
            }
            is_a_twin = not is_idle and _layout(root) in trained and not any(id(p) in held for p in root.parameters())
            if unheld := {n: p for n, p in unheld.items() if (id(root), n) not in known}:
                was_replaced = is_outdated and not set(map(id, own)).isdisjoint(map(id, root.parameters()))
                sign: Sign = "idle optimizer" if is_idle else "outdated optimizer" if was_replaced else "unheld"
                sites = (self._made_at.get(optimizer, 0), threads.site())[:: -1 if sign == "unheld" else 1]
                before = {name: _digest(parameter, whole=not is_a_twin) for name, parameter in unheld.items()}
                suspect = _Orphan(
                    next(self._numbers), weakref.ref(root), before, sign, sites, type(optimizer).__name__, is_a_twin
                )
                self._suspects.append(suspect)
                if sign != "unheld" and owned.isdisjoint(map(id, unheld.values())):
                    _tell(suspect, list(before))

    def _review(self, suspect: _Orphan, held: set[int], *, is_later: bool) -> None:
        if (root := suspect.root()) is None:
            return
        living = {name: p for name, p in root.named_parameters(remove_duplicate=False) if id(p) not in held}
        before = suspect.before
        now = {name: _digest(living[name], whole=not suspect.is_a_twin) for name in before if name in living}

        def tell() -> None:
            unchanged = [name for name, digest in now.items() if digest.value == before[name].value]
            if suspect.is_a_twin and len(unchanged) < len(before):  # it follows, or has an optimizer after all
                suspect.root, unchanged = lambda: None, []
            if is_later or len(unchanged) < len(before):
                _tell(suspect, unchanged)

        backlog.after([*now.values(), *before.values()], self, tell)


def _tell(suspect: _Orphan, names: list[str]) -> None:
    shown = tuple(map(definitions.bare, names[:_NAMED]))
    outbox.post(Suspected(suspect.sign, suspect.number, shown, len(names), suspect.sites, (suspect.optimizer,)))


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def _has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.is_leaf and parameter.requires_grad and parameter.grad is not None


def _layout(root: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in root.parameters() if not nn.parameter.is_lazy(parameter)]


def _digest(parameter: torch.Tensor, *, whole: bool) -> Reading[tuple[int, ...]]:
    return digests.Parameters([parameter]).take(whole=whole)
