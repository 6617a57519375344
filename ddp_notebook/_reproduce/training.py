"""The trial's own code for training a module on a batch, as a file that needs nothing of ours."""

import ast
import functools
import inspect

from ddp_notebook._training import batches, steps

_NEEDED = {"for_rank", "to_device", "train"}
_HEADING = '"""Shares a batch between the ranks and trains on it, as the run that failed did."""'


@functools.cache
def source() -> str:
    """The functions that a reproduction calls, and all that they name."""
    text = inspect.getsource(batches) + inspect.getsource(steps).replace("batches.", "")
    body, lines = ast.parse(text).body, text.splitlines()
    needed = set(_NEEDED)
    while more := {name for node in body if _name(node) in needed for name in _reads(node)} - needed:
        needed |= more
    imports = [
        ast.unparse(node)
        for node in body
        if isinstance(node, (ast.Import, ast.ImportFrom)) and any(alias.name in needed for alias in node.names)
    ]
    definitions = ["\n".join(lines[_first_line(node) - 1 : node.end_lineno]) for node in body if _name(node) in needed]
    return "\n\n\n".join([f"{_HEADING}\n\n" + "\n".join(dict.fromkeys(imports)), *definitions]) + "\n"


def _name(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")


def _reads(node: ast.stmt) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
