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
from typing import Literal

from ddp_notebook import _json
from ddp_notebook._files import stores, undoing
from ddp_notebook._files.changes import Files

Verb = Literal["close", "undo"]
_SECONDS_TO_ANSWER = 120
_MARK = b"ddp_notebook files: "


@dataclass(frozen=True)
class Node:
    prefix: str
    python: str


@dataclass(frozen=True)
class _Answer:
    files: Files
    notes: tuple[str, ...] = ()


def ask(nodes: Sequence[Node], verb: Verb, name: str) -> tuple[Files, list[str], list[Node]]:
    """The files of all nodes together, their notes, and the nodes that gave no answer."""
    with ThreadPoolExecutor(16) as pool:
        answers = dict(zip(nodes, pool.map(lambda node: _ask(node, verb, name), nodes), strict=True))
    told = {node: answer.files for node, answer in answers.items() if answer and answer.files}
    lists = {
        field: tuple(sorted({path for files in told.values() for path in getattr(files, field)}))
        for field in ("made", "changed", "removed", "left")
    }
    files = dataclasses.replace(next(iter(told.values()), Files()), _nodes=tuple(told), **lists)  # type: ignore[arg-type]
    notes = [f"On {node.prefix}: {note}" for node, answer in answers.items() if answer for note in answer.notes]
    return files, notes, [node for node, answer in answers.items() if answer is None]


def _ask(node: Node, verb: Verb, name: str) -> _Answer | None:
    script = f"exec {shlex.join([node.python, '-m', __name__, verb, name])}\n"
    try:
        done = subprocess.run(
            [*shlex.split(node.prefix), "sh"],
            input=script.encode(),
            capture_output=True,
            timeout=_SECONDS_TO_ANSWER,
            start_new_session=True,
        )
        return _json.decode(_Answer, json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return None


def _answer(verb: str, folder: Path) -> _Answer:
    if verb == "undo":
        return _Answer(undoing.undo(folder))
    try:
        files = stores.close(folder)
    except FileNotFoundError:  # a node that shares the store has found it empty, and removed it
        files = Files()
    return _Answer(files, tuple(stores.tidy(has_grown=bool(files))))


if __name__ == "__main__":
    print(_MARK.decode() + json.dumps(_json.encode(_answer(sys.argv[1], stores.named(sys.argv[2])))))
