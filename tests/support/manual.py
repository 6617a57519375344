"""The examples in docs/faults.md, as scripts."""

import re
from pathlib import Path

MANUAL = (Path(__file__).parents[2] / "docs" / "faults.md").read_text()
_IN_A_CELL = re.search(r"```python\n(import .*?)```", MANUAL, re.DOTALL)[1]
PREAMBLE = _IN_A_CELL.replace("rank = ", 'dist.init_process_group("gloo")\nrank = ', 1)
ENTRIES = dict(re.findall(r"### `([\w-]+)`\n\n```diff\n(.*?)```", MANUAL, re.DOTALL))
QUOTES = dict(re.findall(r"### `([\w-]+)`\n\n```\w+\n[^`]*```\n\n> (.*?)\n\n", MANUAL, re.DOTALL))
OPTIONS = {"nothing-ran": {"steps": 2}, "uneven-data": {"steps": 3}, "stall": {"timeout": 4}}


def example(kind, sign):
    """With the lines that cause the fault (`-`), or with those that fix it (`+`)."""
    return PREAMBLE + "\n".join(line[1:] for line in ENTRIES[kind].splitlines() if line[:1] in (sign, " ", ""))
