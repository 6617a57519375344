"""Writes patches out as one cell."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ddp_notebook._check.mending import module
from ddp_notebook._check.mending.module import Module
from ddp_notebook._check.mending.patch import CellPatch, Workspace

_KEY = re.compile(r"""(?<=[\w)\]]\[)(\d+|'[^'\\]*')(?=\])""")
_FEW = 3  # statements that differ only in their keys, beyond which they become a loop
_WIDTH = 116


class FixCell(NamedTuple):
    text: str
    authors: list[list[int]]  # for each line, the patches that it is there for


class _Block(NamedTuple):
    text: str
    authors: list[int]


def write(patches: Sequence[CellPatch], shared: Module, workspace: Workspace, *, is_on_path: bool) -> FixCell:
    imports = {line for patch in patches for line in patch.imports}
    helpers = {name: text for patch in patches for name, text in patch.helpers.items()}

    def use(name: str) -> str:
        line, spelled = workspace.spelling(name)
        imports.add(line)
        return spelled

    entries = shared.select(name for patch in patches for name in patch.needs)
    needy = [number for number, patch in enumerate(patches) if patch.needs]
    blocks = []
    if entries:
        file = f'{use("pathlib")}.Path("{shared.name}.py")'
        lines = [
            f"# Other processes import these from {shared.name}.py. It is written once: later edits belong there.",
            f"if not {file}.exists():",
            f'    {file}.write_text({_quoted(module.text(entries))}, encoding="utf-8")',
            *([] if is_on_path else [f"{use('sys')}.path.append({use('os')}.getcwd())"]),
            f"{use('importlib')}.invalidate_caches()",
            f"import {shared.name}",
        ]
        if any(entry.kind == "sent" for entry in entries.values()):
            lines += [
                "# The globals that they use travel with them, as they are when they are sent.",
                f"{shared.name}._notebook = globals()",
                f"{use('cloudpickle')}.register_pickle_by_value({shared.name})",
            ]
        blocks.append(_Block("\n".join(lines), needy))
        live = {name: entry.live for name, entry in entries.items() if entry.live}
        for patch in reversed(patches):
            live |= {
                name: value for name, value in patch.published.items() if name not in live or not entries[name].live
            }
        publish, sources = workspace.helper("publish")
        helpers |= sources if live else {}
        if early := {name: value for name, value in live.items() if entries[name].live}:
            blocks.append(_Block("\n".join(f"{publish}({shared.name}, {n!r}, {v})" for n, v in early.items()), needy))
        patches = [_with_publishing(patch, publish, shared.name, set(early)) for patch in patches]
    blocks += _statements(patches, workspace)
    head = [_Block(text + "\n", []) for text in ("\n".join(sorted(imports)), *helpers.values()) if text]
    joined = [(line, block.authors) for block in (*head, *blocks) for line in (*block.text.split("\n"), "")]
    return FixCell("\n".join(line for line, _ in joined).rstrip("\n") + "\n", [authors for _, authors in joined])


def _with_publishing(patch: CellPatch, publish: str, name: str, done: set[str]) -> CellPatch:
    lines = [f"{publish}({name}, {key!r}, {value})" for key, value in patch.published.items() if key not in done]
    done.update(patch.published)
    return CellPatch(patch.comment or "The same code, under a name that can be imported.", lines + patch.lines)


def _quoted(source: str) -> str:
    for quote in ("'''", '"""'):
        if quote not in source and "\r" not in source:
            return f"r{quote}\n{source}{quote}" if "\\" in source else f"{quote}\\\n{source}{quote}"
    return "(\n" + "".join(f"        {line!r}\n" for line in source.splitlines(keepends=True)) + "    )"


def _statements(patches: Sequence[CellPatch], workspace: Workspace) -> Iterator[_Block]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for number, patch in enumerate(patches):
        if patch.lines:
            alike.setdefault(tuple(patch.lines), []).append(number)
    for text, group in itertools.groupby(alike.items(), lambda item: patches[item[1][0]].comment):
        listed = [("\n".join(lines), numbers) for lines, numbers in group]
        lines = [comment(text)]
        for _, same in itertools.groupby(listed, lambda item: _KEY.sub("", item[0])):
            lines += _fold([statements for statements, _ in same], workspace)
        yield _Block("\n".join(lines), [number for _, numbers in listed for number in numbers])


def comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in textwrap.wrap(" ".join(text.split()), _WIDTH, break_long_words=False))


def _fold(statements: list[str], workspace: Workspace) -> list[str]:
    if len(statements) <= _FEW or re.search(r"\blambda (?!it: )", statements[0]):
        return statements
    columns = list(zip(*map(_KEY.findall, statements), strict=True))
    varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
    names = [workspace.variable(f"key{number + 1}" if varying[1:] else "key") for number in range(len(varying))]
    spellings = iter(names[varying.index(column)] if column in varying else column[0] for column in columns)
    body = _KEY.sub(lambda _: next(spellings), statements[0])
    if varying == [tuple(map(str, range(len(statements))))]:
        keys = f"range({len(statements)})"
    else:
        rows = (", ".join(row) if len(row) == 1 else f"({', '.join(row)})" for row in zip(*varying, strict=True))
        keys = f"[{', '.join(rows)}]"
    return [f"for {', '.join(names)} in {keys}:", textwrap.indent(body, "    ")]
