"""Replaces secrets and home folders with placeholders. Nothing here uses the network."""

import collections
import json
import keyword
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ddp_notebook._reproduce import bindings, labels, patterns
from ddp_notebook._reproduce.bindings import Code, Label, Literal
from ddp_notebook._reproduce.patterns import Secret

HOME = "<HOME>"
_HOMES = r"(?<![\w.])/(?:home|Users)/[\w.@-]+|\b[A-Za-z]:(?:\\+|/)Users(?:\\+|/)[\w.@-]+"
_PLACEHOLDER = re.compile(rf"<SECRET_\d+>|{HOME}")
_SHOWN = 160  # characters of a redacted line
_FRAGMENT = 4  # this much of a secret, where a display cut it short, is still a leak
_MOST_FLOWS = 3  # variables and parameters that a value is followed through


class Scrubber:
    """It first learns secrets from everything at hand, so that one which code names is also found bare in a log."""

    def __init__(self) -> None:
        self._secrets: dict[str, Secret] = {}
        self._spellings: dict[str, str] = {}  # the secret that each stands for
        self._leads: dict[str, set[str]] = collections.defaultdict(set)  # the texts that a secret has stood behind
        self._public: set[str] = set()
        self._words = set(keyword.kwlist)  # that the code spells outside its strings
        self._literals: list[tuple[Code, Literal]] = []
        self._flows: dict[str, set[Label]] = collections.defaultdict(set)
        self._numbers: dict[str, int] = {}  # of the placeholders
        self._homes_replaced = False
        self._learned: set[tuple[str, bool]] = set()
        home = os.path.expanduser("~").rstrip("/\\")
        self._homes = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w.-])|{_HOMES}" if home else _HOMES)

    def learn(self, code: Iterable[str] = (), prose: Iterable[str] = ()) -> None:
        """`code` that is no Python is read as prose is."""
        for text in code:
            if (text, True) not in self._learned:
                self._learned.add((text, True))
                if parsed := bindings.read(text):
                    self._words |= parsed.words
                    self._learn_code(parsed)
                else:
                    self._learn_text(text)
        for text in prose:
            self._learn_text(text)
        self._judge_literals()

    def learn_named(self, values: Iterable[tuple[str, object]]) -> None:
        """Variables and attributes, whose values may have come from a prompt or a file."""
        for name, value in values:
            if type(value) is str:
                self._judge(value, [Label(name)])

    def conceal(self, name: str, value: str) -> str:
        """The placeholder for a secret that the caller will replace itself. It is also looked for elsewhere."""
        self._add(found := Secret(patterns.value_of(name), value))
        self._secrets.setdefault(value, found)
        return self._placeholder(value)

    def scrub(self, text: str) -> str:
        is_cut = "..." in text or "…" in text
        present = [
            spelling
            for spelling, secret in self._spellings.items()
            if (spelling in text or (is_cut and (spelling[:_FRAGMENT] in text or spelling[-_FRAGMENT:] in text)))
            and not self._is_public(secret)
        ]
        present.sort(key=len, reverse=True)
        if present:
            text = re.sub(
                "|".join([_PLACEHOLDER.pattern, *(f"({self._pattern(spelling, is_cut)})" for spelling in present)]),
                lambda m: self._placeholder(self._spellings[present[m.lastindex - 1]]) if m.lastindex else m[0],
                text,
            )
        text, count = self._homes.subn(HOME, text)
        self._homes_replaced |= count > 0
        return text

    def scrub_code(self, text: str) -> str:
        code = bindings.read(text)
        return code.changed(self.scrub) if code else self.scrub(text)

    def replaced(self) -> list[tuple[str, str]]:
        """Each placeholder that was used, with the kind of thing it stands for."""
        secrets = [(self._placeholder(secret), self._secrets[secret].kind) for secret in self._numbers]
        return secrets + [(HOME, "Home folder")] * self._homes_replaced

    def _placeholder(self, secret: str) -> str:
        return f"<SECRET_{self._numbers.setdefault(secret, len(self._numbers) + 1)}>"

    def _is_public(self, secret: str) -> bool:
        return self._secrets[secret].is_guessed and any(secret in value for value in self._public)

    def _add(self, found: Secret) -> None:
        secret = found.value
        if len(secret) < 3 or labels.stands_for_one(secret) or "{}" in secret or _PLACEHOLDER.search(secret):
            return
        is_bare = found.lead[-1:] not in "\"'" and (secret[0] == "$" or found.is_named)
        if is_bare and secret.lstrip("$").partition(".")[0] in self._words:
            return  # `password=word` in a traceback or a comment names a variable
        if secret not in self._secrets or (self._secrets[secret].is_guessed and not found.is_guessed):
            self._secrets[secret] = found
        self._leads[secret].add(found.lead)
        rows = [row.strip() for row in secret.splitlines() if len(row.strip()) > 2]
        escaped = [repr(secret)[1:-1], repr(f'"{secret}')[2:-1], json.dumps(secret)[1:-1]]
        quoted = [quote(secret, safe="", errors="replace") for quote in (urllib.parse.quote, urllib.parse.quote_plus)]
        for spelling in (secret, *rows, *escaped, *quoted):
            self._spellings.setdefault(spelling, secret)

    def _learn_text(self, text: str) -> None:
        if len(text) > 5 and (text, False) not in self._learned:
            self._learned.add((text, False))
            for found in patterns.secrets(text):
                self._add(found)
            for code in bindings.read_parts(text):
                self._learn_code(code)

    def _learn_code(self, code: Code) -> None:
        for name, label in code.flows:
            self._flows[name].add(label)
        self._literals += [(code, literal) for literal in code.literals if len(literal.value) > 2]
        for text in (*(literal.value for literal in code.literals), *code.commands, *code.comments):
            self._learn_text(text)

    def _judge_literals(self) -> None:
        """Once all has been read, since a later statement may show what a value is for."""
        values = collections.defaultdict(set)
        for _, literal in self._literals:
            for label in literal.labels:
                values[label.name].add(literal.value)
        for _, literal in self._literals:
            found, newest = dict.fromkeys(literal.labels), list(literal.labels)
            for _ in range(_MOST_FLOWS):
                # Scopes are not told apart, so a variable that has several values may be several variables.
                newest = [
                    Label(to.name, to.is_sure and by.is_sure and (len(values[by.name]) < 2 or "#" in by.name))
                    for by in newest
                    for to in sorted(self._flows.get(by.name, ()))
                    if not (by.is_outer or to.is_outer or to in found)
                ]
                newest = [label for label in dict.fromkeys(newest) if label not in found]
                found |= dict.fromkeys(newest)
            self._judge(literal.value, [label for label in found if "#" not in label.name], is_number=literal.is_number)
        for code, literal in self._literals:
            for secret in self._secrets:
                if secret in literal.value and not any(secret in part for part in code.written(literal)):
                    self._spellings |= {part: secret for part in code.written(literal) if part not in self._spellings}

    def _judge(self, value: str, names: list[Label], *, is_number: bool = False) -> None:
        is_described = any(labels.describes(label.name) for label in names[:1])
        for name, is_sure, is_outer in names:
            if is_outer and not labels.holds_secrets(name):
                is_sure = False
            if is_number:
                if is_sure and len(value) > bindings.SHORT_NUMBER and labels.holds_secrets(name):
                    self._add(Secret(patterns.value_of(name), value))
            elif labels.is_public(name):
                self._public.add(value)
            elif not (is_outer and is_described):
                parts = value.split("{}")
                for part in map(labels.without_scheme, parts):
                    if labels.is_secret(name, part, is_sure=is_sure and len(parts) == 1):
                        self._add(Secret(patterns.value_of(name), part))

    def _pattern(self, spelling: str, is_cut: bool) -> str:
        """Also where a display cut it short. A word that the code needs as a name goes only where it is a value."""
        whole, leads = re.escape(spelling), self._leads[self._spellings[spelling]]
        behind = "".join(rf"|(?<={re.escape(lead)}){whole}" for lead in leads if lead)
        if spelling in self._words or len(spelling) < 3:
            return rf"""(?<![^"']){whole}(?![^"'])|(?<=: ){whole}(?=\s*$|\n){behind}"""
        if len(spelling) < 6 or spelling.isalpha() or spelling.isdecimal() or any(spelling in w for w in self._words):
            whole = rf"(?:(?<!\w)(?<!\d\.)|(?<=\\[nt])){whole}(?!\w|://){behind}"
        lengths = range(min(len(spelling) - 1, 200), _FRAGMENT - 1, -1)
        starts = "|".join(re.escape(spelling[:length]) for length in lengths)
        ends = "|".join(re.escape(spelling[-length:]) for length in lengths)
        return rf"{whole}|(?:{starts})(?=\.\.\.|…)|(?:(?<=\.\.\.)|(?<=…))(?:{ends})" if lengths and is_cut else whole


def redacted_lines(code: Iterable[str], prose: Iterable[str]) -> list[str]:
    """Each line of `code` that holds a placeholder, and a line of `prose` for a placeholder that the code lacks."""
    shown: dict[str, None] = {}
    for texts, is_code in ((code, True), (prose, False)):
        for line in (line.strip() for text in texts for line in text.splitlines()):
            for match in _PLACEHOLDER.finditer(line):
                if is_code or not any(match[0] in other for other in shown):
                    start = 0 if len(line) <= _SHOWN else max(match.start() - _SHOWN // 2, 0)
                    shown["…" * bool(start) + line[start : start + _SHOWN] + "…" * (len(line) > start + _SHOWN)] = None
    return list(shown)


def strings_in(data: Any) -> Iterator[str]:
    """The texts in a JSON value."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, (list, Mapping)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from strings_in(item)
