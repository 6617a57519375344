"""Parts of this package's own plain torch, as files that need nothing of ours."""

import ast
import inspect
import re
from collections.abc import Iterable

from ddp_notebook._code import syntax
from ddp_notebook._reproduce import assertions
from ddp_notebook._training import batches, steps


def training() -> str:
    text = inspect.getsource(batches) + inspect.getsource(steps).replace("batches.", "")
    heading = "Shares a batch between the ranks and trains on it, as the run that failed did."
    return _excerpt(text, {"for_rank", "to_device", "train"}, heading)


def checks(names: Iterable[str]) -> str:
    text = "".join(inspect.getsource(module) for module in assertions.MODULES)
    return _excerpt(text, set(names), "Watches the training, and raises where plain torch would say nothing.")


def _excerpt(text: str, needed: set[str], heading: str) -> str:
    """The definitions of `needed`, and of all that they name."""
    body, lines = ast.parse(text).body, text.splitlines()
    while more := {name for node in body if _name(node) in needed for name in _reads(node)} - needed:
        needed = needed | more
    imports = [
        f"from {node.module} import {alias.name}" if isinstance(node, ast.ImportFrom) else f"import {alias.name}"
        for node in body
        if isinstance(node, (ast.Import, ast.ImportFrom)) and "ddp_notebook" not in ast.unparse(node)
        for alias in node.names
        if alias.name in needed
    ]
    definitions = [
        "\n".join(lines[syntax.first_line(node) - 1 : node.end_lineno]) for node in body if _name(node) in needed
    ]
    excerpt = "\n\n\n".join([f'"""{heading}"""\n\n' + "\n".join(dict.fromkeys(imports)), *definitions]) + "\n"
    return re.sub(r"  # (?:type: ignore|noqa).*", "", excerpt)


def _name(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else getattr(node, "name", "")


def _reads(node: ast.stmt) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
