"""The `ddp-notebook` command. It exits 0 when all is well, 1 with findings, and 2 on a wrong call."""

import sys
from collections.abc import Callable, Sequence

from ddp_notebook._cli import check, post_mortem, scripts
from ddp_notebook._errors import WrongCall, require_choice
from ddp_notebook._files import commands as kept_files

# Each takes the words after its name, and returns whether all is well. Beside it are an example and what it is for.
_COMMANDS: dict[str, tuple[Callable[[list[str]], bool], str, str]] = {
    "check": (check.main, "job.py:trainer", "find what cannot be sent to another process"),
    "run": (scripts.run, "-n 2 train.py ARGS", "run a script on ranks, and say why it crashed, hung or trained wrong"),
    "compare": (scripts.compare, "train.py ARGS", "say why a script trains differently on several ranks than on one"),
    "show": (post_mortem.show, "slurm-4812.out", "say why a job died, from its logs or dumps; or show a saved result"),
    "attach": (post_mortem.attach, "PID", "say where a running job hangs, and leave it running"),
    "estimate": (scripts.estimate, "--gpu 24 train.py", "say whether a script at full size fits on GPUs, with none"),
    "files": (kept_files.main, "", "list the files that trials have kept, put them back, or free them"),
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("", "-h", "--help"):
        print(_help(), file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    try:
        require_choice("command", command, _COMMANDS)
        return 0 if _COMMANDS[command][0](words) else 1
    except WrongCall as mistake:
        print(mistake, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _help() -> str:
    rows = {f"{name} {example}": purpose for name, (_, example, purpose) in _COMMANDS.items()}
    width = max(map(len, rows))
    table = "\n".join(f"  {call:{width}}   {purpose}" for call, purpose in rows.items())
    ending = "Each takes --help, and exits 0 when all is well, 1 with findings, and 2 on a wrong call."
    return f"usage: ddp-notebook COMMAND ...\n\n{table}\n\n{ending}"
