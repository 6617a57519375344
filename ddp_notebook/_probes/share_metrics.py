"""Reports a number from one rank's share of a validation that decides a save, or is printed."""

import itertools
import math
from collections.abc import Iterator

import torch

from ddp_notebook._code import conditions, frames
from ddp_notebook._diagnose.faults.metrics import Decided, Printed
from ddp_notebook._internals import interpreter, patching
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes.accesses import Accesses
from ddp_notebook._probes.epochs import LoaderPass
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._protocol import outbox
from ddp_notebook._stacks import threads
from ddp_notebook._taps import callers, listeners, prints, scalars
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.epoch_cut import epoch_cut
from ddp_notebook._taps.files import files
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run

_MOST_PLACES = 32


class ShareMetrics(Listener):
    """A number is from the validation if it is a total or a mean of those that the code took from its tensors."""

    name = "validation"

    def __init__(self) -> None:
        self._loaders = listeners.the(Loaders)
        self._is_reduced = self._has_told = self._has_printed = False
        self._taken: dict[object, tuple[int, float, float]] = {}  # by instruction: how many, their sum and the last
        self._hearing: patching.Patch | None = None
        self._loops: dict[tuple[str, str], int] = {}  # the line at which each function on the stack began the pass
        self._printed: Printed | None = None  # held back, since the ranks' total may yet follow

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), self._loaders, listeners.the(Accesses)]

    @batches.began.hear
    def _on_pass(self, iteration: Iteration, loader: object) -> None:
        self._taken, self._is_reduced = {}, False
        self._loops = {(file, name): line for file, line, name in frames.users_places(callers.current())}
        if backward.total and self._hearing is None and not self._has_told:
            self._hearing = prints.hearing(self.guarded(self._on_print))
            if not forward.is_compiled:
                self._hearing.enter_context(scalars.hearing(self._on_number))

    @backward.beginning.hear
    def _on_backward(self, losses: object) -> None:
        self._stop_hearing(False)

    @run.ended.hear
    def _stop_hearing(self, failed: bool) -> None:
        if self._hearing:
            self._hearing.close()
            self._hearing = None
        if self._printed:
            outbox.post(self._printed)
            self._printed, self._has_printed = None, True

    @run.cell_began.hear
    def _on_cell(self) -> None:
        self._has_told = self._has_printed = False

    @collectives.exchanging.hear
    def _on_collective(self, collective: CollectiveCall) -> None:
        if "barrier" not in collective.primitive:
            self._is_reduced, self._printed = True, None

    def _on_number(self, instruction: object, number: float) -> None:
        if instruction in self._taken or len(self._taken) < _MOST_PLACES:
            count, total, _ = self._taken.get(instruction, (0, 0.0, 0.0))
            self._taken[instruction] = count + 1, total + number, number

    @files.saving.hear
    def _on_save(self) -> None:
        passing = self._loaders.evaluated
        if not passing or not passing.is_a_share or self._is_reduced or self._has_told:
            return
        for frame in filter(frames.runs_users_code, callers.current()):
            file, variables = frame.f_code.co_filename, interpreter.variables(frame)
            for line, paths in conditions.deciding(file, frame.f_lineno):
                values = (conditions.read(path, variables) for path in paths)
                if any(self._is_a_metric(value, passing) for value in values):
                    test = threads.site_of(((file, line, frame.f_code.co_name),))
                    sites = test, threads.site(), *passing.sites
                    outbox.post(Decided("checkpoint", "", 1, None, sites))
                    self._has_told = True
                    return

    def _on_print(self) -> None:
        passing = self._loaders.evaluated
        if not passing or not passing.is_a_share or self._is_reduced or self._printed or self._has_printed:
            return
        for frame in filter(frames.runs_users_code, callers.current()):
            file, line, name = frames.place(frame)
            if (loop := self._loops.get((file, name))) is None:
                continue
            variables = {**frame.f_globals, **interpreter.variables(frame)}
            values = [conditions.read(path, variables) for path in conditions.taken_from(file, loop, line)]
            if any(self._is_a_metric(value, passing) or self._is_a_total(value) for value in values):
                self._printed = Printed((threads.site_of(((file, line, name),)), *passing.sites))
                return

    def _is_a_total(self, value: object) -> bool:
        """Of whole numbers, as the right answers are."""
        if isinstance(value, torch.Tensor):
            return is_plain(value) and value.numel() == 1
        return type(value) is int and any(total == value for _, total, _ in self._taken.values())

    def _is_a_metric(self, value: object, passing: LoaderPass) -> bool:
        if isinstance(value, torch.Tensor):
            return is_plain(value) and value.numel() == 1 and value.is_floating_point() and not value.requires_grad
        if isinstance(value, float) and type(value).__module__ == "numpy":
            return True
        is_telling = isinstance(value, float) and value not in (0, 1)
        return is_telling and any(math.isclose(value, each, rel_tol=1e-5) for each in self._results(passing))  # type: ignore[arg-type]

    def _results(self, passing: LoaderPass) -> Iterator[float]:
        samples, whole = passing.samples, passing.division.size if passing.division else 1
        uncut = epoch_cut.amounts.batches | epoch_cut.amounts.samples  # the code may divide by the real lengths
        for count, total, last in self._taken.values():
            weighted = (total - last) * passing.batch_size + last * (samples - passing.batch_size * (count - 1))
            for above, below in itertools.product((total, weighted), (1, count, samples, whole, *uncut)):
                mean = above / max(below, 1)
                yield from (mean, 100 * mean, 1 - mean, math.sqrt(abs(mean)), math.exp(min(mean, 700)))
