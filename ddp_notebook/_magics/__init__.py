"""The magics. Each reads its line, calls the public function of the same name, and shows and returns the result."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._api.reproduce import note_failures
from ddp_notebook._api.trial import cell_target, warm_up
from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._magics import line as lines
from ddp_notebook._results.base import Result
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.environment import Environment
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

R = TypeVar("R", Report, Trial, Comparison)

PARSERS = {
    "ddp_check": flags.for_check(flags.Parser("%ddp_check", "%ddp_check EXPRESSION [flags]", add_help=False)),
    "ddp_trial": flags.for_trial(flags.Parser("%ddp_trial", "%ddp_trial [flags] TARGET", add_help=False)),
    "ddp_compare": flags.for_compare(flags.Parser("%ddp_compare", "%ddp_compare [flags] TARGET", add_help=False)),
    "ddp_repro": flags.for_reproduce(
        flags.Parser("%ddp_repro", "%ddp_repro [RESULT] [FOLDER] [flags]", add_help=False)
    ),
    "ddp_env": flags.Parser("%ddp_env", "%ddp_env", add_help=False),
}
_DEFAULT_FOLDER = "reproduction"


def register(shell: Any) -> None:
    magics = Magics(shell)
    for name in PARSERS:
        kind = "line_cell" if name in ("ddp_trial", "ddp_compare") else "line"
        shell.register_magic_function(getattr(magics, name), kind, name)
    note_failures(shell)
    warm_up()
    # Again after each cell, so that the frameworks it imported are loaded before the first trial needs them.
    if _warm_up_again not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _warm_up_again)


def _warm_up_again(result: object) -> None:
    warm_up()


def _magic(method: Any) -> Any:
    """Add the flags to the help. Braces in an expression are Python's, so IPython must not expand the line."""
    method.__doc__ = f"{inspect.getdoc(method)}\n\n{PARSERS[method.__name__].format_help()}"
    return no_var_expand(needs_local_scope(method))


