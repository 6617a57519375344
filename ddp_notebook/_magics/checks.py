"""%ddp_check and %ddp_fix."""

import dataclasses
import sys
from typing import Any

from IPython.core.error import UsageError

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import last_failure
from ddp_notebook._magics import line as lines
from ddp_notebook._magics.base import Magics, Notebook, magic, parser_of
from ddp_notebook._results.report import Report

_CHECK = flags.for_check(parser_of("%ddp_check [EXPRESSION] [flags]"))
_FIX = parser_of("%ddp_fix [REPORT]")


class Checks(Magics):
    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook)
        self._failure: BaseException | None = getattr(sys, "last_value", None)
        self._report: Report | None = None
        self._shell.events.register("post_run_cell", self._note_failure)

    def _note_failure(self, result: Any) -> None:
        """`sys.last_value` would forget it at the next mistyped magic."""
        error = getattr(result, "error_in_exec", None)
        if isinstance(error, Exception) and not isinstance(error, UsageError):
            self._failure = error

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
                obj = scope.evaluate(lines.expression(source))
                report = ddp_notebook.check(obj, name=lines.as_name(source), **options)
            else:
                obj, report = self._check_failure(scope, options)
            self._report = self._keep(report, lines.Typed(obj, source=source or report.name))
            return self._report

    def _check_failure(self, scope: lines.Scope, options: dict[str, Any]) -> tuple[object, Report]:
        error, tried = self._failure, []
        suspects = last_failure.suspects(error, scope.names)
        assert error is not None
        for obj, name, transport in suspects:
            tried.append((obj, ddp_notebook.check(obj, name=name, **{"transport": transport, **options})))
            if last_failure.explains(tried[-1][1], error):
                return tried[-1]
        obj, report = next((pair for pair in tried if not pair[1].ok), tried[0])
        checked = ", ".join(dict.fromkeys(each.name for each in suspects))
        note = f"Of the objects in the last traceback ({checked}), none gives its {type(error).__name__} now."
        return obj, dataclasses.replace(report, notes=(*report.notes, note))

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
            if report._mender is None and any(finding.severity == "error" for finding in report.findings):
                raise WrongCall(f"A saved or copied report lacks its object. Run %ddp_check {report.name} again.")
            mending = report._mender.again() if report._mender else None
            _display.show_mending(report, mending)
            if mending and mending.cell:
                self._shell.set_next_input(mending.cell.rstrip("\n"))

    def _latest_report(self, scope: lines.Scope) -> Report:
        held = (self._report, *scope.names.values())
        reports = [each for each in held if type(each) is Report and each._origin]
        if not reports:
            raise WrongCall("There is nothing to fix yet. Run %ddp_check first.")
        return max(reports, key=lambda report: report._origin.cell or 0)
