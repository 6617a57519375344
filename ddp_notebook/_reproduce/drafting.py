"""From a result to the scrubbed code and text of its reproduction."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_notebook import _display, _environment, _json
from ddp_notebook._code import sources
from ddp_notebook._display import curves
from ddp_notebook._display.blocks import Image
from ddp_notebook._files.changes import Files
from ddp_notebook._payload.targets import FILLED_IN
from ddp_notebook._reproduce import (
    configurations,
    endings,
    history,
    including,
    scrubbing,
    slicing,
    snippets,
    subject,
    surroundings,
)
from ddp_notebook._reproduce.documents import Account
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._reproduce.program import Program
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

_NOT_FOR_PYTHON = re.compile(r"%(ddp_\w+|(re)?load_ext|matplotlib|pinfo2?|config|autoreload|timeit|whos?|writefile)\b")
# Fields that hold only words of ours, which a weak password may equal.
_OUR_WORDS = ("kind", "severity", "outcome", "strategy", "verdict", "quantity", "state", "transport", "transports")
_MOST_ESCAPES = 8
_LOG_CHARACTERS = 4_000


@dataclass(frozen=True)
class Draft:
    program: Program
    kept: slicing.Slice
    around: surroundings.Surroundings


class Drafter:
    def __init__(self, result: Report | Trial | Comparison, included: Mapping[str, str]) -> None:
        self._origin = result._origin
        self._subject = subject.find(self._origin, sources.shell())
        if included and self._origin.script and not self._origin.module:
            self._subject = dataclasses.replace(self._subject, folder=including.folder_of(self._origin.script))
        self._scrubber = scrubber = scrubbing.Scrubber()
        self._included = {
            path: text if path.endswith(".py") else configurations.redact(path, text, scrubber.conceal)
            for path, text in included.items()
        }
        self._environment = _environment.environment()
        self._raw = _json.encode(_abridged(result))
        self._type = type(result)
        self._failure = _failure_in(result)
        scrubber.learn(text for statement in self._subject.history for text in (statement.text, *statement.dropped))
        scrubber.learn_named([*os.environ.items(), *self._subject.namespace.items(), *_shown_values(result)])

    @property
    def failure(self) -> Report | Trial:
        """What the reproduction should cause, in the words that its scrubbed code would give."""
        return _failure_in(self._scrubbed())

    def draft(self, among: Sequence[Statement] | None = None) -> Draft:
        """`among` narrows the history."""
        given, origin = self._subject, self._origin
        kept = slicing.depends_on(given.code, given.history if among is None else among, given.namespace)
        code, folders = [given.code, *(statement.text for statement in kept.statements)], []
        if origin.module:
            code, folders = [f"import {origin.module}"], [os.getcwd()]
        elif origin.script:
            code, folders = [surroundings.read(Path(origin.script))], [str(Path(origin.script).parent)]
        code += including.as_code(self._included)
        modules = {_placed(path, given.folder): text for path, text in surroundings.of(code, folders).modules.items()}
        program = endings.program(self._failure, origin, given, kept.statements, "".join(modules.values()))
        arguments = [repr(argument) for argument in origin.argv]
        around = surroundings.of([*code, *arguments, *program.cells], folders)
        files = {**self._included, **modules, **program.files}
        states = {path: files.pop(path) for path in (snippets.STATES,) if path in files}  # random, and no secret
        scrubber, python = (
            self._scrubber,
            {path for path in files if path.endswith(".py") or path not in self._included},
        )
        texts = [text for path, text in files.items() if path not in python]
        scrubber.learn(
            [*(files[path] for path in sorted(python)), *program.cells], [*texts, *scrubbing.strings_in(self._raw)]
        )
        cells = tuple(map(scrubber.scrub_code, program.cells))
        files = {path: (scrubber.scrub_code if path in python else scrubber.scrub)(files[path]) for path in files}
        return Draft(dataclasses.replace(program, cells=cells, files=files | states), kept, around)

    def account(self, draft: Draft, badges: str, remarks: list[str]) -> Account:
        result, scrub = self._scrubbed(), self._scrubber.scrub
        failure = _failure_in(result)
        findings = _display.text(result)
        traceback = next((finding.traceback for finding in failure.findings if finding.traceback), "")
        errors = [error for finding in failure.findings for error in finding.errors]
        rows = tuple((name, scrub(value)) for name, value in self._environment.rows)
        remarks = [scrub(remark) for remark in (*draft.program.caveats, *self._gaps(draft), *remarks)]
        held = {str(place) for name in self._included for place in (Path(name), *Path(name).parents)}
        left_out = [
            scrub(file)
            for file in draft.around.data_files
            if held.isdisjoint(os.path.relpath(Path(start, file)) for start in ("", self._subject.folder))
        ]
        return Account(
            headline=findings.partition("\n")[0],
            findings=findings,
            traceback=traceback or "\n".join(dict.fromkeys(errors[:10])),
            picture=_picture(result, failure),
            environment=dataclasses.replace(self._environment, rows=rows).markdown(),
            badges=badges,
            remarks=remarks,
            replaced=self._scrubber.replaced(),
            redacted=scrubbing.redacted_lines(
                [*draft.program.cells, *draft.program.files.values()], [findings, traceback]
            ),
            left_out=left_out,
        )

    def _scrubbed(self) -> Any:
        def scrub(data: Any) -> Any:
            if isinstance(data, dict):
                return {name: item if name in _OUR_WORDS else scrub(item) for name, item in data.items()}
            if isinstance(data, list):
                return [scrub(item) for item in data]
            return self._scrubber.scrub(data) if isinstance(data, str) else data

        return _json.decode(self._type, scrub(self._raw))

    def _gaps(self, draft: Draft) -> Iterator[str]:
        """What the history holds that a reproduction cannot."""
        if not self._failure.findings:
            yield "Nothing was found wrong in this run, so the last cell may well pass."
        kept = draft.kept.statements
        if missing := sorted(draft.kept.missing - set(FILLED_IN) - history.given_names(sources.shell())):
            yield f"No plain statement of the history defines {', '.join(missing)}. Define that by hand."
        if inside := [*(escape for statement in kept for escape in statement.dropped), *self._subject.dropped]:
            yield f"The code depends on shell escapes or magics, which were replaced by None: {'; '.join(inside)}"
        others = [
            escape for statement in self._subject.history if statement not in kept for escape in statement.dropped
        ]
        names = [*draft.around.data_files, *(path.removesuffix(".py") for path in draft.around.modules)]
        relevant = [e for e in others if not _NOT_FOR_PYTHON.match(e) and (missing or any(name in e for name in names))]
        if relevant:
            yield f"These were left out, and may matter: {'; '.join(relevant[:_MOST_ESCAPES])}"
        if any("ddp_notebook" in text for text in (*draft.program.cells, *draft.around.modules.values())):
            yield "Some of the kept code names ddp_notebook itself, and needs it installed."


def _picture(result: Report | Trial | Comparison, failure: Report | Trial) -> Image | None:
    if isinstance(failure, Report) and any(tree.nodes for tree in failure.trees):
        return Image(_display.svg(failure, endings.transport_of(failure)), "The paths to the culprits")
    return curves.image(result) if isinstance(result, Comparison) and result.first_difference else None


def _placed(module: str, scripts_folder: str) -> str:
    """A module that stands beside the script stays beside it. Any other goes to the top."""
    beside = scripts_folder + module
    return beside if os.path.isfile(beside) else module


def _failure_in(result: Report | Trial | Comparison) -> Report | Trial:
    """Of a comparison's failures, the one that asks least of the machine that reproduces it."""
    if not isinstance(result, Comparison):
        return result
    parts = {**result.trials, "spawn": result.spawn}
    verdicts = {row.name: row.verdict for row in result.rows}
    differences = tuple(finding for finding in result.findings if finding.kind.endswith("-difference"))
    ranks = result.trials.get("ddp") or result.trials.get("unbroken")
    if differences and ranks and all(trial.outcome == "finished" for trial in result.trials.values()):
        return dataclasses.replace(ranks, findings=ranks.findings if not ranks.ok else differences)
    verdicts = verdicts if "failed" in verdicts.values() or not (ranks and ranks.findings) else {"ddp": "failed"}
    order = sorted(
        ("single", "ddp", "spawn", "dp", "unbroken", "resumed"), key=lambda name: verdicts.get(name) != "failed"
    )
    return next(part for name in order if (part := parts.get(name)) is not None)


def _abridged(result: Any) -> Any:
    """Without the bulk that no document shows, which would only be slow to search for secrets."""
    if isinstance(result, Comparison):
        return dataclasses.replace(result, trials={name: _abridged(trial) for name, trial in result.trials.items()})
    if not isinstance(result, Trial):
        return result
    ranks = [dataclasses.replace(rank, log=_ending(rank.log), log_file="", trace="") for rank in result.ranks]
    return dataclasses.replace(result, ranks=tuple(ranks), files=Files())


def _ending(log: str) -> str:
    """Whole lines only, since half a secret would not be recognised."""
    return log if len(log) <= _LOG_CHARACTERS else log[-_LOG_CHARACTERS:].partition("\n")[2]


def _shown_values(result: object) -> Iterator[tuple[str, str]]:
    """The strings that a tree shows, under the names of their attributes or keys."""
    report = result.spawn if isinstance(result, Comparison) else result
    for tree in report.trees if isinstance(report, Report) else ():
        for node in tree.nodes:
            if node.type == "str":
                yield node.label.strip(".[]'\""), node.summary.strip("'\"…").removesuffix("...")
