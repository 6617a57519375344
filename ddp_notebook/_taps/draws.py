"""Noise, masks and random integers. Dropout and permutations take other ways."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, operators
from ddp_notebook._taps.listeners import Signal, Tap

_OPERATORS = {
    "normal": ["default"],
    "uniform": ["default"],
    "bernoulli": ["Tensor"],
    "random": ["from", "to"],
    "exponential": ["default"],
}


class DrawTap(Tap):
    name = "draw"
    needs = (names.KEYS_AFTER,)

    def __init__(self) -> None:
        self.drawing: Signal[[]] = Signal(self)
        self.drawn: Signal[[torch.Tensor, str, bool]] = Signal(self)  # its operator, and if from a default generator

    def install(self) -> None:
        for name, overloads in _OPERATORS.items():
            for overload in overloads:
                operator = getattr(getattr(torch.ops.aten, f"{name}_"), overload)
                operators.pass_through(operator, functools.partial(self._on_draw, name))

    def _on_draw(self, name: str, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.drawing.send()
        drawn = proceed(*args, **kwargs)
        self.drawn.send(drawn, name, kwargs.get("generator") is None)
        return drawn


draws = DrawTap()
