"""What the magics share: how one is declared, how its line is read, and the last result."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand

from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._api.start import LiveRanks
from ddp_notebook._api.trial import cell_target
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import line as lines
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.estimate import Estimate
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

R = TypeVar("R", Report, Trial, Comparison, Estimate)
F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass
class MagicsState:
    shell: Any
    last: Report | Trial | Comparison | Estimate | None = None
    loaded: tuple[int, Any] = (0, None)  # the last cell that loaded or attached, and its result
    ranks: LiveRanks | None = None  # they would end if nothing held them


def parser_of(usage: str) -> flags.Parser:
    return flags.Parser(usage.split()[0], usage, add_help=False)


def magic(parser: flags.Parser, kind: str = "line") -> Callable[[F], F]:
    """Add the flags to the help. Braces in an expression are Python's, so IPython must not expand the line."""

    def declare(method: Any) -> Any:
        @functools.wraps(method)
        def run(self: Any, line: str, *cell: str, **scope: Any) -> Any:
            line = lines.without_semicolon(line)
            if lines.asks_for_help(line):
                print(run.__doc__)
                return None
            return method(self, line, *cell, **scope)

        run.__doc__ = f"{inspect.getdoc(method)}\n\n{parser.format_help()}"
        vars(run)["magic_kind"] = kind
        return no_var_expand(needs_local_scope(run))

    return declare


class Magics:
    def __init__(self, notebook: MagicsState) -> None:
        self._notebook, self._shell = notebook, notebook.shell

    def register(self) -> None:
        for name, method in inspect.getmembers(self, lambda member: hasattr(member, "magic_kind")):
            self._shell.register_magic_function(method, method.magic_kind, name)

    @contextlib.contextmanager
    def _reading(self, local_ns: dict[str, Any] | None) -> Iterator[lines.Scope]:
        """IPython shows a `UsageError` as one line, with no traceback."""
        names = self._shell.user_global_ns  # itself where possible: a cell shares it with the notebook's functions
        if local_ns and local_ns is not names:
            names = names | local_ns
        try:
            yield lines.Scope(names)
        except WrongCall as mistake:
            raise UsageError(str(mistake)) from None

    def _call(
        self, parser: flags.Parser, line: str, cell: str | None, scope: lines.Scope
    ) -> tuple[dict[str, Any], lines.ParsedTarget]:
        options, source = lines.parse(parser, line, scope, scripts=True)
        name = parser.name
        if cell is not None and source:
            raise WrongCall(f"%{name} runs its cell, so {source!r} has no place. To run that, use {name} {source}")
        if cell is not None:
            return options, lines.ParsedTarget(cell_target(cell, scope.names), source=cell, form="cell")
        if not source:
            raise WrongCall(f"Name what to run, as in: {name} train, or {name} trainer.fit(model, loader)")
        typed = lines.target(source, scope)
        if typed.form == "script":
            notes = flags.given_to_script(parser, options, [typed.target, *typed.args])
            typed = dataclasses.replace(typed, notes=tuple(notes))
        _display.show_notes(typed.notes)  # now, since without its --steps the trial may run for hours
        return options, typed

    def _newest(self, scope: lines.Scope) -> Any:
        """The last magic's result, unless a variable holds one that a later cell got from a function."""
        held = (self._notebook.last, *scope.names.values())
        known: list[Any] = [each for each in held if type(each) in (Report, Trial, Comparison, Estimate)]
        ours = [each for each in known if each._origin and each._origin.is_from_here]
        return max(ours, key=lambda result: result._origin.cell or 0, default=None)

    def _keep(self, result: R, typed: lines.ParsedTarget) -> R:
        origin = dataclasses.replace(result._origin, source=typed.source, form=typed.form)
        return self._hand_over(dataclasses.replace(result, _origin=origin, notes=(*typed.notes, *result.notes)))

    def _hand_over(self, result: R) -> R:
        self._notebook.last = result
        # Shown here too, for a magic that is assigned or is not the last line of its cell.
        _display.show(result)
        if _display.take_stop():
            self._shell.displayhook.update_user_ns(result)
            interrupt = KeyboardInterrupt()
            vars(interrupt)["_render_traceback_"] = lambda: ["KeyboardInterrupt: the result so far is in _"]
            raise interrupt
        return result
