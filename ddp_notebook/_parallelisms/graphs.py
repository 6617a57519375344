"""For records that find a model's own gradients through the graph of each backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp_notebook._diagnose.faults.non_finite import LOSS
from ddp_notebook._internals import torch_compiler
from ddp_notebook._parallelisms.base import Model, Parallelism
from ddp_notebook._parallelisms.models import training
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.steps import CLOSE_STEPS, steps


class ReadThroughGraphs(Parallelism):
    """A walk of the graph is costly, so outside a close look only the loss is read."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # of parameters, by id
        self._running: Model | None = None
        self._hooks: list[Any] = []
        self._tell = self.guarded(training.gradient.send)

    def run_forward(self, model: Model, module: torch.nn.Module, inputs: object) -> None:
        self._running = model
        training.run_forward(model, module, inputs)

    def model_of_the_pass(self) -> Model | None:
        return self._running if self._running in self.models() else None

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        if (model := self.model_of_the_pass()) is None:
            return
        training.run_backward(model)
        model.has_unread_gradients = steps.count >= CLOSE_STEPS and not forward.is_looking
        for node in () if model.has_unread_gradients else backward.leaves():
            name = self.names.get(id(node.variable)) or f"a parameter of shape {list(node.variable.shape)}"
            self._hooks.append(node.register_prehook(self._hook(model, name)))
        if model.has_unread_gradients and isinstance(loss := losses[0], torch.Tensor) and not loss.dim():
            training.gradient.send(model, LOSS, loss)

    @backward.ended.hear_closely
    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _hook(self, model: Model, name: str) -> Callable[..., Any]:
        def on_gradient(gradients: tuple[torch.Tensor | None, ...]) -> None:
            if gradients[0] is not None:
                self._tell(model, name, gradients[0])

        return torch_compiler.skip_with_callees(on_gradient)
