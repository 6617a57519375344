"""Noise and masks that come from a default generator. Dropout, integers and permutations take other ways."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, operators
from ddp_notebook._taps.listeners import Signal, Tap


class DrawTap(Tap):
    name = "draw"
    needs = (names.KEYS_AFTER,)

    def __init__(self) -> None:
        self.drawn: Signal[[torch.Tensor]] = Signal(self)

    def install(self) -> None:
        aten = torch.ops.aten
        for operator in (aten.normal_.default, aten.uniform_.default, aten.bernoulli_.Tensor):
            operators.pass_through(operator, self._on_draw)

    def _on_draw(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        drawn = proceed(*args, **kwargs)
        if kwargs.get("generator") is None:
            self.drawn.send(drawn)
        return drawn


draws = DrawTap()
