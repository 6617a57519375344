"""%ddp_check."""

from typing import Any

import ddp_notebook
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import line as lines
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.report import Report

_CHECK = flags.for_check(parser_of("%ddp_check EXPRESSION [flags]"))


class Checks(Magics):
    @magic(_CHECK)
    def ddp_check(self, line: str, local_ns: dict[str, Any] | None = None) -> Report:
        """Find everything in an object that cannot be sent to another process, with its path and a fix.

            %ddp_check trainer
            %ddp_check model.hparams --transport yaml
            report = %ddp_check trainer --transport all
            %ddp_check trainer --against before.json

        The object is left as it was. report.save("before.json") keeps the result.
        """
        with self._reading(local_ns) as scope:
            options, source = lines.parse(_CHECK, line, scope)
            if not source:
                raise WrongCall("Name the object to check, as in: %ddp_check trainer")
            if isinstance(earlier := scope.names.get(options.get("against", "")), Report):
                options["against"] = earlier
            obj = scope.evaluate(lines.expression(source))
            report = ddp_notebook.check(obj, name=lines.as_name(source), **flags.check_options(options))
            return self._keep(report, lines.Typed(obj, source=source))
