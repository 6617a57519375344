"""The `ddp-notebook` command. It exits 0 when all is well, 1 with findings, and 2 on a wrong call."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall, require_choice, suggestion
from ddp_notebook._files import commands as kept_files
from ddp_notebook._results import saved
from ddp_notebook._results.base import to_json

_HELP = """usage: ddp-notebook COMMAND ...

  check job.py:trainer     find what cannot be sent to another process
  run -n 2 train.py ARGS   run a script on several ranks, and say why it crashed, hung or trained wrong
  files                    list the files that trials have kept, put them back, or free them

Each takes --help, and exits 0 when all is well, 1 with findings, and 2 on a wrong call."""
_OBJECT = re.compile(r"(.+?\.py|[\w.]+):(\w+(?:\.\w+)*)")
_STDOUT = "-"
# As `picture.lay_out` leaves it. Graphviz itself, and any editor, begin the file otherwise.
_OUR_PICTURE = re.compile(rb'(?s)<svg font-family=.*<g id="n0" class="node')
_HEAD_BYTES = 2**16


def main(argv: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("", "-h", "--help"):
        print(_HELP, file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    commands = {"check": _check, "run": _run, "files": kept_files.main}
    try:
        require_choice("command", command, commands)
        return 0 if commands[command](words) else 1
    except WrongCall as mistake:
        print(mistake, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _check(words: list[str]) -> bool:
    about = "Import a file or module, and find everything in one of its objects that cannot be sent."
    usage = "ddp-notebook check FILE.py:NAME|MODULE:NAME [flags]"
    parser = flags.for_check(flags.Parser("ddp-notebook check", usage, description=about))
    for kind, what in (("--json", "the report"), ("--svg", "the picture")):
        parser.add_argument(kind, nargs="?", const=_STDOUT, metavar="FILE", help=f"write {what} to FILE, or to stdout")
    # Known by its form, so that it may stand anywhere, even after a flag whose value is optional.
    named = next((match for word in words if (match := _OBJECT.fullmatch(word))), None)
    if named is None and not {"-h", "--help"} & set(words):
        raise WrongCall("Name a file or module and an object in it, as in: ddp-notebook check job.py:trainer")
    options = flags.check_options(parser.read([word for word in words if not named or word != named[0]]))
    assert named  # --help has exited
    json, svg = _destination(options.pop("json", None)), _destination(options.pop("svg", None))
    if json and json == svg:
        shared = "stdout" if json == _STDOUT else json
        raise WrongCall(f"--json and --svg cannot share {shared}. Give each a file of its own.")
    if "against" in options:
        options["against"] = os.path.abspath(options["against"])

    with _stdout_to_stderr() if _STDOUT in (json, svg) else contextlib.nullcontext():
        where, name = named.groups()
        report = ddp_notebook.check(_find(_import(where), where, name), name=name, **options)
        _display.show(report)
    if json:
        _write(json, to_json(report))
    if svg:
        _write(svg, _display.svg(report))
    return report.ok


def _run(words: list[str]) -> bool:
    about = "Run an unmodified script on several ranks, and watch it. All that follows its name is its own."
    parser = flags.for_trial(
        flags.Parser("ddp-notebook run", "ddp-notebook run [flags] SCRIPT|-m MODULE ...", description=about)
    )
    parser.add_argument("--json", metavar="FILE", help="save the trial, for ddp_notebook.load")
    taken = flags.split_leading(parser, words)
    options = parser.read(words[:taken])
    json = _destination(options.pop("json", None))
    if json == _STDOUT:
        raise WrongCall("The ranks' logs go to stdout, so --json needs a file, as in: --json trial.json")
    if taken == len(words):
        raise WrongCall("Name the script to run, as in: ddp-notebook run -n 2 train.py")
    _display.show_notes(flags.given_to_script(parser, options, words[taken:]))
    trial = ddp_notebook.trial(words[taken], tuple(words[taken + 1 :]), **options)
    if json:
        _write(json, to_json(trial))
    return trial.ok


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


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, natively too, out of the JSON or SVG."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _destination(named: str | None) -> str | None:
    """Absolute, since the user's code may change folder."""
    if named is None or named == _STDOUT:
        return named
    _require_room(path := Path(os.path.abspath(os.path.expanduser(named))))
    return str(path)


def _require_room(path: Path) -> None:
    """A flag whose value was forgotten takes the next word, which is often the user's script."""
    if not os.path.isdir(path.parent):
        raise WrongCall(f"Cannot write {path}: its folder is not there. Create it, or name another file.")
    if os.path.isdir(path):
        raise WrongCall(f"Cannot write {path}: it is a folder. Name a file in it.")
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise WrongCall(f"Cannot tell what {path} holds: {error.strerror}. Name another file.") from error
    if head and not saved.begins_as_ours(head) and not _OUR_PICTURE.match(head):
        raise WrongCall(
            f"{path} is not a ddp_notebook result, so it is not replaced. "
            "The word after --json or --svg is the file to write: name a new one there."
        )


def _write(destination: str, text: str) -> None:
    if destination == _STDOUT:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
        return
    _require_room(Path(destination))  # the user's code may have made it since
    try:
        Path(destination).write_text(text, encoding="utf-8")
    except OSError as error:
        raise WrongCall(f"Cannot write {destination}: {error.strerror}. Name a file in a writable folder.") from error