class Magics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last: Report | Trial | Comparison | None = None

    @_magic
    def ddp_check(self, line: str, local_ns: dict[str, Any] | None = None) -> Report:
        """Find everything in an object that cannot be sent to another process, with its path and a fix.

            %ddp_check trainer
            %ddp_check model.hparams --transport yaml
            report = %ddp_check trainer --transport all
            %ddp_check trainer --against before.json

        The object is left as it was. report.save("before.json") keeps the result.
        """
        with self._reading(local_ns) as scope:
            options, source = lines.parse(PARSERS["ddp_check"], line, scope)
            if not source:
                raise WrongCall("Name the object to check, as in: %ddp_check trainer")
            if isinstance(earlier := scope.names.get(options.get("against", "")), Report):
                options["against"] = earlier
            obj = scope.evaluate(lines.expression(source))
            report = ddp_notebook.check(obj, name=lines.as_name(source), **flags.check_options(options))
            return self._keep(report, lines.Typed(obj, source=source))

    @_magic
    def ddp_trial(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Trial:
        """Run your code on several ranks, with live logs, and say why it crashed, hung or trained wrong.

            %ddp_trial --steps 5 trainer.fit(model)   a smoke test, which leaves your files as they were
            %ddp_trial train                          a function; rank and world_size are filled in
            %ddp_trial trainer.fit(model, loader)     a call, which is made in the ranks
            %ddp_trial model(batch) --strategy dp     a module with its batch
            %ddp_trial -n 4 train.py --lr 0.1         a script; what follows its name is its own
            %ddp_trial -m package.train               a module, as for python -m

            %%ddp_trial -n 2
            print(dist.get_rank())                    a cell, with the variables that it uses

        Ranks get copies, so the notebook's objects are left as they were. After
        `trial = %ddp_trial train`, what rank 0 returned is in trial.ranks[0].value.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call("ddp_trial", line, cell, scope)
            return self._keep(ddp_notebook.trial(call.target, call.args, dict(call.kwargs), **options), call)

    @_magic
    def ddp_compare(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Comparison:
        """Run one target on a single device, under DP and under DDP, and show what passed and what failed.

            %ddp_compare model(batch)
            %ddp_compare train -n 4

        It takes the same targets as %ddp_trial. For a module with its batch, it also
        compares the loss and the gradients with those of the single device.
        """
        with self._reading(local_ns) as scope:
            options, call = self._call("ddp_compare", line, cell, scope)
            return self._keep(ddp_notebook.compare(call.target, call.args, dict(call.kwargs), **options), call)

    @_magic
    def ddp_repro(self, line: str, local_ns: dict[str, Any] | None = None) -> Path:
        """Write a folder that reproduces a failure for someone else: a notebook, Binder files and an ISSUE.md.

            %ddp_repro                       the last result, into ./reproduction
            %ddp_repro bug --verify          the last result, into ./bug
            %ddp_repro report bug            a result that a variable holds

        Secrets are replaced by placeholders, and nothing is uploaded. --verify and --minimise run your code again.
        """
        with self._reading(local_ns) as scope:
            parser, words = PARSERS["ddp_repro"], scope.words(line)
            named = []
            while (taken := flags.split_leading(parser, words)) < len(words):
                named.append(words.pop(taken))
            options = parser.read(words)
            result, folder = self._result_and_folder(named, scope)
            return ddp_notebook.reproduce(result, folder, **options)

    @_magic
    def ddp_env(self, line: str, local_ns: dict[str, Any] | None = None) -> Environment:
        """Show the versions, devices, limits and settings that distributed training depends on, as a table to paste."""
        with self._reading(local_ns) as scope:
            PARSERS["ddp_env"].read(scope.words(line))
            environment = ddp_notebook.environment()
            _display.show(environment)
            return environment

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

    def _call(self, magic: str, line: str, cell: str | None, scope: lines.Scope) -> tuple[dict[str, Any], lines.Typed]:
        options, source = lines.parse(PARSERS[magic], line, scope, scripts=True)
        if cell is not None and source:
            raise WrongCall(f"%%{magic} runs its cell, so {source!r} has no place. To run that, use %{magic} {source}")
        if cell is not None:
            return options, lines.Typed(cell_target(cell, scope.names), source=cell, form="cell")
        if not source:
            raise WrongCall(f"Name what to run, as in: %{magic} train, or %{magic} trainer.fit(model, loader)")
        return options, lines.target(source, scope)

    def _keep(self, result: R, typed: lines.Typed) -> R:
        origin = dataclasses.replace(result._origin, source=typed.source, form=typed.form)
        self._last = result = dataclasses.replace(result, _origin=origin)
        # Shown here too, for a magic that is assigned or is not the last line of its cell.
        _display.show(result)
        return result

    def _result_and_folder(self, words: list[str], scope: lines.Scope) -> tuple[Any, str]:
        results = {name: value for name, value in scope.names.items() if issubclass(type(value), Result)}
        match words:
            case []:
                return self._latest(results), _DEFAULT_FOLDER
            case [name] if name in results:
                return results[name], _DEFAULT_FOLDER
            case [folder]:
                return self._latest(results), folder
            case [source, folder]:
                result = scope.evaluate(lines.expression(source))
                if not isinstance(result, Result):
                    raise WrongCall(f"{source} is not the result of a check or trial.{suggestion(source, results)}")
                return result, folder
        raise WrongCall(f"%ddp_repro takes a result and a folder, so {words[2]!r} is one too many. See %ddp_repro?")

    def _latest(self, results: dict[str, Any]) -> Any:
        """The last magic's result, unless a variable holds one that a later cell got from a function."""
        known: list[Any] = [each for each in (self._last, *results.values()) if getattr(each, "_origin", None)]
        if not known:
            raise WrongCall("There is nothing to reproduce yet. Run %ddp_check, %ddp_trial or %ddp_compare first.")
        return max(known, key=lambda result: result._origin.cell or 0)
