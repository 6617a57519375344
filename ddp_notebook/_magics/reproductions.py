"""%ddp_repro and %ddp_env: what goes into a bug report."""

from pathlib import Path
from typing import Any

from IPython.display import display

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._magics import line as lines
from ddp_notebook._magics.base import Magics, magic, parser_of
from ddp_notebook._results.base import Result
from ddp_notebook._results.environment import Environment

_REPRO = flags.for_reproduce(parser_of("%ddp_repro [RESULT] [FOLDER] [flags]"))
_ENV = parser_of("%ddp_env")
_DEFAULT_FOLDER = "reproduction"


class _Told(type(Path())):  # type: ignore[misc]
    """A path that the magic's own cell does not show, since the summary has named it."""

    told_in: int | None = None

    def _ipython_display_(self) -> None:
        if self.told_in != sources.cell_number():
            display(Path(self))


class Reproductions(Magics):
    @magic(_REPRO)
    def ddp_repro(self, line: str, local_ns: dict[str, Any] | None = None) -> Path:
        """Write a folder that reproduces a failure for someone else: a notebook, Binder files and an ISSUE.md.

            %ddp_repro                       the last result, into ./reproduction
            %ddp_repro bug --verify          the last result, into ./bug
            %ddp_repro report bug            a result that a variable holds

        Secrets are replaced by placeholders, and nothing is uploaded. --verify and --minimise run your code again.
        """
        with self._reading(local_ns) as scope:
            variables = [name for name, value in scope.names.items() if issubclass(type(value), Result)]
            line = " ".join(word[1:] if word[:1] == "$" and word[1:] in variables else word for word in line.split(" "))
            parser, words = _REPRO, scope.words(line)
            named = []
            while (taken := flags.split_leading(parser, words)) < len(words):
                named.append(words.pop(taken))
            options = parser.read(words)
            result, folder = self._result_and_folder(named, scope)
            notebook = _Told(ddp_notebook.reproduce(result, folder, **options))
            notebook.told_in = sources.cell_number()
            return notebook

    @magic(_ENV)
    def ddp_env(self, line: str, local_ns: dict[str, Any] | None = None) -> Environment:
        """Show the versions, devices, limits and settings that distributed training depends on, as a table to paste."""
        with self._reading(local_ns) as scope:
            _ENV.read(scope.words(line))
            environment = ddp_notebook.environment()
            _display.show(environment)
            return environment

    def _result_and_folder(self, words: list[str], scope: lines.Scope) -> tuple[Any, str]:
        results = {name: value for name, value in scope.names.items() if issubclass(type(value), Result)}
        match words:
            case []:
                return self._latest(scope), _DEFAULT_FOLDER
            case [name] if name in results:
                return results[name], _DEFAULT_FOLDER
            case [folder]:
                return self._latest(scope), folder
            case [source, folder]:
                result = scope.evaluate(lines.expression(source))
                if not isinstance(result, Result):
                    raise WrongCall(f"{source} is not the result of a check or trial.{suggestion(source, results)}")
                return result, folder
        raise WrongCall(f"%ddp_repro takes a result and a folder, so {words[2]!r} is one too many. See %ddp_repro?")

    def _latest(self, scope: lines.Scope) -> Any:
        if (result := self._newest(scope)) is None:
            raise WrongCall("There is nothing to reproduce yet. Run %ddp_check, %ddp_trial or %ddp_compare first.")
        return result
