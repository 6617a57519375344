"""Settles and undoes the stores of other machines, through the prefixes that started their ranks."""

import dataclasses
import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from ddp_notebook import _json
from ddp_notebook._files import stores, upkeep
from ddp_notebook._files.changes import Files
from ddp_notebook._files.journal import Undoes
from ddp_notebook._files.stores import StoreReport
from ddp_notebook._remote.report import RemoteReport

# To close a store and undo as the trial was told to; to undo it for the user; or because another node has.
Verb = Undoes | Literal["undo", "follow"]
_SECONDS_TO_ANSWER = 120
_MARK = b"ddp_notebook files: "


@dataclass(frozen=True)
class StoreNode:
    prefix: str
    python: str


def ask(nodes: Sequence[StoreNode], verb: Verb, name: str) -> tuple[StoreReport, list[StoreNode]]:
    """What all nodes say together, and those that gave no answer."""
    with ThreadPoolExecutor(16) as pool:
        answers = dict(zip(nodes, pool.map(lambda node: _ask(node, verb, name), nodes), strict=True))
    reports = {node: answer for node, answer in answers.items() if answer}
    told = {node: report.files for node, report in reports.items() if report.files}
    lists: dict[str, Any] = {
        field: tuple(sorted({path for report in reports.values() for path in getattr(report.files, field)}))
        for field in ("made", "changed", "removed", "left", "doubts")
    }
    first = min(told.values(), key=lambda files: files.undone, default=Files())
    notes = tuple(f"On {node.prefix}: {note}" for node, report in reports.items() for note in report.notes)
    remote = RemoteReport.of_all([report.remote for report in reports.values()])
    together = StoreReport(dataclasses.replace(first, _nodes=tuple(told), **lists), notes, remote)
    return together, [node for node in nodes if node not in reports]


def _ask(node: StoreNode, verb: Verb, name: str) -> StoreReport | None:
    script = f"exec {shlex.join([node.python, '-m', __name__, verb, name])}\n"
    try:
        done = subprocess.run(
            [*shlex.split(node.prefix), "sh"],
            input=script.encode(),
            capture_output=True,
            timeout=_SECONDS_TO_ANSWER,
            start_new_session=True,
        )
        return _json.decode(StoreReport, json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return None


def answer(verb: Verb, folder: Path) -> StoreReport:
    if verb == "undo" or verb == "follow":
        return StoreReport(stores.undo(folder, is_asked=verb == "undo").files(folder))
    try:
        report = stores.close(folder, verb)
    except FileNotFoundError:  # a node that shares the store has found it empty, and removed it
        report = StoreReport()
    return dataclasses.replace(report, notes=(*report.notes, *upkeep.tidy(has_grown=bool(report.files))))


if __name__ == "__main__":
    print(_MARK.decode() + json.dumps(_json.encode(answer(cast(Verb, sys.argv[1]), stores.named(sys.argv[2])))))
