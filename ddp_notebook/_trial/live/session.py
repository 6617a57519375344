"""The cells that live ranks have run, and starting again with pretend GPUs when one turns out to need them."""

import dataclasses
import textwrap
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._results import files
from ddp_notebook._results.live import View
from ddp_notebook._results.origin import Mention, Origin
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial.live.crew import Crew, WantsGpus
from ddp_notebook._trial.live.orders import Typed
from ddp_notebook._trial.options import Options
from ddp_notebook._trial.placement import Placement

_SECONDS_TO_REPEAT, _MOST_KEPT = 60.0, 1000
_STARTED_AGAIN = "The cell needs CUDA, so the ranks started again with pretend GPUs, and ran your earlier cells again."


class Session:
    def __init__(self, options: Options) -> None:
        self._crew = Crew(options)
        self._names: dict[int, str] = {}
        self._past: list[tuple[Typed, Trial]] | None = []  # None once they could not be repeated
        self._program: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self._crew.size

    @property
    def placement(self) -> Placement:
        return self._crew.launched.placement

    def close(self) -> None:
        self._crew.close()

    def run(
        self,
        source: str,
        magic: str,
        chosen: tuple[int, ...],
        notebook: dict[str, Any],
        timeout: float | None,
        view: View | None,
    ) -> Trial:
        source = textwrap.dedent(source.replace("\r\n", "\n"))
        number = sources.cell_number()
        name = f"In[{number}]" if magic else self._names.setdefault(hash(source), f"cell {len(self._names) + 1}")
        typed, timeout = Typed(source, name, magic, chosen), timeout or self._crew.options.timeout
        try:
            result = self._crew.run(typed, notebook, timeout, view)
        except WantsGpus as wanting:
            result = wanting.result
            if self._past is not None:
                self._start_again([*self._past, (typed, result)], notebook)
                result = self._crew.run(typed, notebook, timeout, view)
                result = dataclasses.replace(result, notes=(_STARTED_AGAIN, *self.placement.caveats, *result.notes))
        self._remember(typed, result)
        own = (
            source if len(chosen) == self.size else f"if rank in {chosen}:\n{textwrap.indent(source, '    ')}\n    pass"
        )
        origin = Origin(Mention.of(None), source=own, form="cell", cell=number, earlier=self._program)
        if result.outcome == "finished" and len(self._program) < _MOST_KEPT:
            self._program += (own,)
        return dataclasses.replace(result, _origin=origin)

    def _remember(self, typed: Typed, result: Trial) -> None:
        if self._past is not None and result.ranks:
            self._past.append((typed, dataclasses.replace(result, ranks=())))
            is_long = len(self._past) > _MOST_KEPT or sum(each.seconds for _, each in self._past) > _SECONDS_TO_REPEAT
            if is_long or result.outcome in ("stopped", "timed-out") or self.placement.gpus != "on demand":
                self._past = None

    def _start_again(self, past: list[tuple[Typed, Trial]], notebook: dict[str, Any]) -> None:
        old, self._past = self._crew, None
        self._crew = Crew(dataclasses.replace(old.options, device="pretend", is_demanded=True))
        old.close()
        for _, result in reversed(past):
            if not result.files.undone:
                files.undo(result.files)
        for typed, _ in past[:-1]:
            self._crew.run(typed, notebook, old.options.timeout, None)
