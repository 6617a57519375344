"""Noise and masks that come from a default generator. Dropout, integers and permutations take other ways."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, operators
from ddp_notebook._taps.listeners import Signal, Tap


class DrawTap(Tap):
    name = "draw"
    needs = (names.KEYS_AFTER,)

    def __init__(self) -> None:
        self.drawn: Signal[[torch.Tensor, str]] = Signal(self)  # and its distribution

    def install(self) -> None:
        for distribution, overload in (("normal", "default"), ("uniform", "default"), ("bernoulli", "Tensor")):
            operator = getattr(getattr(torch.ops.aten, f"{distribution}_"), overload)
            operators.pass_through(operator, functools.partial(self._on_draw, distribution))

    def _on_draw(self, distribution: str, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        drawn = proceed(*args, **kwargs)
        if kwargs.get("generator") is None:
            self.drawn.send(drawn, distribution)
        return drawn


draws = DrawTap()
