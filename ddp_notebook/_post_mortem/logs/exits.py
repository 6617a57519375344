"""How each process ended, as launchers report it, and which of those ends are causes."""

import signal
from collections.abc import Collection, Sequence
from dataclasses import replace

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._post_mortem import stacks
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs import endings, forms
from ddp_notebook._post_mortem.logs.failures import LoggedFailure
from ddp_notebook._post_mortem.logs.forms import LogFacts, ReportedExit
from ddp_notebook._post_mortem.logs.identities import Identities
from ddp_notebook._protocol.events import Exited, Interrupted, Thread

# A launcher sends or passes on the first three, and NCCL's watchdog aborts a rank that has waited too long.
_OFTEN_FOLLOW = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGABRT)


class RankExits:
    def __init__(self, facts: LogFacts, who: Identities, printed: Sequence[LoggedFailure], written_at: float) -> None:
        self._facts, self._written_at = facts, written_at
        self._crashes = [each for each in printed if each.error.kind == "crash"]
        self.by_rank: dict[int, ReportedExit] = {}
        self._nameless: list[ReportedExit] = []
        listed = {each.pid for each in facts.exits if each.rank is not None} - {None}
        for each in facts.exits:
            if each.code and (each.rank is not None or each.pid not in listed):
                self._note(who.of_exit(each), each)
        reported = {each.code for each in facts.exits}
        for crash in self._crashes:  # faulthandler's word stands in for a launcher's
            if (code := forms.code_of(crash.error.type)) not in reported:
                line = f"Fatal Python error: {crash.error.type}"
                self._note(crash.rank, ReportedExit(crash.printer, crash.error.position, line, code))

    def _note(self, rank: int | None, reported: ReportedExit) -> None:
        if rank is None:
            self._nameless.append(reported)
        else:
            self.by_rank.setdefault(rank, reported)

    @property
    def least_size(self) -> int:
        """Where one launcher has started its workers once, they are those that failed and those that it ended."""
        failed = {each.pid for each in self._facts.exits if each.rank is None and each.local_rank is not None}
        return len(self._facts.signalled | failed) if len(failed) <= 1 else 0

    def has_failed(self, rank: int | None) -> bool:
        """As a process does after an exception. With no rank, whether any has."""
        own = self.by_rank.values() if rank is None else filter(None, [self.by_rank.get(rank)])
        return any((each.code or 0) > 0 for each in (*own, *self._nameless))

    def blows(self, raised: Collection[int | None] = ()) -> list[ReportedExit]:
        """The signals that nothing in the job sent. That a rank crashes after its exception is none."""
        named = [each for rank, each in self.by_rank.items() if rank not in raised and self._is_a_blow(each)]
        return named or ([] if raised else list(filter(self._is_a_blow, self._nameless)))

    def _is_a_blow(self, reported: ReportedExit) -> bool:
        if reported.code != -signal.SIGKILL:
            return (reported.code or 0) < 0 and reported.code not in _OFTEN_FOLLOW
        enders = (mark for ender, mark in self._facts.enders.items() if ender is not endings.OOM_KILLER)
        is_late = any(printer.file != reported.printer.file or at < reported.position for printer, at, _ in enders)
        return reported.pid not in self._facts.signalled and not is_late

    def unexplained(self, cut_off: Collection[int | None]) -> list[ReportedExit]:
        """The other ends, for where nothing else shows a cause."""
        named = [each for rank, each in self.by_rank.items() if rank not in cut_off]
        unasked = [each for each in named if each.pid not in self._facts.signalled]
        unasked += [] if cut_off or self.by_rank else self._nameless
        plain = [each for each in unasked if each.code == 1]
        if None in cut_off or len(plain) > 1:  # they raised something, and the log does not say who raised what
            unasked = [each for each in unasked if each.code != 1]
        own = [each for each in unasked if each.code not in (-signal.SIGTERM, -signal.SIGKILL)]
        return own or ([] if self._facts.enders or plain else unasked)

    def tell(self, job: OutsideJob, causes: Sequence[ReportedExit], accounted_for: Collection[int | None]) -> None:
        guilty = set(causes)
        for rank, each in self.by_rank.items():
            if each in guilty:
                job.add(rank, Exited(each.code, self._crash_of(rank, each)))
            else:
                job.add(rank, Interrupted(), Exited(each.code))
        for rank in self._finished().difference(accounted_for):
            job.add(rank, Exited(0))
        nameless = next((each for each in self._nameless if each in guilty), None)
        if nameless and nameless.code and not (nameless.code == -signal.SIGKILL and job.oom_kill):
            finding = endings.death_of_unknown_rank(nameless.code, nameless.line)
            frames = crash.users[::-1] if (crash := self._crash_of(None, nameless)) else ()
            message = finding.message + (f"\nIt was{wording.at(frames)}.{wording.quote(frames)}" if frames else "")
            job.findings.append(replace(finding, message=message, locations=wording.locations([frames])))

    def _finished(self) -> set[int]:
        """If torchrun's summary is whole, and lists all that it ended, the ranks that it leaves out ended well."""
        listed = {rank: each for rank, each in self.by_rank.items() if None not in (each.rank, each.local_rank)}
        has_all = self._facts.signalled <= {each.pid for each in listed.values()}
        is_whole = bool(self._facts.signalled) or (len(listed) > 1 and max(listed) - min(listed) <= len(listed))
        if not has_all or not is_whole or len({each.host for each in listed.values()}) != 1:
            return set()
        first = min(rank - (each.local_rank or 0) for rank, each in listed.items())
        return set(range(max(first, 0), max(listed))) - set(self.by_rank)

    def _crash_of(self, rank: int | None, reported: ReportedExit) -> Thread | None:
        alike = [each for each in self._crashes if forms.code_of(each.error.type) == reported.code]
        own = [each for each in alike if each.rank == rank] or [each for each in alike if each.rank is None]
        if len({each.thread.frames for each in own}) != 1:
            return None
        frames = own[0].thread.frames[::-1]  # faulthandler lists the innermost first
        return stacks.thread("main", (stacks.with_source(frame, self._written_at) for frame in frames))
