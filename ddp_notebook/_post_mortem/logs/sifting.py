"""Tells the first real failure in a log from all that followed it, and gives both to the job as events."""

import collections
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._findings import Finding, count
from ddp_notebook._post_mortem import stacks
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs import endings, failures, forms, timeouts
from ddp_notebook._post_mortem.logs.failures import LoggedFailure
from ddp_notebook._post_mortem.logs.forms import LogFacts, ReportedExit
from ddp_notebook._post_mortem.logs.identities import Identities
from ddp_notebook._protocol.events import Exited, Interrupted, Raised, Stacks, Thread

_MOST_FINDINGS = 5
_NO_FAILURE = Finding(
    "undecided",
    "warning",
    "The log shows no failure.\nThat is no proof of health: a job that hangs, or is killed, often prints nothing, and "
    "errors may have gone to another file.",
    "Load the folder with all of the job's logs, stderr too. If the job still runs, use `ddp-notebook attach PID`. "
    "If it is gone, `sacct -j JOB` or `dmesg` may say why.",
)


def sift(job: OutsideJob, facts: LogFacts, files: Sequence[Path], *, has_dumps: bool) -> None:
    _Sifting(job, facts, files).run(has_dumps)


class _Sifting:
    def __init__(self, job: OutsideJob, facts: LogFacts, files: Sequence[Path]) -> None:
        self._job, self._facts, self._who = job, facts, Identities(facts, files)
        self._written_at = min(file.stat().st_mtime for file in files)
        self._printed = sorted(self._all_printed(), key=lambda each: each.error.position)
        self._timeouts = timeouts.by_rank(facts, self._who)
        self._exits: dict[int, ReportedExit] = {}
        self._nameless_exits: list[ReportedExit] = []
        listed = {each.pid for each in facts.exits if each.rank is not None} - {None}
        for each in facts.exits:
            if (rank := self._who.of_exit(each)) is not None and (each.rank is not None or each.pid not in listed):
                self._exits.setdefault(rank, each)
            elif each.code and each.pid not in listed:
                self._nameless_exits.append(each)

    def run(self, has_dumps: bool) -> None:
        job = self._job
        job.blank, job.script = _NO_FAILURE, self._facts.script
        self._take_ranks()
        fatal = self._attributed(self._fatal())
        real = [each for each in fatal if not each.failure.disconnected]
        deaths = self._deaths(fatal, has_cause=bool(real))
        self._take_failures(fatal)
        self._take_exits(deaths, {each.rank for each in fatal})
        failed = {each.rank for each in real}
        waits = {rank: timeout for rank, timeout in self._timeouts.items() if rank not in failed}
        timeouts.add(job, waits, self._facts, self._written_at, to_ledger=not has_dumps)
        self._take_enders(has_cause=bool(real or deaths), has_waits=self._has_timeouts(fatal))
        self._take_the_rest(fatal, has_cause=bool(real or deaths or job.findings or job.oom_kill))

    def _all_printed(self) -> Iterator[LoggedFailure]:
        in_python = (
            (printer, error) for printer in self._facts.printers.values() for error in printer.tracebacks.found
        )
        in_native_code = ((printer, error) for (printer, _), error in self._facts.native.items())
        for printer, error in (*in_python, *in_native_code):
            rank = self._who.of_printer(printer) if error.rank is None else error.rank
            yield failures.describe(error, printer.file, rank, self._written_at, self._facts.assertion)

    def _take_ranks(self) -> None:
        job, tails = self._job, collections.defaultdict(list)
        for printer in self._facts.printers.values():
            if (rank := self._who.of_printer(printer)) is not None:
                tails[rank] += printer.tail
        job.logs = {rank: "".join(f"{text}\n" for _, text in sorted(tail)) for rank, tail in tails.items()}
        job.nodes = {rank: each.host for rank, each in self._exits.items() if each.host}
        named = (each.rank for each in self._printed if each.rank is not None)
        for rank in (*tails, *self._exits, *self._timeouts, *self._facts.idle, *named):
            job.add(rank)
        failed = [each.pid for each in self._facts.exits if each.rank is None and each.local_rank is not None]
        if len(set(failed) - {None}) <= 1:  # one launcher, which has started its workers once
            job.size = max(job.size, len(self._facts.signalled - {*failed}) + bool(failed))
        job.size = max(
            job.size, self._facts.size, timeouts.least_size(self._timeouts), *self._facts.ray_ranks.values(), 0
        )

    def _fatal(self) -> list[LoggedFailure]:
        """In the log's order. One after which its printer went on counts only if nothing else explains a failure."""
        raised = [each for each in self._printed if each.error.kind == "raised" and each.failure.type]
        own = [each for each in raised if not each.is_launchers and each.failure.type != "KeyboardInterrupt"]
        fatal = [each for each in own if not each.error.went_on]
        is_explained = any(not each.failure.disconnected for each in fatal) or any(
            map(self._is_a_blow, self._all_exits())
        )
        if not is_explained and not self._timeouts:
            failed = {self._who.of_exit(each) for each in self._all_exits() if each.code and each.code > 0}
            caught = [
                each for each in own if each.error.went_on and failed and (each.rank is None or each.rank in failed)
            ]
            fatal = sorted([*fatal, *caught[-1:]], key=lambda each: each.error.position)
        if any(each.failure.frames and not each.failure.disconnected for each in fatal):
            fatal = [each for each in fatal if each.error.frames]  # C++ throws again as the process ends
        return [each.folded() if self._came_late(each) else each for each in fatal]

    def _came_late(self, logged: LoggedFailure) -> bool:
        marks = [
            at
            for ender, (printer, at, _) in self._facts.enders.items()
            if printer.file == logged.file and not ender.may_follow
        ]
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
        silent = [rank for rank, each in self._exits.items() if each.code == 1 and rank not in first]
        if real and not silent and any(not each.failure.disconnected for each in first.values()):
            self._job.notes += [_aside("A process of no known rank also printed", each) for each in real[-1:]]
            return list(first.values())
        candidates = real if len(silent) == 1 and real else nameless
        if silent and len(set(map(_likeness, candidates))) == 1 and candidates[0].error.frames:
            first |= {rank: replace(candidates[0], rank=rank) for rank in silent}
            nameless = [each for each in nameless if each not in candidates]
        return sorted([*first.values(), *nameless], key=lambda each: each.error.position)

    def _take_failures(self, fatal: list[LoggedFailure]) -> None:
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
                    job.add_wait_in(each.rank, each.thread, each.how)
        for alike in list(apart.values())[:_MOST_FINDINGS]:
            ranks = sorted(each.rank for each in alike if each.rank is not None)
            job.findings.append(failures.finding_of(alike[0].failure, ranks))
        for each in self._printed:
            if each.rank is not None and each.error.kind == "thread" and each.failure.type:
                job.add(each.rank, Raised(each.failure, "thread"))
            elif each.rank is not None and each.failure.type == "KeyboardInterrupt":
                job.add(each.rank, Stacks((each.thread,)), Interrupted())

    def _all_exits(self) -> list[ReportedExit]:
        return [*self._exits.values(), *self._nameless_exits]

    def _is_a_blow(self, reported: ReportedExit) -> bool:
        """A signal that neither a launcher nor NCCL's watchdog sends, or not at this point."""
        if reported.code == -signal.SIGKILL:
            enders = (place for ender, place in self._facts.enders.items() if ender is not endings.OOM_KILLER)
            is_late = any(printer.file != reported.printer.file or at < reported.position for printer, at, _ in enders)
            return reported.pid not in self._facts.signalled and not is_late
        return (reported.code or 0) < 0 and -(reported.code or 0) not in (
            signal.SIGTERM,
            signal.SIGABRT,
            signal.SIGINT,
            signal.SIGHUP,
        )

    def _has_timeouts(self, fatal: list[LoggedFailure]) -> bool:
        return bool(self._timeouts) or any(each.failure.disconnected and each.how == "timed out" for each in fatal)

    def _deaths(self, fatal: list[LoggedFailure], *, has_cause: bool) -> list[ReportedExit]:
        """The exits that are causes. A plain one is that only where nothing else explains it."""
        for each in self._printed:  # faulthandler's word stands in for the launcher's
            if each.error.kind == "crash" and not any(
                e.code == forms.code_of(each.error.type) for e in self._all_exits()
            ):
                printer = next(iter(self._facts.printers.values()))
                crash = ReportedExit(
                    printer,
                    each.error.position,
                    f"Fatal Python error: {each.error.type}",
                    forms.code_of(each.error.type),
                )
                self._nameless_exits += [crash] if each.rank is None else []
                self._exits |= {} if each.rank is None else {each.rank: crash}
        raised = {each.rank for each in fatal if not each.failure.disconnected}
        named = [each for rank, each in self._exits.items() if rank not in raised]
        for exits in (named, [] if has_cause else self._nameless_exits):
            if blows := list(filter(self._is_a_blow, exits)):
                return blows
        if has_cause or self._has_timeouts(fatal) or any(not ender.may_follow for ender in self._facts.enders):
            return []
        cut_off = {each.rank for each in fatal}
        unasked = [
            each for rank, each in self._exits.items() if rank not in cut_off and each.pid not in self._facts.signalled
        ]
        for exits in (unasked, [] if fatal or self._exits else self._nameless_exits):
            own = [
                each for each in exits if each.code and each.code != -signal.SIGTERM and each.code != -signal.SIGKILL
            ]
            if fatal and any(each.rank is None for each in fatal):
                own = [each for each in own if each.code != 1]  # they may be the ones that were cut off
            if own := own or ([] if self._facts.enders else [each for each in exits if (each.code or 0) < 0]):
                return own
        return []

    def _take_exits(self, deaths: list[ReportedExit], raised: set[int | None]) -> None:
        causes = set(map(id, deaths))
        for rank, each in self._exits.items():
            if id(each) in causes:
                self._job.add(rank, Exited(each.code, self._crash_of(rank, each)))
            else:
                self._job.add(rank, *([] if rank in raised else [Interrupted()]), Exited(each.code))
        if nameless := next((each for each in self._nameless_exits if id(each) in causes), None):
            assert nameless.code
            if not (nameless.code == -signal.SIGKILL and endings.OOM_KILLER in self._facts.enders):
                finding = endings.death_of_unknown_rank(nameless.code, nameless.line)
                frames = crash.users[::-1] if (crash := self._crash_of(None, nameless)) else ()
                message = finding.message + (f"\nIt was{wording.at(frames)}.{wording.quote(frames)}" if frames else "")
                self._job.findings.append(replace(finding, message=message, locations=wording.locations([frames])))
        for rank in self._finished(raised):
            self._job.add(rank, Exited(0))

    def _finished(self, raised: set[int | None]) -> set[int]:
        """If torchrun's report is whole, and lists all that it ended, the ranks that it leaves out ended well."""
        listed = {
            rank: each for rank, each in self._exits.items() if each.rank is not None and each.local_rank is not None
        }
        has_all = self._facts.signalled <= {each.pid for each in listed.values()}
        is_whole = bool(self._facts.signalled) or (len(listed) > 1 and max(listed) - min(listed) <= len(listed))
        if not has_all or not is_whole or len({each.host for each in listed.values()}) != 1:
            return set()
        first = min(rank - (each.local_rank or 0) for rank, each in listed.items())
        return set(range(max(first, 0), max(listed))) - set(self._exits) - raised - set(self._timeouts)

    def _crash_of(self, rank: int | None, reported: ReportedExit) -> Thread | None:
        crashes = [
            each
            for each in self._printed
            if each.error.kind == "crash" and forms.code_of(each.error.type) == reported.code
        ]
        own = [each for each in crashes if each.rank == rank] or [each for each in crashes if each.rank is None]
        if len({each.thread.frames for each in own}) != 1:
            return None
        return stacks.thread(
            "main", (stacks.with_source(frame, self._written_at) for frame in own[0].thread.frames[::-1])
        )

    def _take_enders(self, *, has_cause: bool, has_waits: bool) -> None:
        enders = {ender: line for ender, (_, _, line) in self._facts.enders.items()}
        self._job.oom_kill = enders.pop(endings.OOM_KILLER, "")
        if any(each.failure.type == "KeyboardInterrupt" for each in self._printed):
            enders.setdefault(endings.SIGNALLED, "KeyboardInterrupt")
        for ender in sorted(enders, key=lambda ender: ender.may_follow)[:1]:
            if not (has_cause or self._job.oom_kill or (has_waits and not ender.explains_waits)):
                self._job.findings.append(endings.finding_of(ender, enders[ender]))
            elif not ender.may_follow:
                self._job.notes.append(f"The log also says: {enders[ender]}")

    def _take_the_rest(self, fatal: list[LoggedFailure], *, has_cause: bool) -> None:
        """What explains nothing by itself is told if there is nothing else, and is otherwise a note."""
        job, told = self._job, {id(each.error) for each in fatal}
        rest = [each for each in self._printed if id(each.error) not in told and each.error.kind == "raised"]
        if caught := [each for each in rest if each.error.went_on and not each.is_launchers]:
            opening = f"The job went on after {count(len(caught), 'traceback')}, such as"
            job.notes.append(_aside(opening, caught[-1]))
        if has_cause:
            return
        if self._facts.assertion:
            message = f"A CUDA kernel of an unnamed rank stopped at this:\n    {self._facts.assertion}"
            job.findings.append(Finding("exception", "error", message, failures.GPU_ASSERTION))
        unexplained = [*(each for each in fatal if each.rank is None), *(each for each in rest if each.is_launchers)]
        if own := next((each for each in unexplained if each.is_launchers_own), None):
            job.blank = failures.finding_of(own.failure, [])
        elif unexplained:
            job.blank = replace(
                _NO_FAILURE,
                message=_aside("The log shows only what a failure led to, and not the failure itself:", unexplained[0]),
                locations=wording.locations([unexplained[0].failure.frames[::-1]]),
                traceback=unexplained[0].failure.traceback,
            )
        elif cut := next((each for each in rest if not each.failure.type), None):
            frames = cut.failure.frames[::-1]
            message = f"A traceback is cut short{wording.at(frames)}, before it says what was raised."
            job.blank = replace(_NO_FAILURE, message=message, locations=wording.locations([frames]))


def _likeness(logged: LoggedFailure) -> object:
    return logged.failure.type, logged.failure.disconnected, *((f.file, f.line) for f in logged.failure.frames[-1:])


def _aside(opening: str, logged: LoggedFailure) -> str:
    said = f"{logged.failure.type}: {logged.failure.message}".partition("\n")[0][:300]
    return f"{opening} {said}{wording.at(logged.failure.frames[::-1])}"
