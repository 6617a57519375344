"""In a close look, sums what goes into and comes out of each layer, to find the first that was not finite."""

import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from ddp_notebook._code import frames, sources
from ddp_notebook._diagnose.faults.non_finite import Layer
from ddp_notebook._findings import Location
from ddp_notebook._internals import torch_compiler, torch_distributed, torch_modules
from ddp_notebook._parallelisms import training
from ddp_notebook._probes import digests
from ddp_notebook._probes.backlog import Reading
from ddp_notebook._taps import definitions
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.steps import steps

_MOST_MARKS, _MOST_PASSES, _MOST_LINES = 20_000, 64, 4
_RISKY = re.compile(r"sqrt|log|exp|pow|div|norm|std|acos|asin|softmax|/|\*\*")
_NONE: Reading[Layer | None] = Reading((), lambda: None)


@dataclass
class _LayerSum:
    what: Literal["input", "output", "loss", "input gradient", "output gradient"]
    module: "weakref.ref[nn.Module] | None"
    root: "weakref.ref[nn.Module] | None"
    places: tuple[frames.Place, ...]
    total: torch.Tensor
    is_determined: bool = False  # nothing random came before it in its pass


class Layers(Listener):
    name = "layer"

    def __init__(self) -> None:
        self._marks: list[_LayerSum] = []  # of the latest pass, forward and backward
        self._earlier: list[list[_LayerSum]] = []  # since the last step
        self._random: list[torch.Tensor] | None = None
        self._take_gradient = self.guarded(self._observe_gradient)

    @forward.began.hear_closely
    def _on_begin(self) -> None:
        if self._marks:
            self._earlier, self._marks = [*self._earlier[-_MOST_PASSES:], self._marks], []
        self._random = _random_state() if backward.count < 1 else None

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        if forward.is_looking:
            self._mark("input", module, inputs)

    @forward.left.hear
    def _on_leave(self, module: nn.Module, output: object) -> None:
        if forward.is_looking:
            self._mark("output", module, output)

    @backward.beginning.hear_closely
    def _on_backward(self, losses: Sequence[object]) -> None:
        if forward.is_looking or backward.count < 1:
            self._mark("loss", None, losses[:1])

    @steps.after.hear_closely
    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not forward.is_in_pass and self._marks and not torch_distributed.in_backward():
            self._earlier, self._marks = [], []

    def determined(self) -> Reading[int]:
        """A digest of what the first pass computed before it drew a random number."""
        totals = [mark.total for mark in self._marks if mark.is_determined]
        return Reading(totals, lambda: digests.of_numbers(totals))

    def culprit(self) -> Reading[Layer | None]:
        """Of the last pass since a step in which there is one."""
        if not self._marks:
            return _NONE
        passes, partners = [self._marks, *reversed(self._earlier)], bool(training.partners)
        names = _LayerNames(passes) if not self._marks[0].total.is_cpu else None  # the modules may be gone by then

        def read() -> Layer | None:
            for marks in passes:
                if (position := _first([float(mark.total) for mark in marks], marks)) is not None:
                    return _describe(marks, position, names or _LayerNames([marks]), partners)
            return None

        return Reading((mark.total for mark in self._marks[:1]), read)

    def _mark(self, what: Literal["input", "output", "loss"], module: nn.Module | None, values: object) -> None:
        if not forward.is_in_pass or len(self._marks) >= _MOST_MARKS:
            return
        tensor = values if _is_float(values) else next(filter(_is_float, digests.each_leaf(values)), None)
        if not isinstance(tensor, torch.Tensor) or (total := digests.total(tensor)) is None:
            return
        if self._random is not None and not all(map(torch.equal, self._random, _random_state())):
            self._random = None
        owners = [weakref.ref(module), weakref.ref(forward.running[0])] if module is not None else [None, None]
        mark = _LayerSum(what, owners[0], owners[1], frames.current_places(), total)
        mark.is_determined = self._random is not None
        self._marks.append(mark)
        if module is not None and tensor.grad_fn is not None:
            self._follow(tensor, mark)

    def _follow(self, tensor: torch.Tensor, mark: _LayerSum) -> None:
        """A gradient is put down to the innermost layer that took the tensor, or else to the one that gave it."""
        node: Any = tensor.grad_fn
        known, number, marks = node.metadata.setdefault(self.name, {}), tensor.output_nr, self._marks
        if number not in known:

            def on_gradient(gradients: tuple[torch.Tensor | None, ...]) -> None:
                self._take_gradient(marks, known[number], gradients[number])

            node.register_prehook(torch_compiler.skip_with_callees(on_gradient))
        if mark.what == "input" or number not in known:
            known[number] = mark

    def _observe_gradient(self, marks: list[_LayerSum], of: _LayerSum, gradient: torch.Tensor | None) -> None:
        if gradient is None or torch_modules.is_transformed() or len(marks) >= _MOST_MARKS:
            return
        if (total := digests.total(gradient)) is not None:
            what: Any = f"{of.what} gradient"
            marks.append(_LayerSum(what, of.module, of.root, of.places, total))


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _random_state() -> list[torch.Tensor]:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    gpus = () if is_capturing else torch.cuda.default_generators
    return [generator.get_state() for generator in (torch.default_generator, *gpus)]


