"""One set of live ranks, from their start to their end."""

import contextlib
import dataclasses
import textwrap
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ddp_notebook import _diagnose
from ddp_notebook._code import sources
from ddp_notebook._diagnose.state.ledger import Ledger
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import name_ranks
from ddp_notebook._payload import mapped_file, outbound
from ddp_notebook._payload.targets import Call
from ddp_notebook._protocol.cells import CellCommand
from ddp_notebook._protocol.events import Note
from ddp_notebook._results.live import View
from ddp_notebook._results.origin import Mention, Origin
from ddp_notebook._results.trial import Outcome, Trial
from ddp_notebook._trial import launch, run
from ddp_notebook._trial.interrupts import Interrupts
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.live import recovery, sending
from ddp_notebook._trial.live.bindings import Bindings
from ddp_notebook._trial.live.loop import CellLoop
from ddp_notebook._trial.live.modules import RankModules
from ddp_notebook._trial.live.sending import Delivery, TypedCell
from ddp_notebook._trial.live.variables import Namespace, RankVariables
from ddp_notebook._trial.options import Options
from ddp_notebook._trial.running import Running
from ddp_notebook._trial.writes import Writes

_GENERATIONS = 1_000_000  # that cells may make by themselves, between two of ours
_SECONDS_TO_REGROUP = 60.0
_SECONDS_TO_END = 5.0
_MOST_CELLS_KEPT = 1000  # for a reproduction
_EDITED = "{} was edited after the ranks imported it. They take edits when the notebook does, as under %autoreload 2."


