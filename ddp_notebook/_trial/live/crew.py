"""One set of live ranks, from their start to their end."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

from ddp_notebook import _diagnose
from ddp_notebook._diagnose.state.ledger import Ledger
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import name_ranks
from ddp_notebook._payload import mapped_file, outbound
from ddp_notebook._payload.targets import Call
from ddp_notebook._protocol.cells import Order
from ddp_notebook._results.live import View
from ddp_notebook._results.trial import Outcome, Trial
from ddp_notebook._trial import launch, run
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.live import aftermath, orders
from ddp_notebook._trial.live.holdings import Holdings
from ddp_notebook._trial.live.loop import CellLoop
from ddp_notebook._trial.live.orders import Parcel, Typed
from ddp_notebook._trial.options import Options
from ddp_notebook._trial.running import Running
from ddp_notebook._trial.writes import Writes

_GENERATIONS = 1_000_000  # that cells may make by themselves, between two of ours
_SECONDS_TO_REGROUP = 60.0
_SECONDS_TO_END = 5.0


class WantsGpus(Exception):
    def __init__(self, result: Trial) -> None:
        self.result = result


class Crew:
    def __init__(self, options: Options) -> None:
        self.options, self._generation = options, 0
        self._exits, self._guarding = contextlib.ExitStack(), contextlib.ExitStack()
        self._dead: dict[int, list[str]] = {}
        self._died_in = ""
        self._links: list[Link] = []
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        options = self.options
        start, self._blank = run.begin("the cell", options)
        self._writes = Writes(options, has_trainer=False)
        self._guarding.enter_context(self._writes.guarding())
        with mapped_file.create() as file:
            nothing = outbound.pack(None, file, (), lambda: None, distributed=True)
            job = launch.Job(Call(dict), options, nothing, start, self._writes)
            launched = (
                launch.on_nodes(job, self._exits, lambda: True) if options.nodes else launch.here(job, self._exits)
            )
        if isinstance(launched, list):
            raise WrongCall(" ".join(f"{finding.message} {finding.fix}" for finding in launched))
        self.launched, self._links, self._asked = launched, launched.links, run.asked(job)
        self.size = sum(len(link.ranks) for link in launched.links)
        self._holdings = [Holdings() for _ in range(self.size)]
        self._packer = orders.Packer(self._holdings)
        self._diagnosis = _diagnose.Diagnosis(self.size, self._asked)
        followed, outcome, interrupts = self._follow(range(self.size), None, None)
        if interrupts:
            raise KeyboardInterrupt
        if outcome != "finished" or self._loop.dead:
            failed = followed.result(outcome, followed.lost(), None, [()] * self.size, "")
            raise WrongCall(f"The ranks did not start.\n\n{failed}")
        self._hear({}, {})

    def close(self) -> None:
        with self._guarding, self._exits:
            for link in self._links:
                link.hang_up()
            for link in self._links:
                link.wait_for_the_end(_SECONDS_TO_END)
        self._links = []

    def run(self, typed: Typed, notebook: dict[str, Any], timeout: float | None, view: View | None) -> Trial:
        """Raises `WantsGpus` if the cell cannot go on without."""
        if not self._dead.keys().isdisjoint(typed.chosen):
            return run.unstarted(self._blank, "failed", [aftermath.of_the_dead(self._dead, self.size, self._died_in)])
        parcels = self._packer.pack(typed, notebook)
        if isinstance(parcels, list):
            return run.unstarted(self._blank, "failed", parcels)
        self._writes.has_trainer |= any(each.packed.contents.has_trainer for each in parcels.values())
        order = Order(
            typed.name, typed.text, bool(typed.magic), store=self._writes.name, is_strict=self._writes.may_undo
        )
        followed, outcome, interrupts = self._follow(typed.chosen, timeout, view, order, parcels)
        loop, some = self._loop, next(iter(parcels.values()), None)
        self._hear(parcels, notebook)
        result = followed.result(
            outcome, followed.lost(), some.call if some else None, [h.classes for h in self._holdings], ""
        )
        result = self._of_a_cell(result, typed.chosen, parcels.values())
        if loop.history.wants_gpus:
            result = dataclasses.replace(result, findings=(aftermath.needs_gpus(loop.history, typed.chosen),))
        if loop.dead or any(rested.has_written for rested in loop.rested.values()):
            result = self._with_its_files(result)
        result = self._after_the_deaths(result, typed.name) if loop.dead - self._dead.keys() else result
        result = self._with_a_new_group(result) if not self._dead and self._is_out_of_step(outcome) else result
        result = dataclasses.replace(result, _is_interrupted=bool(interrupts))
        if loop.history.wants_gpus:
            raise WantsGpus(result)
        return result

    def _follow(
        self,
        chosen: Collection[int],
        timeout: float | None,
        view: View | None,
        order: Order | None = None,
        parcels: dict[int, Parcel] | None = None,
    ) -> tuple[Running, Outcome, int]:
        """Also the number of interrupts."""
        self._diagnosis = _diagnose.Diagnosis(self.size, self._asked, self._diagnosis)
        with Interrupts() as interrupts:
            if order:
                orders.send(order, chosen, parcels or {}, self._links)
            self._loop = CellLoop(self._links, self._diagnosis, interrupts, chosen)
            followed = Running(self._blank, self.launched, self._loop)
            return followed, followed.follow(timeout, view), interrupts.count

    def _hear(self, parcels: dict[int, Parcel], notebook: dict[str, Any]) -> None:
        for rank, rested in self._loop.rested.items():
            if rested.has_received and (own := parcels.get(rank)):
                self._holdings[rank].receive(own.packed, own.first_token, own.call.target.variables, notebook)
            self._holdings[rank].hear(rested)

    def _of_a_cell(self, result: Trial, chosen: Collection[int], parcels: Collection[Parcel]) -> Trial:
        """The placement's caveats were told at the start."""
        notes = [note for note in result.notes if note not in self.launched.placement.caveats]
        notes += dict.fromkeys(note for each in parcels for note in each.notes)
        if len(chosen) < self.size and result.outcome == "deadlocked":
            notes.append(f"Only {name_ranks(chosen)} ran this cell.")
        ranks = [
            dataclasses.replace(rank, _shown=tuple(each.bundle for each in shown)) if shown else rank
            for rank, shown in zip(result.ranks, self._loop.shown, strict=True)
        ]
        for rank in self._dead:
            ranks[rank] = dataclasses.replace(ranks[rank], state="killed", exit_code=None)
        unloaded = [finding for finding in result.findings if finding.paths == ("value",)]
        return dataclasses.replace(
            result,
            ranks=tuple(ranks),
            findings=tuple(finding for finding in result.findings if finding not in unloaded),
            notes=(*notes, *(finding.message for finding in unloaded[:1])),
            steps=min(ranks[rank].steps_taken or 0 for rank in chosen),
        )

    def _with_its_files(self, result: Trial) -> Trial:
        written, self._writes = self._writes, Writes(self.options, has_trainer=self._writes.has_trainer)
        self._writes.nodes = written.nodes
        self._guarding.close()
        self._guarding.enter_context(self._writes.guarding())
        return written.told_in(result)

    def _after_the_deaths(self, result: Trial, name: str) -> Trial:
        self._dead |= {rank: self._holdings[rank].names for rank in sorted(self._loop.dead)}
        self._died_in = name
        findings = aftermath.with_the_dead(result.findings, aftermath.of_the_dead(self._dead, self.size, name))
        outcome = "failed" if result.outcome == "finished" else result.outcome
        return dataclasses.replace(result, findings=findings, outcome=outcome)

    def _is_out_of_step(self, outcome: Outcome) -> bool:
        history = self._loop.history
        is_open = history.ledger.clash or any(channel.kind != "pair" for channel, _ in history.ledger.open)
        has_exchanged = not self.options.watch or any(record.calls for record in history.ranks)
        was_cut_short = outcome not in ("finished", "failed") and has_exchanged
        return bool(is_open or was_cut_short or any(rested.is_cut_off for rested in self._loop.rested.values()))

    def _with_a_new_group(self, result: Trial) -> Trial:
        self._generation += _GENERATIONS
        self._diagnosis.history.ledger = Ledger()
        followed, outcome, _ = self._follow(
            range(self.size), _SECONDS_TO_REGROUP, None, Order(generation=self._generation)
        )
        self._hear({}, {})
        self._diagnosis.history.ledger = Ledger()
        if self._loop.dead:
            return self._after_the_deaths(result, "making a new process group")
        if outcome == "finished":
            note = aftermath.new_group(pair for rested in self._loop.rested.values() for pair in rested.stale)
        else:
            failed = followed.result(outcome, [], None, [()] * self.size, "")
            why = "".join(f" {finding.message.splitlines()[0]}" for finding in failed.findings[:1])
            note = f"The ranks could not make a new process group.{why} Save what you need, and start new ranks."
        return dataclasses.replace(result, notes=(*result.notes, note), _to_do=(note,))
