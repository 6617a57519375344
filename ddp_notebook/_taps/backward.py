"""Backward passes. `autograd.grad` is a part of the forward pass, and so is no such pass."""

from collections.abc import Callable, Sequence
from typing import Any

from ddp_notebook._internals import names, patching, torch_compiler, torch_distributed, torch_modules
from ddp_notebook._taps.listeners import Signal, Tap
from ddp_notebook._taps.run import run


class BackwardTap(Tap):
    name = "backward"
    needs = (names.RUN_BACKWARD, names.GRAPH_TASK_ID)

    def __init__(self) -> None:
        self.beginning: Signal[[Sequence[object]]] = Signal(self)  # with its losses
        self.total = self._earlier = 0  # of the passes that have begun, once `beginning` has been heard
        self._is_a_pass = self.guarded(_is_a_pass)

    @property
    def count(self) -> int:
        """On live ranks, in this cell."""
        return self.total - self._earlier

    def install(self) -> None:
        patching.wrap(names.RUN_BACKWARD, self._on_engine, finish=torch_compiler.skip)

    @run.cell_began.hear
    def _count_afresh(self) -> None:
        self._earlier = self.total

    @torch_compiler.skip
    def _on_engine(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") and self._is_a_pass():
            self.beginning.send(outputs)
            self.total += 1
        return original(outputs, *args, **kwargs)


def _is_a_pass() -> bool:
    return not torch_distributed.in_backward() and not torch_modules.is_transformed()


backward = BackwardTap()
