"""In the first steps, plain tensors and gradients that become DTensors with a layout that nothing checks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp_notebook._internals import names, patching, torch_compiler, torch_modules, torch_tensors
from ddp_notebook._stacks import threads
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_STEPS = 3


class LayoutTap(Tap):
    name = "layout"

    def __init__(self) -> None:
        self.claimed: Signal[[torch.Tensor, Any, Sequence[Any]]] = Signal(self)  # in a module, with mesh and placements
        self.gradient_claimed: Signal[[torch.Tensor, Any, Sequence[Any], int]] = Signal(self)  # and a site
        self._patches: list[patching.Patch] = []
        self._follow = self.guarded(self._follow_gradient)

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), forward]

    @run.cell_began.hear
    def install(self) -> None:
        arounds = (names.FROM_LOCAL, self._on_conversion), (names.TO_LOCAL, self._on_unwrapping)
        self._patches = self._patches or [patching.wrap(*each, finish=torch_compiler.skip) for each in arounds]

    @steps.counted.hear_closely
    def _on_step(self) -> None:
        while self._patches and steps.count >= _STEPS:
            self._patches.pop().close()

    @torch_compiler.skip
    def _on_conversion(self, original: Callable[..., Any], *args: Any) -> Any:
        if forward.running and torch_tensors.is_plain(args[1]) and not torch_modules.is_transformed():
            _, tensor, mesh, placements, is_checked, *_ = args
            if not is_checked:
                self.claimed.send(tensor, mesh, placements)
        return original(*args)

    @torch_compiler.skip
    def _on_unwrapping(self, original: Callable[..., Any], *args: Any) -> Any:
        if forward.is_looking and forward.is_in_pass and not torch_modules.is_transformed():
            self._follow(*args)
        return original(*args)

    def _follow_gradient(self, node: Any, tensor: Any, declared: Sequence[Any] | None, *_: object) -> None:
        """Unless the code says otherwise, torch takes the plain tensor's gradient to have the DTensor's layout."""
        mesh, placements = tensor.device_mesh, declared or tensor.placements
        if not tensor.requires_grad or not any(each.is_replicate() for each in placements):
            return
        site = threads.site()

        def on_gradient(gradients: tuple[torch.Tensor | None, ...]) -> None:
            if gradients[0] is not None and torch_tensors.is_plain(gradients[0]):
                self.gradient_claimed.send(gradients[0], mesh, placements, site)

        node.register_prehook(torch_compiler.skip_with_callees(on_gradient))


layouts = LayoutTap()
