"""Replaces secrets and home folders with placeholders. Nothing here uses the network."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ddp_notebook._reproduce import labels

HOME = "<HOME>"
_HOMES = r"(?<![\w.])/(?:home|Users)/[\w.@-]+|\b[A-Za-z]:(?:\\+|/)Users(?:\\+|/)[\w.@-]+"
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----END |\Z)", re.DOTALL)
# What machine learning uses and detect-secrets 1.5 does not know.
_MORE_TOKENS = {
    "Hugging Face token": r"\b(hf_[A-Za-z0-9]{20,})",
    "API key": r"\b(sk-[\w-]{20,}|AIza[\w-]{35}|github_pat_\w{22,}|wandb_v1_\w{20,})",
    "Bearer token": r"\bBearer\s+([\w.~+/=-]{12,})",
}
_NOT_USED = ("Public IP (ipv4)", "Private Key", "Basic Auth Credentials")  # no secret, or found whole here
_LONGEST_LINE = 2_000  # the detectors' patterns backtrack, so longer lines are read in overlapping pieces
_PLACEHOLDER = re.compile(rf"<SECRET_\d+>|{HOME}")
_SHOWN = 160  # characters of a redacted line
_FRAGMENT = 10  # this much of a secret's start or end is still a leak


class Scrubber:
    """It first learns secrets from everything at hand, so that one which code names is also found bare in a log."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
        self._leads: dict[str, set[str]] = {}  # by secret, the texts that it has stood behind
        self._guessed: dict[str, str] = {}  # like `_kinds`, for what only looks random
        self._concealed: dict[str, str] = {}  # like `_kinds`, for what was replaced where it stood
        self._public: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._homes_replaced = False
        self._learned: set[str] = set()
        self._detectors = _detectors()
        home = os.path.expanduser("~").rstrip("/\\")
        self._homes = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w.-])|{_HOMES}" if home else _HOMES)

    def learn(self, texts: Iterable[str]) -> None:
        for text in texts:
            for block in _PRIVATE_KEY.findall(text):
                self._add(re.findall(r"[A-Za-z0-9+/=]{16,}", block.replace("\\n", " ")), "Private key")
            for line in text.splitlines():
                for start in range(0, len(line), _LONGEST_LINE // 2):
                    if (piece := line[start : start + _LONGEST_LINE]) not in self._learned:
                        self._learned.add(piece)
                        self._learn_line(piece)

    def learn_named(self, values: Iterable[tuple[str, object]]) -> None:
        """Variables and attributes, whose values may have come from a prompt or a file."""
        for name, value in values:
            if type(value) is str:
                self._learn_value(name, value)

    def conceal(self, name: str, value: str) -> str:
        """The placeholder for a secret that the caller will replace itself. It is also looked for elsewhere."""
        self._concealed[value] = kind = _value_of(name)
        if len(value) > 5:  # a shorter one may well be another setting's value too
            self._add([value], kind)
        return self._placeholder(value)

    def scrub(self, text: str) -> str:
        for secret in sorted({*self._kinds, *self._guessed}, key=len, reverse=True):
            if (secret[:_FRAGMENT] in text or secret[-_FRAGMENT:] in text) and not self._is_public(secret):
                pattern = _pattern(secret, self._leads.get(secret, ()))
                text = re.sub(pattern, lambda _, secret=secret: self._placeholder(secret), text)  # type: ignore[misc]
        text, count = self._homes.subn(HOME, text)
        self._homes_replaced |= count > 0
        return text

    def replaced(self) -> list[tuple[str, str]]:
        """Each placeholder that was used, with the kind of thing it stands for."""
        kinds = self._guessed | self._kinds | self._concealed
        secrets = [(self._placeholder(secret), kinds[secret]) for secret in self._numbers]
        return secrets + [(HOME, "Home folder")] * self._homes_replaced

    def _placeholder(self, secret: str) -> str:
        return f"<SECRET_{self._numbers.setdefault(secret, len(self._numbers) + 1)}>"

    def _is_public(self, secret: str) -> bool:
        return secret not in self._kinds and any(secret in value for value in self._public)

    def _add(self, secrets: Iterable[str], kind: str, lead: str = "") -> None:
        for secret in secrets:
            if len(secret) > 2 and not re.fullmatch(r"<[\w ]+>|\{.*\}|\$[\w{(].*|\*+|%(\(\w+\))?s|None", secret):
                self._kinds.setdefault(secret, kind)
                self._leads.setdefault(secret, set()).add(lead)

    def _learn_value(self, name: str, value: str, lead: str = "") -> None:
        if labels.is_secret(name, value):
            self._add([value], _value_of(name), lead)
        elif labels.is_public(name):
            self._public.add(value)

    def _learn_line(self, line: str) -> None:
        for kind, pattern in _MORE_TOKENS.items():
            self._add(re.findall(pattern, line), kind)
        for kind, match in labels.placed(line):
            self._add([match["value"]], kind, labels.lead(match))
        for detector in self._detectors:
            if hasattr(detector, "entropy_limit"):
                self._guessed |= dict.fromkeys(_random_looking(detector, line), detector.secret_type)
            else:
                self._add(_detected(detector, line), detector.secret_type)
        for name, value, lead in labels.named(line):
            self._learn_value(name, value, lead)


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


def _value_of(name: str) -> str:
    return f"Value of {name}" if re.fullmatch(r"[\w-]+", name) else "Named value"


def _detectors() -> list[Any]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    kinds: Any = get_mapping_from_secret_type_to_class()
    detectors = [kind() for name, kind in kinds.items() if name not in _NOT_USED]
    return sorted(detectors, key=lambda detector: not hasattr(detector, "denylist"))  # the most telling names first


def _detected(detector: Any, line: str) -> Iterator[str]:
    """Only the patterns are used: a detector's own `analyze_line` may ask the secret's issuer whether it is valid."""
    from detect_secrets.filters import heuristic

    if hasattr(detector, "denylist"):
        for match in (match for pattern in detector.denylist for match in pattern.finditer(line)):
            # A group is the secret where the pattern also matches what is around it, and else just a prefix.
            last = match.lastindex or 0
            start, end = match.span(last if last and match.end() - match.end(last) < 2 else 0)
            if core := re.search(r"[^\s\"'=:].*[^\s\"']", line[start:end]):
                rest = re.match(r"[\w.-]*[\w-]|", line[start + core.end() :])
                yield core[0] + (rest[0] if rest else "")
    else:
        yield from (found for found in detector.analyze_string(line) if not heuristic.is_not_alphanumeric_string(found))


def _random_looking(detector: Any, line: str) -> Iterator[str]:
    from detect_secrets.filters import heuristic

    for found in detector.analyze_string(line):
        is_dull = heuristic.is_sequential_string(found) or found.startswith("/") or labels.is_words(found)
        if len(found) >= 16 and not is_dull and detector.calculate_shannon_entropy(found) > detector.entropy_limit:
            yield found


def _pattern(secret: str, leads: Iterable[str]) -> str:
    """A long secret also where a display cut it short; a short word only where it stands as a value."""
    whole = re.escape(secret)
    if len(secret) >= 2 * _FRAGMENT:
        starts = (re.escape(secret[:length]) for length in range(min(len(secret), 200), _FRAGMENT - 1, -1))
        ends = (re.escape(secret[-length:]) for length in range(min(len(secret), 200), _FRAGMENT - 1, -1))
        return rf"{whole}|(?:{'|'.join(starts)})(?=\.\.\.|…)|(?:(?<=\.\.\.)|(?<=…))(?:{'|'.join(ends)})"
    if len(secret) >= 6 and not secret.isalpha():
        return whole
    behind = [rf"(?<={re.escape(lead)}){whole}" for lead in leads if lead]
    return "|".join([rf"""(?<=["':]){whole}(?=["'@])|(?<=: ){whole}(?=\s*$|\n)""", *behind])