class Session:
    def __init__(self, options: Options) -> None:
        self.options, self._generation = options, 0
        self._exits, self._guarding = contextlib.ExitStack(), contextlib.ExitStack()
        self._dead: dict[int, Sequence[str]] = {}
        self._died_in = ""
        self._links: list[Link] = []
        self._names: dict[int, str] = {}
        self._program: tuple[str, ...] = ()
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        options, self._began = self.options, time.time_ns()
        start, self._blank = run.begin("the cell", options)
        self._writes = Writes(options, has_trainer=False)
        self._guarding.enter_context(self._writes.guarding())
        with mapped_file.create() as file:
            nothing = outbound.pack(None, file, (), lambda: tuple, distributed=True)
            job = launch.Job(Call(dict), options, nothing, start, self._writes)
            launched = (
                launch.on_nodes(job, self._exits, lambda: True) if options.nodes else launch.here(job, self._exits)
            )
        if isinstance(launched, list):
            raise WrongCall(" ".join(f"{finding.message} {finding.fix}" for finding in launched))
        self.launched, self._links = launched, launched.links
        self._asked = dataclasses.replace(run.asked(job), live_nprocs=launched.placement.nprocs)
        self.size = sum(len(link.ranks) for link in launched.links)
        self._variables = [RankVariables() for _ in range(self.size)]
        self._modules = [RankModules() for _ in range(self.size)]
        self._packer, self._bindings = sending.Packer(self._variables), self._exits.enter_context(Bindings())
        self._diagnosis = _diagnose.Diagnosis(self.size, self._asked)
        followed, outcome, interrupts = self._follow({}, Namespace({}), None, None)
        if interrupts:
            raise KeyboardInterrupt
        if outcome != "finished" or self._loop.dead:
            failed = followed.result(outcome, followed.lost(), None, [()] * self.size, "")
            raise WrongCall(f"The ranks did not start.\n\n{failed}")

    def close(self) -> None:
        with self._guarding, self._exits:
            for link in self._links:
                link.hang_up()
            for link in self._links:
                link.wait_for_the_end(_SECONDS_TO_END)
        self._links = []

    def run(
        self,
        source: str,
        magic: str,
        chosen: tuple[int, ...],
        notebook: dict[str, Any],
        timeout: float | None,
        view: View | None,
    ) -> Trial:
        source, number = textwrap.dedent(source.replace("\r\n", "\n")), sources.cell_number()
        name = f"In[{number}]" if magic else self._names.setdefault(hash(source), f"cell {len(self._names) + 1}")
        for variables in self._variables:
            variables.forget(*self._bindings.names(notebook))
        self._bindings.clear()
        result = self._run(TypedCell(source, name, magic, Namespace(notebook)), chosen, timeout, view)
        if len(chosen) < self.size:
            source = f"if rank in {chosen}:\n{textwrap.indent(source, '    ')}\n    pass"
        origin = Origin(Mention.of(None), source=source, form="cell", cell=number, earlier=self._program)
        if result.outcome == "finished" and len(self._program) < _MOST_CELLS_KEPT:
            self._program += (source,)
        return dataclasses.replace(result, _origin=origin)

    def _run(self, cell: TypedCell, chosen: tuple[int, ...], timeout: float | None, view: View | None) -> Trial:
        if not self._dead.keys().isdisjoint(chosen):
            return run.unstarted(self._blank, "failed", [recovery.of_the_dead(self._dead, self.size, self._died_in)])
        packed = self._packer.pack(cell, chosen)
        if isinstance(packed, list):
            return run.unstarted(self._blank, "failed", packed)
        payloads = [each.payload for each in packed.values() if each.payload]
        self._writes.has_trainer |= any(each.packed.contents.has_trainer for each in payloads)
        deliveries = {rank: self._completed(each, rank) for rank, each in packed.items()}
        followed, outcome, interrupts = self._follow(deliveries, cell.notebook, timeout or self.options.timeout, view)
        loop, classes = self._loop, [each.classes for each in self._variables]
        result = followed.result(outcome, followed.lost(), payloads[0].call if payloads else None, classes, "")
        result = self._of_a_cell(result, chosen)
        if loop.dead or any(done.has_written for done in loop.done.values()):
            result = self._with_its_files(result)
        result = self._after_the_deaths(result, cell.name) if loop.dead - self._dead.keys() else result
        result = self._with_a_new_group(result) if not self._dead and self._is_out_of_step(outcome) else result
        return dataclasses.replace(result, _is_interrupted=bool(interrupts))

    def _completed(self, delivery: Delivery, rank: int) -> Delivery:
        edited, left = self._modules[rank].take_edits()
        command = dataclasses.replace(
            delivery.command, edited=edited, store=self._writes.name, undoes=self._writes.undoes
        )
        return Delivery(command, delivery.payload, (*delivery.notes, *map(_EDITED.format, left)))

    def _follow(
        self, deliveries: Mapping[int, Delivery], notebook: Namespace, timeout: float | None, view: View | None
    ) -> tuple[Running, Outcome, int]:
        """Also the number of interrupts. With no deliveries, it follows the ranks' start."""
        self._diagnosis, began = _diagnose.Diagnosis(self.size, self._asked, self._diagnosis), time.time_ns()
        for rank, delivery in deliveries.items():
            for note in delivery.notes:
                self._diagnosis.add(rank, Note(note))
        with Interrupts() as interrupts:
            sending.send(deliveries, self._links)
            self._loop = CellLoop(self._links, self._diagnosis, interrupts, deliveries or range(self.size))
            followed = Running(self._blank, self.launched, self._loop)
            outcome = followed.follow(timeout, view)
            for rank, done in self._loop.done.items():
                if own := deliveries.get(rank):
                    changes = own.command.changes
                    self._variables[rank].settle(changes.diverged, notebook)
                    if own.payload and done.has_received:
                        self._variables[rank].receive(own.payload.packed, own.payload.first_token, changes, notebook)
                self._variables[rank].hear(done, notebook)
                self._modules[rank].add(done.imported, self._began if self.options.nodes else began)
            return followed, outcome, interrupts.count

    def _of_a_cell(self, result: Trial, chosen: Collection[int]) -> Trial:
        """The placement's caveats were told at the start."""
        notes = [note for note in result.notes if note not in self.launched.placement.caveats]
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
            findings=tuple(each for each in result.findings if each not in unloaded),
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
        self._dead |= {rank: self._variables[rank].names for rank in sorted(self._loop.dead)}
        self._died_in = name
        findings = recovery.with_the_dead(result.findings, recovery.of_the_dead(self._dead, self.size, name))
        outcome = "failed" if result.outcome == "finished" else result.outcome
        return dataclasses.replace(result, findings=findings, outcome=outcome)

    def _is_out_of_step(self, outcome: Outcome) -> bool:
        history = self._loop.history
        is_open = history.ledger.clash or any(channel.kind != "pair" for channel, _ in history.ledger.open)
        has_exchanged = not self.options.watch or any(record.calls for record in history.ranks)
        was_cut_short = outcome not in ("finished", "failed") and has_exchanged
        return bool(is_open or was_cut_short or any(done.is_cut_off for done in self._loop.done.values()))

    def _with_a_new_group(self, result: Trial) -> Trial:
        self._generation += _GENERATIONS
        self._diagnosis.history.ledger = Ledger()
        deliveries = dict.fromkeys(range(self.size), Delivery(CellCommand(generation=self._generation)))
        followed, outcome, _ = self._follow(deliveries, Namespace({}), _SECONDS_TO_REGROUP, None)
        self._diagnosis.history.ledger = Ledger()
        if self._loop.dead:
            return self._after_the_deaths(result, "making a new process group")
        if outcome == "finished":
            note = recovery.new_group([done.stale for _, done in sorted(self._loop.done.items())])
        else:
            failed = followed.result(outcome, [], None, [()] * self.size, "")
            why = "".join(f" {finding.message.splitlines()[0]}" for finding in failed.findings[:1])
            note = f"The ranks could not make a new process group.{why} Save what you need, and start new ranks."
        return dataclasses.replace(result, notes=(*result.notes, note), _to_do=(note,))
