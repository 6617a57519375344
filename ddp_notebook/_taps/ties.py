"""Parameters that several modules share, from the moment at which they are tied."""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ddp_notebook._code import frames
from ddp_notebook._internals import names, torch_compiler
from ddp_notebook._stacks import threads
from ddp_notebook._taps import calls
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.listeners import Tap

_MOST_TIES, _MOST_KNOWN = 4096, 1 << 16


class TiedName(NamedTuple):
    """It holds no parameter, since torch will not swap one to which there is a weak reference."""

    module: "weakref.ref[nn.Module]"
    name: str

    @property
    def parameter(self) -> torch.Tensor | None:
        return None if (module := self.module()) is None else names.OWN_PARAMETERS.of(module).get(self.name)


@dataclass
class Tie:
    ends: list[TiedName]
    site: int  # where it was made, if that was in this process
    parted_at: int = 0  # where torch first gave one of its ends another parameter
    used: set[int] = field(default_factory=set)  # for listeners: the ends whose modules have run


class TieTap(Tap):
    """A tie is forgotten when any code but torch's gives one of its ends another parameter, since that is meant."""

    name = "tie"

    def __init__(self) -> None:
        self.ties: list[Tie] = []  # oldest first, so that ranks which build the same model number them alike
        self._by_end: dict[tuple[int, str], Tie] = {}
        self._holders: dict[int, TiedName] = {}  # by a parameter's id

    def install(self) -> None:
        register_module_parameter_registration_hook(torch_compiler.skip_with_callees(self._hook))

    def _hook(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not backward.count and not torch.compiler.is_compiling():  # FSDP1 registers them again in every pass
            self.guarded(self._on_registration)(module, name, parameter)

    def _on_registration(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        end = TiedName(weakref.ref(module), name)
        if (tie := self._tie_at(module, name)) and end.parameter is not parameter:
            if _is_torchs_doing():
                tie.parted_at = tie.parted_at or threads.site()
            else:
                tie.ends = [each for each in tie.ends if each.module() is not module or each.name != name]
        self._note(end, parameter, is_new=True)

    @calls.replacing.hear
    def _before_replacing(self, module: nn.Module, *arguments: object) -> None:
        """A model that was copied or unpickled has ties that no registration showed."""
        for part in module.modules():
            for name, parameter in names.OWN_PARAMETERS.of(part).items():
                if parameter is not None:
                    self._note(TiedName(weakref.ref(part), name), parameter, is_new=False)

    @calls.emptied.hear
    def _after_emptying(self, *arguments: object) -> None:
        for tie in self.ties:
            if not tie.parted_at and len(_ids(tie.ends)) > 1:
                tie.parted_at = threads.site()

    def _note(self, end: TiedName, parameter: torch.Tensor, *, is_new: bool) -> None:
        first = self._holders.get(id(parameter))
        if first is None or first.parameter is not parameter:
            if len(self._holders) >= _MOST_KNOWN:
                self._holders.clear()
            self._holders[id(parameter)] = end
        elif (first.module() is not end.module() or first.name != end.name) and len(self.ties) < _MOST_TIES:
            if (tie := self._tie_at(first.module(), first.name)) is None:
                self.ties.append(tie := Tie([first], threads.site() if is_new else 0))
                self._by_end[id(first.module()), first.name] = tie
            if self._tie_at(end.module(), end.name) is not tie:
                tie.ends.append(end)
                self._by_end[id(end.module()), end.name] = tie

    def _tie_at(self, module: nn.Module | None, name: str) -> Tie | None:
        tie = self._by_end.get((id(module), name))
        return tie if tie and any(end.module() is module and end.name == name for end in tie.ends) else None


def _ids(ends: Iterable[TiedName]) -> set[int]:
    return {id(parameter) for end in ends if (parameter := end.parameter) is not None}


def _is_torchs_doing() -> bool:
    """Whether the assignment itself is in torch, as in `load_state_dict(assign=True)` or `parallelize_module`."""
    assigning = (nn.Module.register_parameter.__name__, nn.Module.__setattr__.__name__)
    for frame in frames.outward(sys._getframe()):
        if not frames.is_plumbing(frame.f_code.co_filename) and frame.f_code.co_name not in assigning:
            return str(frame.f_globals.get("__name__")).startswith("torch.")
    return False


ties = TieTap()
