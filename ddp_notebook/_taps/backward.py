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
        self.ended: Signal[[]] = Signal(self)  # also if it raised
        self._losses: Sequence[object] = ()
        self._leaves: list[Any] | None = None
        self.total = self._earlier = 0  # of the passes that have begun, once `beginning` has been heard
        self._is_a_pass = self.guarded(_is_a_pass)

    @property
    def count(self) -> int:
        """On live ranks, in this cell."""
        return self.total - self._earlier

    def leaves(self) -> list[Any]:
        """The nodes that accumulate this pass's gradients, each with its `variable`. The first call walks the graph."""
        if self._leaves is None:
            waiting = [node for loss in self._losses if (node := getattr(loss, "grad_fn", None)) is not None]
            seen = dict.fromkeys(waiting)
            while waiting:
                fresh = {
                    node: None for node, _ in waiting.pop().next_functions if node is not None and node not in seen
                }
                seen |= fresh
                waiting += fresh
            self._leaves = [node for node in seen if hasattr(node, "variable") and not node.next_functions]
        return self._leaves

    def install(self) -> None:
        patching.wrap(names.RUN_BACKWARD, self._on_engine, finish=torch_compiler.skip)

    @run.cell_began.hear
    def _count_afresh(self) -> None:
        self._earlier = self.total

    @torch_compiler.skip
    def _on_engine(self, original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("accumulate_grad") and self._is_a_pass()):
            return original(outputs, *args, **kwargs)
        self._losses, self._leaves = outputs, None
        self.beginning.send(outputs)
        self.total += 1
        try:
            return original(outputs, *args, **kwargs)
        finally:
            self.ended.send()
            self._losses, self._leaves = (), None


def _is_a_pass() -> bool:
    return not torch_distributed.in_backward() and not torch_modules.is_transformed()


backward = BackwardTap()
