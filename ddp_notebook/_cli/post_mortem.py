"""The commands that explain a job which we did not start."""

from collections.abc import Callable

import ddp_notebook
from ddp_notebook import _display
from ddp_notebook._api import flags
from ddp_notebook._cli import outputs
from ddp_notebook._results.base import Result, to_json


def show(words: list[str]) -> bool:
    about = "Say why a job died, from its log, or a folder of logs or Flight Recorder dumps. Or show a saved result."
    parser = flags.Parser("ddp-notebook show", "ddp-notebook show [--json FILE] PATH", description=about)
    return _tell(parser, words, lambda rest: ddp_notebook.load(flags.path_among(parser, rest)))


def attach(words: list[str]) -> bool:
    about = "Say where a job on this machine hangs, and leave it running. PID is its launcher's, or any rank's."
    parser = flags.Parser("ddp-notebook attach", "ddp-notebook attach [--json FILE] PID", description=about)
    return _tell(parser, words, lambda rest: ddp_notebook.attach(flags.pid_among(parser, rest)))


def _tell(parser: flags.Parser, words: list[str], explain: Callable[[list[str]], Result]) -> bool:
    parser.add_argument("--json", metavar="FILE", help="save the result, for ddp_notebook.load; - is stdout")
    options, rest = parser.parse_known_args(words)
    json = outputs.destination(vars(options).get("json"))
    result = explain(rest)
    if json != outputs.STDOUT:
        _display.show(result)
    if json:
        outputs.write(json, to_json(result))
    return result.ok
