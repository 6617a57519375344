"""Works out which rank each printer is, and each process that a launcher reports on. In doubt it is none."""

import re
from collections.abc import Sequence
from pathlib import Path

from ddp_notebook._post_mortem.logs.forms import LogFacts, Printer, ReportedExit

_TEE = re.compile(r"(.*?) ?\[[A-Za-z_]+(\d+)\]:")
_TASK = re.compile(r"(?:\[\d+,)?(\d+)(?::|\]<std...>:)")
_RAY = re.compile(r"pid=(\d+)")
_TORCHRUNS_FILE = re.compile(r"(.*attempt_\d+)/(\d{1,5})/std(?:out|err)\.log")
_RANKS_FILE = re.compile(r"(?i)(?<![a-z])(?<!node.)(?<!node)rank[-_.=]?(\d{1,5})(?!\d)")


class Identities:
    def __init__(self, facts: LogFacts, files: Sequence[Path]) -> None:
        self._facts, self._files = facts, files
        self._has_launchers = any(each.local_rank is not None for each in facts.exits) or any(
            len(printer.ranks) > 1 for printer in facts.printers.values() if _TASK.fullmatch(printer.label)
        )
        # A program may also number its own lines, but then no number comes twice.
        self._has_tasks = any(_TASK.fullmatch(p.label) and (p.lines > 1 or p.ranks) for p in facts.printers.values())
        self._offsets: dict[object, set[int]] = {}  # by machine, its first rank
        for printer in facts.printers.values():
            machine, local_rank = self._place(printer)
            if local_rank is not None:
                self._offsets.setdefault(machine, set()).update(rank - local_rank for rank in self._named(printer))
        for each in facts.exits:
            if each.rank is not None and each.local_rank is not None:
                self._offsets.setdefault(self._place(each.printer)[0], set()).add(each.rank - each.local_rank)
        self._machines = len(
            {machine for machine, local in map(self._place, facts.printers.values()) if local is not None}
        )
        self._ranks = {printer: self._work_out(printer) for printer in facts.printers.values()}

    def of_printer(self, printer: Printer) -> int | None:
        return self._ranks[printer]

    def of_exit(self, reported: ReportedExit) -> int | None:
        if reported.rank is not None:
            return reported.rank
        if reported.local_rank is not None:
            return self.of_local_rank(reported.printer, reported.local_rank)
        return None if self._has_launchers else reported.task

    def of_local_rank(self, printer: Printer, local_rank: int) -> int | None:
        machine = self._place(printer)[0]
        if offsets := self._offsets.get(machine):
            return local_rank + min(offsets) if len(offsets) == 1 and min(offsets) >= 0 else None
        return local_rank if self._machines <= 1 and not self._is_one_of_several(printer) else None

    def _is_one_of_several(self, printer: Printer) -> bool:
        """Whether its label is that of a machine, and not of the first."""
        task = _TASK.match(printer.label)
        return bool(task and int(task[1])) or printer.label.startswith("[pod/")

    def _named(self, printer: Printer) -> set[int]:
        return printer.ranks if printer.rank is None else {printer.rank}

    def _place(self, printer: Printer) -> tuple[object, int | None]:
        """What stands for its machine, and its local rank there."""
        if in_folder := _TORCHRUNS_FILE.fullmatch(self._files[printer.file].as_posix()):
            return in_folder[1], int(in_folder[2])
        tee = _TEE.fullmatch(printer.label)
        return ((printer.file, tee[1]), int(tee[2])) if tee else ((printer.file, printer.label), None)

    def _work_out(self, printer: Printer) -> int | None:
        if printer.rank is not None:
            return printer.rank
        if len(printer.ranks) > 1:
            return None
        if (local_rank := self._place(printer)[1]) is not None:
            return min(printer.ranks) if printer.ranks else self.of_local_rank(printer, local_rank)
        if pid := _RAY.search(printer.label):
            return min(printer.ranks, default=self._facts.ray_ranks.get(int(pid[1])))
        if task := _TASK.fullmatch(printer.label):
            return min(printer.ranks, default=int(task[1])) if self._has_tasks and not self._has_launchers else None
        own_file = _RANKS_FILE.search(self._files[printer.file].name)
        return min(printer.ranks, default=int(own_file[1])) if own_file and not printer.label else None
