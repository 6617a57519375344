"""The public functions' arguments as flags, for the magics and the command line alike.

A flag's `dest` is the argument's name, and a flag that is not given is not passed, so the defaults are the functions'.
"""

import argparse
import functools
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ddp_notebook._check import TRANSPORTS
from ddp_notebook._errors import WrongCall, suggestion

MODULE = ("-m", "--module")
_NPROCS = ("-n", "--nprocs", "--nproc-per-node", "--nproc_per_node")
# torchrun's flags for what a trial does in its own way. It runs every node, whichever the line was for.
_OF_THE_LAUNCHER = (
    "--node-rank",
    *("--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--rdzv-conf", "--local-addr", "--start-method", "--role"),
    *("--max-restarts", "--monitor-interval", "--log-dir", "--redirects", "--tee", "--local-ranks-filter"),
)


class Parser(argparse.ArgumentParser):
    """Its mistakes are `WrongCall`s of one line."""

    def __init__(self, prog: str, usage: str, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        layout = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100)
        options = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS, "formatter_class": layout, **options}
        super().__init__(prog.replace("%", "%%"), usage.replace("%", "%%"), **options)
        self.name = prog

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        self.flags.update(dict.fromkeys(action.option_strings, action))
        return action

    def flag(self, word: str) -> argparse.Action:
        """The flag that `--timeout`, `--timeout=5` or `-n2` names."""
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name not in self.flags:
            typed = word.partition("=")[0]
            hint = suggestion(typed, self.flags) or f" It takes {', '.join(self.flags) or 'no flags'}."
            raise WrongCall(f"{self.name} has no flag {typed}.{hint}")
        return self.flags[name]

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        words = list(words)
        while "--resume-args" in words[:-1]:  # argparse would take a value such as "--resume" for a flag
            at = words.index("--resume-args")
            words[at : at + 2] = ["=".join(words[at : at + 2])]
        options, others = self.parse_known_args(words)
        for word in others:
            if word.startswith("-"):
                self.flag(word)
        if others:
            self.error(f"unexpected {others[0]!r}")
        unused = () if "nodes" in options else ("master_addr", "master_port")  # on one machine a trial has its own
        return {name: value for name, value in vars(options).items() if name not in unused}

    def error(self, message: str) -> NoReturn:
        helper = f"{self.name}?" if self.name.startswith("%") else f"{self.name} --help"
        raise WrongCall(f"{self.name}: {message}. See {helper}")


class _Accepted(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        """It has no effect."""


def for_check(parser: Parser) -> Parser:
    parser.add_argument(
        "-t",
        "--transport",
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(TRANSPORTS)}, or all; the first is the default",
    )
    parser.add_argument("--against", metavar="REPORT", help="show what broke and was mended since a saved report")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="give up on an object that hangs (60)")
    return parser


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """Transports may also be joined by commas."""
    if "transport" not in options:
        return options
    names = [name for word in options["transport"] for name in word.split(",") if name]
    return options | {"transport": "all" if "all" in names else names}


def for_compare(parser: Parser) -> Parser:
    add = _for_any_run(parser).add_argument
    add(
        "--resume-at",
        type=int,
        metavar="STEP",
        help="compare a run that is resumed from its save at or after this step with an unbroken one",
    )
    add(
        "--resume-args",
        metavar="TEXT",
        help='quoted arguments that make it resume, as "--resume last.pt" or "resume=True"',
    )
    add("--resume-nprocs", type=int, metavar="N", help="resume on this number of ranks")
    return parser


def _for_any_run(parser: Parser) -> Parser:
    parser.add_argument("--steps", type=int, metavar="N", help="end after N optimizer steps, and put files back")
    return _for_ranks(parser)


def _for_ranks(parser: Parser) -> Parser:
    parser.add_argument(
        *("-n", "--nprocs", "--nproc-per-node", "--nproc_per_node"),
        type=_ranks,
        metavar="N",
        help="ranks on each node (one a GPU, and at least 2)",
    )
    parser.add_argument("--seed", type=_seed, help="a number for all ranks, or an earlier trial's seed")
    parser.add_argument("--files", metavar="NAME", help="auto (the default), keep or undo")
    parser.add_argument("--ignore", action="append", metavar="KIND", help="leave out these findings; join with commas")
    parser.add_argument("--device", metavar="NAME", help="auto (the default), cpu, cuda or pretend")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="stop, and report every rank's stack")
    return parser


def _ranks(word: str) -> int | None:
    """torchrun's words for one rank a device are the default here."""
    if word not in ("auto", "gpu") and not word.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a number of ranks")
    return int(word) if word not in ("auto", "gpu") else None


