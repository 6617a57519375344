"""Tells the first real failure in a log from all that followed it, and gives both to the job as events."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs import endings, failures, timeouts
from ddp_notebook._post_mortem.logs.exits import RankExits
from ddp_notebook._post_mortem.logs.failures import LoggedFailure
from ddp_notebook._post_mortem.logs.forms import LogFacts
from ddp_notebook._post_mortem.logs.identities import Identities
from ddp_notebook._protocol.events import Interrupted, Raised, Stacks

_MOST_FINDINGS = 5
_NO_FAILURE = Finding(
    "undecided",
    "warning",
    "The log shows no failure.\nThat is no proof of health: a job that hangs, or is killed, often prints nothing, and "
    "errors may have gone to another file.",
    "Load the folder with all of the job's logs, stderr too. If the job still runs, use `ddp-notebook attach PID`. "
    "If it is gone, `sacct -j JOB` or `dmesg` may say why.",
)


class Sifting:
    def __init__(self, job: OutsideJob, facts: LogFacts, files: Sequence[Path]) -> None:
        self._job, self._facts, self._who = job, facts, Identities(facts, files)
        self._written_at = min(file.stat().st_mtime for file in files)
        self._printed = sorted(self._all_printed(), key=lambda each: each.error.position)
        self._timeouts = timeouts.by_rank(facts, self._who)
        self._exits = RankExits(facts, self._who, self._printed, self._written_at)
        self._enders = {ender: line for ender, (_, _, line) in facts.enders.items()}

    def run(self, *, has_dumps: bool) -> None:
        job = self._job
        job.blank, job.script = _NO_FAILURE, self._facts.script
        job.oom_kill = self._enders.pop(endings.OOM_KILLER, "")
        self._tell_of_ranks()
        fatal = self._attributed(self._fatal())
        raised = {each.rank for each in fatal if not each.failure.disconnected}
        cut_off = {each.rank for each in fatal} - raised
        has_waits = bool(self._timeouts) or any(each.rank in cut_off and each.how == "timed out" for each in fatal)
        deaths = self._exits.blows(raised)
        if not (deaths or raised or has_waits or job.oom_kill or any(not each.may_follow for each in self._enders)):
            deaths = self._exits.unexplained(cut_off)
        self._tell_of_failures(fatal)
        self._exits.tell(job, deaths, {*raised, *cut_off, *self._timeouts})
        waits = {rank: timeout for rank, timeout in self._timeouts.items() if rank not in raised}
        timeouts.tell(job, waits, self._facts, self._written_at, to_ledger=not has_dumps)
        has_cause = bool(raised or deaths or job.oom_kill)
        self._tell_of_enders(has_cause=has_cause, has_waits=has_waits)
        self._tell_of_the_rest(fatal, has_cause=has_cause or bool(job.findings))

    def _all_printed(self) -> Iterator[LoggedFailure]:
        printers = self._facts.printers.values()
        in_python = ((printer, error) for printer in printers for error in printer.tracebacks.found)
        in_native_code = ((printer, error) for (printer, _), error in self._facts.native.items())
        for printer, error in (*in_python, *in_native_code):
            rank = self._who.of_printer(printer) if error.rank is None else error.rank
            yield failures.describe(error, printer, rank, self._written_at, self._facts.assertion)

    def _tell_of_ranks(self) -> None:
        job, facts = self._job, self._facts
        tails: dict[int, list[tuple[int, str]]] = collections.defaultdict(list)
        for printer in facts.printers.values():
            if (rank := self._who.of_printer(printer)) is not None:
                tails[rank] += printer.tail
        job.logs = {rank: "".join(f"{text}\n" for _, text in sorted(tail)) for rank, tail in tails.items()}
        job.nodes = {rank: each.host for rank, each in self._exits.by_rank.items() if each.host}
        named = (rank for each in self._printed if each.rank is not None for rank in (each.rank, *(each.absent or ())))
        for rank in (*tails, *self._exits.by_rank, *self._timeouts, *facts.idle, *named):
            job.add(rank)
        job.heard -= facts.asked - facts.idle  # the log ends before they answer
        sizes = facts.size, self._exits.least_size, timeouts.least_size(self._timeouts)
        job.size = max(job.size, *sizes, *(rank + 1 for rank in facts.ray_ranks.values()))

    def _fatal(self) -> list[LoggedFailure]:
        """In the log's order. An error with no traceback counts only if there is no better, and one after which its
        printer went on only if the process is also known to have failed."""
        raised = [each for each in self._printed if each.error.kind == "raised" and each.failure.type]
        own = [each for each in raised if not each.is_launchers and each.failure.type != "KeyboardInterrupt"]
        own = [each.folded() if self._came_late(each) else each for each in own]
        last = [each for each in own if not each.error.went_on]
        traced = {each.rank for each in last if each.error.frames and not each.failure.disconnected}
        fatal = [each for each in last if each.error.frames or not traced or each.is_native_beside(traced)]
        if self._exits.blows() or any(not each.failure.disconnected and not each.is_nccls for each in fatal):
            return [each.folded() if each.is_nccls else each for each in fatal]
        caught = [each for each in own if each.error.went_on and self._exits.has_failed(each.rank)]
        return sorted([*fatal, *([] if self._timeouts else caught[-1:])], key=lambda each: each.error.position)

    def _came_late(self, logged: LoggedFailure) -> bool:
        enders = (mark for ender, mark in self._facts.enders.items() if not ender.may_follow)
        marks = [at for printer, at, _ in enders if printer.file == logged.printer.file]
        if logged.rank in self._timeouts:
            marks.append(self._timeouts[logged.rank].position)
        return any(mark < logged.error.position for mark in marks)

    def _attributed(self, fatal: list[LoggedFailure]) -> list[LoggedFailure]:
        """Each rank's first. Those printed with no rank get one where the launcher's list of exits leaves no choice."""
        first: dict[int, LoggedFailure] = {}
        for each in fatal:
            if each.rank is not None:
                first.setdefault(each.rank, each)
        known = {_likeness(each) for each in first.values()}
        nameless = [each for each in fatal if each.rank is None and _likeness(each) not in known]
        real = [each for each in nameless if not each.failure.disconnected]
        silent = [rank for rank, each in self._exits.by_rank.items() if each.code == 1 and rank not in first]
        if real and not silent and any(not each.failure.disconnected for each in first.values()):
            self._job.notes += [_aside("A process of no known rank also printed", each) for each in real[-1:]]
            return list(first.values())
        candidates = real if len(silent) == 1 and real else nameless
        if silent and len(set(map(_likeness, candidates))) == 1 and candidates[0].error.frames:
            first |= {rank: replace(candidates[0], rank=rank) for rank in silent}
            nameless = [each for each in nameless if each not in candidates]
        return sorted([*first.values(), *nameless], key=lambda each: each.error.position)

    def _tell_of_failures(self, fatal: list[LoggedFailure]) -> None:
        job = self._job
        apart: dict[object, list[LoggedFailure]] = {}
        for each in fatal:
            failure = each.failure
            job.script = job.script or next((frame.file for frame in failure.frames), "")
            if not failure.disconnected and (each.rank is None or failures.needs_a_probe(failure)):
                apart.setdefault(_likeness(each), []).append(each)
                failure = replace(failure, disconnected=True)  # so that it is not told twice
            if each.rank is not None:
                job.add(each.rank, *failures.reducers_events(job, each.rank, failure), Raised(failure, "run"))
                if each.failure.disconnected:
                    job.add_wait_in(each.rank, each.thread, each.how, absent=each.absent)
        for alike in list(apart.values())[:_MOST_FINDINGS]:
            ranks = sorted(each.rank for each in alike if each.rank is not None)
            job.findings.append(failures.finding_of(alike[0].failure, ranks))
        for each in self._printed:
            if each.rank is not None and each.error.kind == "thread" and each.failure.type:
                job.add(each.rank, Raised(each.failure, "thread"))
            elif each.rank is not None and each.failure.type == "KeyboardInterrupt":
                job.add(each.rank, Stacks((each.thread,)), Interrupted())

    def _tell_of_enders(self, *, has_cause: bool, has_waits: bool) -> None:
        if any(each.failure.type == "KeyboardInterrupt" for each in self._printed):
            self._enders.setdefault(endings.SIGNALLED, "KeyboardInterrupt")
        if ender := min(self._enders, key=lambda ender: ender.may_follow, default=None):
            if not has_cause and (ender.explains_waits or not has_waits):
                self._job.findings.append(endings.finding_of(ender, self._enders[ender]))
            elif not ender.may_follow:
                self._job.notes.append(f"The log also says: {self._enders[ender]}")

    def _tell_of_the_rest(self, fatal: list[LoggedFailure], *, has_cause: bool) -> None:
        """What explains nothing by itself is told if there is nothing else, or else as a note."""
        job, told = self._job, {each.error for each in fatal}
        rest = [each for each in self._printed if each.error not in told and each.error.kind in ("raised", "thread")]
        if caught := [each for each in rest if each.error.went_on and each.error.frames and not each.is_launchers]:
            job.notes.append(_aside("The job printed this error, and went on:", caught[-1]))
        if has_cause:
            return
        if self._facts.assertion:
            message = f"A CUDA kernel of an unnamed rank stopped at this:\n    {self._facts.assertion}"
            job.findings.append(Finding("exception", "error", message, failures.GPU_ASSERTION))
        clues = [*fatal, *(each for each in rest if not each.error.went_on)]
        if own := next((each for each in clues if each.is_launchers_own), None):
            job.blank = failures.finding_of(own.failure, [])
        elif failed := [rank for rank in self._exits.by_rank if self._exits.has_failed(rank)]:
            message = f"{name_ranks(failed).capitalize()} failed, and the log does not hold the error that began it."
            job.blank = _undecided(message, next((each for each in clues if not each.is_launchers), None))
        elif clues:
            job.blank = _undecided("The log shows signs of a failure, and not its cause.", clues[0])


def _undecided(message: str, clue: LoggedFailure | None) -> Finding:
    if clue is None:
        return replace(_NO_FAILURE, message=message)
    frames = clue.failure.frames[::-1]
    more = _aside("It has", clue) if clue.failure.type else f"A traceback is cut short{wording.at(frames)}."
    places, traceback = wording.locations([frames]), clue.failure.traceback
    return replace(_NO_FAILURE, message=f"{message}\n{more}", locations=places, traceback=traceback)


def _likeness(logged: LoggedFailure) -> object:
    return logged.failure.type, logged.failure.disconnected, *((f.file, f.line) for f in logged.failure.frames[-1:])


def _aside(opening: str, logged: LoggedFailure) -> str:
    said = f"{logged.failure.type}: {logged.failure.message}".partition("\n")[0][:300]
    return f"{opening} {said}{wording.at(logged.failure.frames[::-1])}"
