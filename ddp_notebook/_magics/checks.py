"""%ddp_check and %ddp_fix."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import last_failure
from ddp_notebook._magics import line as lines
from ddp_notebook._magics.base import Magics, MagicsState, magic, parser_of
from ddp_notebook._results.report import Mending, Report

_CHECK = flags.for_check(parser_of("%ddp_check [EXPRESSION] [flags]"))
_FIX = parser_of("%ddp_fix [REPORT]")
_GONE = (
    "{} existed only inside the call that failed, which would make it anew. So no cell can mend it: change the source."
)


class Checks(Magics):
    def __init__(self, notebook: MagicsState) -> None:
        super().__init__(notebook)
        self._failure: BaseException | None = getattr(sys, "last_value", None)
        self._suspect: last_failure.Suspect | None = None  # what a bare check settled on for that failure
        self._is_held = False  # whether the notebook had it under that name
        self._report: Report | None = None
        self._shell.events.register("post_run_cell", self._note_failure)

    def _note_failure(self, result: Any) -> None:
        """`sys.last_value` would forget it at the next mistyped magic."""
        error = getattr(result, "error_in_exec", None)
        if isinstance(error, Exception) and not isinstance(error, UsageError):
            self._failure, self._suspect = error, None

    @magic(_CHECK)
    def ddp_check(self, line: str, local_ns: dict[str, Any] | None = None) -> Report:
        """Find everything in an object that cannot be sent to another process, with its path and a fix.

            %ddp_check                                what has just failed, on the transport that failed
            %ddp_check trainer
            %ddp_check model.hparams --transport yaml
            report = %ddp_check trainer --transport all
            %ddp_check trainer --against before.json

        The object is left as it was. report.save("before.json") keeps the result, and %ddp_fix writes a fix.
        """
        with self._reading(local_ns) as scope:
            options, source = lines.parse(_CHECK, line, scope)
            if isinstance(earlier := scope.names.get(options.get("against", "")), Report):
                options["against"] = earlier
            options = flags.check_options(options)
            if source:
                typed = lines.ParsedTarget(scope.evaluate(lines.expression(source)), source=source)
                report = ddp_notebook.check(typed.target, name=lines.as_name(source), **options)
            else:
                typed, report = self._check_failure(scope, options)
            self._report = self._keep(report, typed)
            return self._report

    def _check_failure(self, scope: lines.Scope, options: dict[str, Any]) -> tuple[lines.ParsedTarget, Report]:
        def check(suspect: last_failure.Suspect) -> Report:
            return ddp_notebook.check(suspect.obj, name=suspect.name, **{"transport": suspect.transport, **options})

        if suspect := self._suspect:
            if self._is_held:  # the user may have built it again
                suspect = suspect._replace(obj=last_failure.look_up(suspect.name, scope.names, suspect.obj))
            report = check(suspect)
        else:
            suspect, report = self._choose(last_failure.suspects(self._failure, scope.names), check)
            self._is_held = last_failure.is_held(suspect.obj, suspect.name, scope.names)
        self._suspect = suspect
        if self._is_held or report.ok or self._failure is None:
            return lines.ParsedTarget(suspect.obj, source=suspect.name), report
        # A reproduction has no name for it either, and ends with the statement that failed.
        typed = lines.ParsedTarget(suspect.obj, source=last_failure.statement(self._failure), form="cell")
        return typed, dataclasses.replace(report, notes=(*report.notes, _GONE.format(suspect.name)), _mender=None)

    def _choose(
        self, suspects: list[last_failure.Suspect], check: Callable[[last_failure.Suspect], Report]
    ) -> tuple[last_failure.Suspect, Report]:
        error, tried = self._failure, []
        assert error is not None
        for suspect in suspects:
            tried.append((suspect, check(suspect)))
            if last_failure.explains(tried[-1][1], error):
                return tried[-1]
        # It has been mended, or failed in a child that told no error. What was only mentioned is not to blame.
        first = tried[0][0]
        sent = (pair for pair in tried if pair[0].was_sent and pair[0].transport == first.transport)
        suspect, report = next((pair for pair in sent if not pair[1].ok), tried[0])
        checked = ", ".join(dict.fromkeys(each.name for each in suspects))
        note = f"Of the objects in the last traceback ({checked}), none gives its {type(error).__name__} now."
        return suspect, dataclasses.replace(report, notes=(*report.notes, note))

    @magic(_FIX)
    def ddp_fix(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Put a cell below that mends what a check found. Nothing changes until you run it.

            %ddp_fix            for the last check
            %ddp_fix report     for one that a variable holds

        The cell has been run in a copy of this process, and the object sent again there.
        """
        with self._reading(local_ns) as scope:
            _, source = lines.parse(_FIX, line, scope)
            report = scope.evaluate(lines.expression(source)) if source else self._latest_report(scope)
            if not isinstance(report, Report):
                raise WrongCall(f"{source} is not a check's report. Run %ddp_check {source}, and then %ddp_fix.")
            mending = report._mender.again() if report._mender else None
            if mending is None and any(finding.severity == "error" for finding in report.findings):
                if not (report._origin and report._origin.form == "cell"):
                    raise WrongCall(f"A saved or copied report lacks its object. Run %ddp_check {report.name} again.")
                mending = Mending(notes=(_GONE.format(report.name),))
            _display.show_mending(report, mending)
            if mending and mending.cell:
                self._shell.set_next_input(mending.cell.rstrip("\n"))

    def _latest_report(self, scope: lines.Scope) -> Report:
        held = (self._report, *scope.names.values())
        reports = [each for each in held if type(each) is Report and each._origin]
        if not reports:
            raise WrongCall("There is nothing to fix yet. Run %ddp_check first.")
        return max(reports, key=lambda report: report._origin.cell or 0)
