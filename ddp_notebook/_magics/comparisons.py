"""%ddp_compare."""

from typing import Any

import ddp_notebook
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import line as lines
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.comparison import Comparison

_COMPARE = flags.for_compare(parser_of("%ddp_compare [flags] TARGET"))


class Comparisons(Magics):
    @magic(_COMPARE, "line_cell")
    def ddp_compare(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Comparison:
        """Say why a result differs between one device and several: at which step, in what, and for which cause.

            %ddp_compare --steps 20 trainer.fit(model)             a whole loop, step by step
            %ddp_compare model(batch)                              a module's first step, under DP too
            %ddp_compare --resume-at 3 --steps 6 trainer.train()   a resumed run against an unbroken one
            %ddp_compare --resume-at 3 --steps 6 --resume-args "--resume last.pt" train.py

        It takes the same targets as %ddp_trial, and shows in one table what passed and what failed.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call(_COMPARE, line, cell, scope)
            if "resume_args" in options and call.form != "script":
                options["resume_args"] = _arguments(options["resume_args"], scope)
            return self._keep(ddp_notebook.compare(call.target, call.args, dict(call.kwargs), **options), call)


def _arguments(text: str, scope: lines.Scope) -> tuple[Any, ...] | dict[str, Any]:
    """As they would stand in a call."""
    try:
        typed = lines.expression(f"(lambda *args, **kwargs: (args, kwargs))({text})")
    except WrongCall:
        raise WrongCall(f'For a function, --resume-args is Python, as in "resume=True", and not {text!r}.') from None
    args, kwargs = scope.evaluate(typed)
    if args and kwargs:
        raise WrongCall(f"Give every argument in --resume-args by name, or none of them, and not {text!r}.")
    return tuple(args) or dict(kwargs)
