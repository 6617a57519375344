"""In the first steps, plain tensors that become DTensors with a layout that nothing checks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp_notebook._internals import names, patching, torch_compiler, torch_modules, torch_tensors
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_STEPS = 3


class LayoutTap(Tap):
    name = "layout"

    def __init__(self) -> None:
        self.claimed: Signal[[torch.Tensor, Any, Sequence[Any]]] = Signal(self)  # in a module, with mesh and placements
        self._patch: patching.Patch | None = None

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), forward]

    @run.cell_began.hear
    def install(self) -> None:
        self._patch = self._patch or patching.wrap(names.FROM_LOCAL, self._on_conversion, finish=torch_compiler.skip)

    @steps.counted.hear_closely
    def _on_step(self) -> None:
        if self._patch and steps.count >= _STEPS:
            self._patch.close()
            self._patch = None

    @torch_compiler.skip
    def _on_conversion(self, original: Callable[..., Any], *args: Any) -> Any:
        if forward.running and torch_tensors.is_plain(args[1]) and not torch_modules.is_transformed():
            _, tensor, mesh, placements, is_checked, *_ = args
            if not is_checked:
                self.claimed.send(tensor, mesh, placements)
        return original(*args)


layouts = LayoutTap()
