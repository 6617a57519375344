"""`ddp-notebook check`."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._cli import outputs
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._results.base import to_json

_OBJECT = re.compile(r"(.+?\.py|[\w.]+):(\w+(?:\.\w+)*)")


def main(words: list[str]) -> bool:
    about = "Import a file or module, and find everything in one of its objects that cannot be sent."
    usage = "ddp-notebook check FILE.py:NAME|MODULE:NAME [flags]"
    parser = flags.for_check(flags.Parser("ddp-notebook check", usage, description=about))
    for kind, what in (("--json", "the report"), ("--svg", "the picture")):
        parser.add_argument(
            kind, nargs="?", const=outputs.STDOUT, metavar="FILE", help=f"write {what} to FILE, or to stdout"
        )
    # Known by its form, so that it may stand anywhere, even after a flag whose value is optional.
    named = next((match for word in words if (match := _OBJECT.fullmatch(word))), None)
    if named is None and not {"-h", "--help"} & set(words):
        raise WrongCall("Name a file or module and an object in it, as in: ddp-notebook check job.py:trainer")
    options = flags.check_options(parser.read([word for word in words if not named or word != named[0]]))
    assert named  # --help has exited
    json, svg = outputs.destination(options.pop("json", None)), outputs.destination(options.pop("svg", None))
    if json and json == svg:
        shared = "stdout" if json == outputs.STDOUT else json
        raise WrongCall(f"--json and --svg cannot share {shared}. Give each a file of its own.")
    if "against" in options:
        options["against"] = os.path.abspath(options["against"])

    with outputs.stdout_to_stderr() if outputs.STDOUT in (json, svg) else contextlib.nullcontext():
        where, name = named.groups()
        report = ddp_notebook.check(_find(_import(where), where, name), name=name, **options)
        _display.show(report)
    if json:
        outputs.write(json, to_json(report))
    if svg:
        outputs.write(svg, _display.svg(report))
    return report.ok


def _import(where: str) -> Any:
    """A file is imported under its own name, as a spawned process could; its `__main__` block does not run."""
    name, folder = where, Path.cwd()
    if where.endswith(".py"):
        path = Path(where).expanduser().absolute()
        if not path.is_file():
            raise WrongCall(
                f"There is no file {where}.{suggestion(path.name, (p.name for p in path.parent.glob('*.py')))}"
            )
        name, folder = path.stem, path.parent
        if "." in name or name in sys.modules or name in sys.builtin_module_names:
            raise WrongCall(f"{where} cannot be imported under the name {name!r}. Rename the file.")
    sys.path.insert(0, str(folder))
    sys.argv = [where]
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = suggestion(name, (path.stem for path in folder.glob("*.py")))
            raise WrongCall(f"There is no module {name!r}.{hint or ' For a file, write FILE.py:NAME.'}") from None
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not _is_import_machinery(frame.filename)]
        print("".join(report.format()), end="", file=sys.stderr)
        raise WrongCall(f"Importing {where} raised the {type(error).__name__} above, so nothing was checked.") from None


def _is_import_machinery(filename: str) -> bool:
    return sources.is_ours(filename) or filename == importlib.__file__ or filename.startswith("<frozen importlib")


def _find(obj: Any, where: str, name: str) -> Any:
    for step in name.split("."):
        try:
            obj = getattr(obj, step)
        except AttributeError:
            hint = suggestion(step, dir(obj)) or ' It must be made on import, outside `if __name__ == "__main__"`.'
            raise WrongCall(f"{where} has no {name!r}.{hint}") from None
    return obj
