"""Replaces secrets and home folders with placeholders. Nothing here uses the network."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HOME = "<HOME>"
_HOMES = r"(?<![\w.])/(?:home|Users)/[\w.@-]+|\b[A-Za-z]:(?:\\+|/)Users(?:\\+|/)[\w.@-]+"
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----END |\Z)", re.DOTALL)
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:secrets?|pass(?:word|wd|phrase)|pwd|credentials?|(?:api|access|auth|private|secret)_?(?:key|token))(?:[^a-z]|$)"
)
_MAYBE_SECRET_NAME = re.compile(r"(?i)(?:token|key)s?\W*$")  # `eos_token` and `sort_key` are no secrets
_NAMED_VALUE = re.compile(r"""([\w-]+)["']?\]?(?:\s*:\s*str)?\s*[=:]\s*(?:[rbf]?(["'])(.+?)\2|([\w.+/~-]{8,}))""")
_VARIABLE = re.compile(r"[A-Za-z]+\d?(?:[_.][A-Za-z]+\d?)+_?\d*")
# What machine learning uses and detect-secrets 1.5 does not know.
_MORE_TOKENS = {
    "Hugging Face token": r"\b(hf_[A-Za-z0-9]{20,})",
    "API key": r"\b(sk-[\w-]{20,}|AIza[\w-]{35}|github_pat_\w{22,}|wandb_v1_\w{20,})",
    "Bearer token": r"\bBearer\s+([\w.~+/=-]{12,})",
}
_LONGEST_LINE = 2_000  # the detectors' patterns backtrack, so longer lines are read in overlapping pieces
_FRAGMENT = 10  # this much of a secret's start or end is still a leak


class Scrubber:
    """It first learns secrets from everything at hand, so that one which code names is also found bare in a log."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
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
            if type(value) is str and name not in ("PWD", "OLDPWD") and _is_secret(name, value):
                self._add([value], f"Value of {name}" if name.isidentifier() else "Named value")

    def scrub(self, text: str) -> str:
        for secret in sorted(self._kinds, key=len, reverse=True):
            if secret[:_FRAGMENT] in text or secret[-_FRAGMENT:] in text:
                text = re.sub(_pattern(secret), lambda _, secret=secret: self._placeholder(secret), text)  # type: ignore[misc]
        text, count = self._homes.subn(HOME, text)
        self._homes_replaced |= count > 0
        return text

    def replaced(self) -> list[tuple[str, str]]:
        """Each placeholder that was used, with the kind of thing it stands for."""
        secrets = [(self._placeholder(secret), self._kinds[secret]) for secret in self._numbers]
        return secrets + [(HOME, "Home folder")] * self._homes_replaced

    def _placeholder(self, secret: str) -> str:
        return f"<SECRET_{self._numbers.setdefault(secret, len(self._numbers) + 1)}>"

    def _add(self, secrets: Iterable[str], kind: str) -> None:
        for secret in secrets:
            if len(secret) > 2 and not re.fullmatch(r"<[\w ]+>|\{.*\}|\$\w+|\*+", secret):
                self._kinds.setdefault(secret, kind)

    def _learn_line(self, line: str) -> None:
        for kind, pattern in _MORE_TOKENS.items():
            self._add(re.findall(pattern, line), kind)
        for detector in self._detectors:
            self._add(_detected(detector, line), detector.secret_type)
        for name, _, quoted, bare in _NAMED_VALUE.findall(line):
            if quoted or (_looks_random(bare) and not _VARIABLE.fullmatch(bare)):
                self.learn_named([(name, quoted or bare)])


def strings_in(data: Any) -> Iterator[str]:
    """The texts in a JSON value."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, (list, Mapping)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from strings_in(item)


def _detectors() -> list[Any]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    kinds: Any = get_mapping_from_secret_type_to_class()
    detectors = [kind() for name, kind in kinds.items() if name not in ("Public IP (ipv4)", "Private Key")]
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
    elif hasattr(detector, "entropy_limit"):
        for found in detector.analyze_string(line):
            is_dull = heuristic.is_sequential_string(found) or found.startswith("/") or len(found) < 16
            if not is_dull and detector.calculate_shannon_entropy(found) > detector.entropy_limit:
                yield found
    else:
        yield from (found for found in detector.analyze_string(line) if not heuristic.is_not_alphanumeric_string(found))


def _is_secret(name: str, value: str) -> bool:
    if value.startswith(("/", "~", ".")) or name.lower().endswith(("_file", "_path", "_name", "_dir")):
        return False
    return bool(_SECRET_NAME.search(name)) or (bool(_MAYBE_SECRET_NAME.search(name)) and _looks_random(value))


def _looks_random(value: str) -> bool:
    is_word = re.fullmatch(r"[\w.+/=~:!@#$%^&*-]{8,}", value) and not re.fullmatch(r"[\w.]+\.(weight|bias)", value)
    return bool(is_word) and ((any(map(str.isdigit, value)) and any(map(str.isalpha, value))) or len(value) >= 20)


def _pattern(secret: str) -> str:
    """A long secret also where a display cut it short; a short word only where it stands as a value."""
    whole = re.escape(secret)
    if len(secret) >= 2 * _FRAGMENT:
        starts = (re.escape(secret[:length]) for length in range(min(len(secret), 200), _FRAGMENT - 1, -1))
        ends = (re.escape(secret[-length:]) for length in range(min(len(secret), 200), _FRAGMENT - 1, -1))
        return rf"{whole}|(?:{'|'.join(starts)})(?=\.\.\.|…)|(?:(?<=\.\.\.)|(?<=…))(?:{'|'.join(ends)})"
    if len(secret) >= 6 and not secret.isalpha():
        return whole
    return rf"""(?<=["':]){whole}(?=["'@])|(?<=: ){whole}(?=\s*$|\n)"""
