"""Replaces the secrets of a configuration file, where a value needs no quotes and may stand apart from its name."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import yaml

from ddp_notebook._reproduce import labels

# A section, or a setting of TOML, INI or a shell, also one that is commented out.
_LINE = re.compile(
    r"""^(?P<indent>[ \t]*)(?:\[+(?P<section>[^\]\n]+)\]+[ \t]*$"""
    r"""|(?P<comment>[#;]+ *)?["']?(?P<name>\w[\w. -]{0,99})["']? *[=:][ \t]*"""
    r"""(?P<value>"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}"""
    r"""|\[[^\]]{0,4000}\]|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|.*(?:\n(?P=indent)[ \t]+\S.*)*))""",
    re.MULTILINE,
)
_QUOTED = re.compile(r"""("{3}|'{3}|["'])((?:\\.|.)*?)\1""", re.DOTALL)
_REFERENCE = re.compile(r"\$[A-Z_]+|%\(\w+\)s|\$\{[^,]*?(?:(?:,|:-) *(?P<default>[^}]*))?\}")


class _Setting(NamedTuple):
    names: tuple[str, ...]  # its own, and those of what holds it
    text: str
    start: int
    end: int
    quote: str


def redact(path: str, text: str, conceal: Callable[[str, str], str]) -> str:
    """`conceal` gives the placeholder for a name's value. All else stays as it is, so the file still parses."""
    in_tree = _in_tree(text) if path.lower().endswith((".yaml", ".yml", ".json")) else None
    values = [*(in_tree or ()), *_in_lines(text, only_comments=in_tree is not None)]
    pieces, done = [], 0
    for value in sorted(values, key=lambda value: value.start):
        reference = _REFERENCE.fullmatch(value.text)
        secret = (reference["default"] or "") if reference else value.text
        name = next((name for name in value.names if labels.is_secret_setting(name, secret)), None)
        if name is not None and value.start >= done:
            written, placeholder = text[value.start : value.end], conceal(name, secret)
            whole = f"{value.quote}{placeholder}{value.quote}"
            pieces += [text[done : value.start], placeholder.join(written.rsplit(secret, 1)) if reference else whole]
            done = value.end
    return "".join(pieces) + text[done:]


def _in_tree(text: str) -> list[_Setting] | None:
    """YAML's parser reads JSON too, but for its tabs. None for a file that it cannot read, such as a template."""
    spaced, found, seen = text.replace("\t", " "), list[_Setting](), set[object]()

    def walk(node: yaml.Node, names: tuple[str, ...]) -> None:
        if (visit := (id(node), names[:1], any(map(labels.holds_secrets, names)))) in seen:  # through an alias
            return
        seen.add(visit)
        if isinstance(node, yaml.MappingNode):
            entries = [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
            called = [value.value for key, value in entries if key == "name" and isinstance(value, yaml.ScalarNode)]
            for key, value in entries:
                walk(value, (called[0] if key == "value" and called else key, *filter(labels.holds_secrets, names)))
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                walk(item, names)
        elif isinstance(node, yaml.ScalarNode) and (start := starts.get(node.end_mark.index)) is not None:
            end = start + len(text[start : node.end_mark.index].rstrip())
            if not node.style and (pair := re.fullmatch(r"([A-Z_]+)=(.+)", node.value)):
                found.append(_Setting((pair[1],), pair[2], start + pair.start(2), end, ""))
            found.append(_Setting(names, node.value.strip(), start, end, '"'))

    try:
        # A node's own span takes in its anchor and its tag.
        scalars = (token for token in yaml.scan(spaced, yaml.SafeLoader) if isinstance(token, yaml.ScalarToken))
        starts = {token.end_mark.index: token.start_mark.index for token in scalars}
        for document in list(yaml.compose_all(spaced, yaml.SafeLoader)):
            walk(document, ())
    except (yaml.YAMLError, RecursionError):
        return None
    return found


def _in_lines(text: str, *, only_comments: bool) -> Iterator[_Setting]:
    sections: tuple[str, ...] = ()
    position = 0
    while line := _LINE.search(text, position):
        position = line.end("name") if line["name"] else line.end()
        if line["section"]:
            sections = tuple(filter(labels.holds_secrets, [line["section"]]))
        elif line["comment"] or not only_comments:
            names, (start, end) = (line["name"].strip(), *sections), line.span("value")
            if line["value"].startswith(("[", '"', "'")) and (strings := list(_QUOTED.finditer(text, start, end))):
                yield from (_Setting(names, each[2].strip(), *each.span(), '"') for each in strings)
            else:
                yield _Setting(names, line["value"].strip(), start, end, "")