def _first(totals: Sequence[float], marks: Sequence[_LayerSum]) -> int | None:
    """Masks rightly hold minus infinity, and a NaN that reaches neither the loss nor a gradient does no harm."""
    bad = [position for position, total in enumerate(totals) if not math.isfinite(total)]
    if all(marks[position].what in ("input", "output") for position in bad):
        return None
    position = next(at for at in bad if totals[at] != -math.inf or marks[at].what not in ("input", "output"))
    while position and not math.isfinite(totals[position - 1]):
        position -= 1
    return position


class _LayerNames:
    """By the id of a mark's reference: its module's path and class, and the lines of a `forward` of the user's."""

    def __init__(self, passes: Sequence[Sequence[_LayerSum]]) -> None:
        roots = {id(mark.root): mark.root() for marks in passes for mark in marks if mark.root}
        paths = {id(m): path for root in roots.values() if root is not None for path, m in root.named_modules()}
        living = {id(mark.module): mark.module() for marks in passes for mark in marks if mark.module}
        self.known = {
            key: (definitions.bare(paths.get(id(module), "")), type(module))
            for key, module in living.items()
            if module is not None
        }


def _describe(marks: Sequence[_LayerSum], position: int, names: _LayerNames, is_coupled: bool) -> Layer:
    mark = marks[position]
    path, kind = names.known.get(id(mark.module), ("", nn.Module))
    before = marks[position - 1].places[:1] if position and "gradient" not in mark.what else ()
    code = getattr(getattr(kind, "forward", None), "__code__", None)
    lines: list[Location] = []
    if mark.what in ("output", "input gradient") and code and frames.is_users(code.co_filename):
        last = max(line for *_, line in code.co_lines() if line)
        lines = _between(before, (code.co_filename, last, code.co_name), code.co_firstlineno + 1)
    elif mark.what in ("input", "loss") and mark.places:
        lines = _between(before, mark.places[0], mark.places[0][1])
    called = [sources.locate(*place) for place in mark.places]
    name = f"{path} ({kind.__name__})" if path else kind.__name__
    return Layer(mark.what, name, tuple(dict.fromkeys([*lines, *called])), position, is_coupled)


def _between(before: Sequence[frames.Place], end: frames.Place, start: int) -> list[Location]:
    """The lines that ran since the last finite mark, with those that can make a NaN first."""
    file, last, function = end
    first = next((line for where, line, name in before if (where, name) == (file, function) and line <= last), start)
    lines = [sources.locate(file, line, function) for line in range(last, min(first, last) - 1, -1)]
    lines = [line for line in lines if line.source and not line.source.startswith(("#", "def ", "@", '"'))]
    risky = [line for line in reversed(lines) if _RISKY.search(line.source.partition("#")[0])]
    return [*dict.fromkeys([*risky, *lines])][:_MOST_LINES]