def _machines(word: str) -> int:
    """Of an elastic job's MIN:MAX, the most."""
    if not re.fullmatch(r"(\d+:)?-?\d+", word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a number of machines")
    return int(word.rpartition(":")[2])


def _seed(word: str) -> int | str:
    return int(word) if word.isdecimal() else word


def for_trial(parser: Parser) -> Parser:
    add = _for_any_run(parser).add_argument
    add("--steps-only", action="store_true", help="with --steps, stop at step N: no epoch's end, evaluation or save")
    add("--strategy", metavar="NAME", help="ddp (the default), dp or single")
    add("--profile", action="store_true", help="profile each rank, and keep a trace for Perfetto")
    return _for_debugging_and_nodes(parser)


def for_estimate(parser: Parser) -> Parser:
    add = parser.add_argument
    add(*_NPROCS, type=_ranks, metavar="N", help="GPUs on each machine (8)")
    add("--nnodes", type=_machines, metavar="N", help="machines (1)")
    add("--gpu", metavar="NAME", help="a name, as T4 or A100-80GB, or a number of GiB")
    add("--largest", metavar="NAME", help="find the largest value of this keyword or flag that fits")
    add("--timeout", type=float, metavar="SECONDS", help="give up on a run that takes longer")
    return parser


def for_start(parser: Parser) -> Parser:
    return _for_debugging_and_nodes(_for_ranks(parser))


def for_cell(parser: Parser) -> Parser:
    add = parser.add_argument
    add("-r", "--rank", action="extend", type=_rank_list, metavar="N", help="run on these ranks alone, as 0 or 0,2")
    add("--timeout", type=float, metavar="SECONDS", help="stop the cell, and report every rank's stack")
    return parser


def _rank_list(word: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in word.split(",")):
        raise argparse.ArgumentTypeError(f"{word!r} is not a rank, nor ranks with commas between them")
    return list(map(int, word.split(",")))


def _for_debugging_and_nodes(parser: Parser) -> Parser:
    add = parser.add_argument
    add("--no-watch", dest="watch", action="store_false", help="turn off the checks that find faults")
    add("--pdb", action="store_true", help="open pdb where a rank raises")
    add("--nnodes", type=_machines, metavar="N", help="play this many machines on this one")
    add("--nodes", action="extend", nargs="+", metavar="PREFIX", help='a quoted command for each node, as "ssh gpu1"')
    add("--master-addr", "--master_addr", metavar="HOST", help="where the other nodes reach the first")
    add("--master-port", "--master_port", type=int, metavar="PORT", help="and on which port")
    add("--python", metavar="PATH", help="the interpreter on the nodes")
    # So that a command line for torchrun can be pasted.
    add("--standalone", action=_Accepted, dest="nodes", nargs=0, help=argparse.SUPPRESS)
    for name in _OF_THE_LAUNCHER:
        add(
            *dict.fromkeys((name, f"--{name[2:].replace('-', '_')}")),
            action=_Accepted,
            dest="nodes",
            help=argparse.SUPPRESS,
        )
    return parser


def for_reproduce(parser: Parser) -> Parser:
    add = parser.add_argument
    add("--repo", metavar="OWNER/NAME", help="a GitHub repository or gist, for Colab and Binder badges")
    add("--verify", action="store_true", help="run the notebook in a new kernel, to see that it fails the same way")
    add("--minimise", "--minimize", action="store_true", help="then drop statements for as long as it still does")
    add("--budget", type=float, metavar="SECONDS", help="the time that minimising may take")
    add("--overwrite", action="store_true", help="write into a folder that is already there")
    add("--include", action="append", metavar="PATH", help="add a text file or a folder of them; may be repeated")
    return parser


def path_among(parser: Parser, words: Sequence[str]) -> str:
    parser.read([word for word in words if word.startswith("-")])
    if len(words) > 1 and os.path.exists(joined := " ".join(words)):
        return joined
    if len(words) != 1:
        raise WrongCall(
            f"Name one file or folder, as in: {parser.name} slurm-4812.out. For several logs, name their folder."
        )
    return words[0]


def pid_among(parser: Parser, words: Sequence[str]) -> int:
    parser.read([word for word in words if word.startswith("-")])
    if len(words) != 1 or not words[0].isdecimal():
        raise WrongCall(f"Give one process id, as in: {parser.name} 31337. `pgrep -af python` lists them.")
    return int(words[0])


def split_leading(parser: Parser, words: Sequence[str]) -> int:
    """How many of `words` are flags and their values, before the first that is neither. `-m` begins a target."""
    index, module_flags = 0, MODULE if parser.flags.keys() & {"--steps", "--gpu"} else ()
    while index < len(words) and words[index].startswith("-") and words[index] not in module_flags:
        word, action = words[index], parser.flag(words[index])
        joined = "=" in word or (not word.startswith("--") and len(word) > 2)
        index += 1 if joined or action.nargs == 0 else 2
        while action.nargs == "+" and index < len(words) and _continues(action, words[index:]):
            index += 1
    return min(index, len(words))


def given_to_script(parser: Parser, leading: Mapping[str, Any], command: Sequence[str]) -> list[str]:
    """A note if the script's command line holds flags of ours, other than those whose options `leading` has."""
    script = shlex.join(command[: 2 if command[0] in MODULE else 1])
    named = dict.fromkeys(word.partition("=")[0] for word in command[1:])
    known = [name for name in named if name in parser.flags and name.replace("_", "-") not in _OF_THE_LAUNCHER]
    ours = [name for name in known if parser.flags[name].dest not in (*leading, "help")]
    if not ours:
        return []
    return [
        f"{', '.join(ours)} went to the script, as does all that follows its name. "
        f"A flag for {parser.name} goes before it: {parser.name} {ours[0]}"
        f"{'' if parser.flags[ours[0]].nargs == 0 else ' ...'} {script}"
    ]


def _continues(action: argparse.Action, words: Sequence[str]) -> bool:
    """Whether the next word is one more value of a flag that takes several, rather than the target."""
    if action.dest == "nodes":
        # A magic's words still have their quotes, and a shell's have lost them.
        prefix = words[0].startswith(("'", '"')) or (" " in words[0] and "(" not in words[0]) or words[0] == "env"
        return prefix and not words[0].rstrip("'\"").endswith(".py")
    return words[0].rstrip(",") in TRANSPORTS and len(words) > 1
