"""The commands that run a script."""

from collections.abc import Callable

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._cli import outputs
from ddp_notebook._errors import WrongCall
from ddp_notebook._results.base import Result, to_json


def run(words: list[str]) -> bool:
    about = "Run an unmodified script on several ranks, and watch it."
    return _with_script(ddp_notebook.trial, flags.for_trial(_parser("run", about)), words)


def compare(words: list[str]) -> bool:
    about = "Run a script on several ranks and on one, or resumed and unbroken, and say where the runs first differ."
    return _with_script(ddp_notebook.compare, flags.for_compare(_parser("compare", about)), words)


def estimate(words: list[str]) -> bool:
    about = "Run a script at full size on tensors that have no content, and say what memory each GPU would need."
    return _with_script(ddp_notebook.estimate, flags.for_estimate(_parser("estimate", about)), words)


def _parser(command: str, about: str) -> flags.Parser:
    name = f"ddp-notebook {command}"
    usage = f"{name} [flags] SCRIPT|-m MODULE ..."
    return flags.Parser(name, usage, description=f"{about}\nAll that follows the script's name is its own.")


def _with_script(function: Callable[..., Result], parser: flags.Parser, words: list[str]) -> bool:
    parser.add_argument("--json", metavar="FILE", help="save the result, for ddp_notebook.load")
    taken = flags.split_leading(parser, words)
    options = parser.read(words[:taken])
    json = outputs.destination(options.pop("json", None))
    if json == outputs.STDOUT:
        raise WrongCall("The ranks' logs go to stdout, so --json needs a file, as in: --json result.json")
    if taken == len(words):
        raise WrongCall(f"Name the script to run, as in: {parser.name} -n 2 train.py")
    _display.show_notes(flags.given_to_script(parser, options, words[taken:]))
    result = function(words[taken], tuple(words[taken + 1 :]), **options)
    if not isinstance(result, ddp_notebook.Trial):  # which has shown itself, below its logs
        _display.show(result)
    if json:
        outputs.write(json, to_json(result))
    return result.ok
