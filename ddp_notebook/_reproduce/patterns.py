"""Finds secrets in plain text, such as a string, a comment or a log: by their form, their place or the words before."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ddp_notebook._reproduce import labels

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----END |\Z)", re.DOTALL)
_NOT_USED = ("Public IP (ipv4)", "Private Key", "Basic Auth Credentials", "Secret Keyword")  # no secret, or done here
_LONGEST_LINE = 2_000  # the detectors' patterns backtrack, so longer lines are read in overlapping pieces
_QUOTED = r"""[rbf]?(?P<quote>["'])(?P<value>(?:\\.|[^\\])+?)(?P=quote)"""
_WORD = r"""(?P<value>[^\s"'`\\]+)"""
_NAMED = [
    re.compile(pattern)
    for pattern in (
        rf"""(?<![\w-])(?P<name>[\w-]+)["']?\]?\s*[=:]\s*{_QUOTED}""",
        rf"""(?<![\w-])--(?P<name>[\w-]+) +{_QUOTED}""",
        rf"""(?<![\w-])--(?P<name>[\w-]+)(?:=| +)(?!-){_WORD}""",
        r"""(?<![\w?&(-])(?P<name>[\w-]+)=(?![rbf]["'])(?P<value>\{[^}]*\}|[^\s"';&\\(\[]+)(?<![,)])(?![^\s"';&\\])""",
        r"""(?<![\w-])(?P<name>[\w-]+)(?:: +| += +)(?P<value>[^\s"'\\(\[,]{4,})(?<![.:])(?:["']|\s*$)""",
    )
]
_PLACED = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        # What machine learning uses and detect-secrets 1.5 does not know.
        ("Hugging Face token", r"\b(?P<value>hf_[A-Za-z0-9]{20,})"),
        ("API key", r"\b(?P<value>sk-[\w-]{20,}|AIza[\w-]{35}|github_pat_\w{22,}|wandb_v1_\w{20,})"),
        ("Bearer token", r"\bBearer\s+(?P<value>(?![a-z]+\b)[\w.~+/=-]{12,})"),
        ("Password in a URL", r"""://[^\s:/@"']*:(?!\d+/)(?P<value>(?:[^\s"'@]|@(?=[^\s"'/]*@))+)@"""),
        ("Password in a URL", r"""(?:\bthin:\w+/|\w:(?=[^\s"']+@(?:tcp|unix)\())(?P<value>[^\s"'@]+)@"""),
        ("Token in a URL", r"://(?P<value>(?=[a-zA-Z_-]*\d)[\w-]{16,}):?@"),
        ("Token in a URL", r"/(?:api/webhooks/\d+/|hooks?/)(?P<value>(?=[a-zA-Z_-]*\d)[\w-]{16,})"),
        (
            "Token in a URL",
            r"(?i)[?&](?:[\w-]*(?:token|signature|credential|secret|password|api_?key|accesskeyid)|sig|auth|pwd|pass"
            r"""|(?:key|code)(?==[\w%-]{12}))=(?P<value>[^\s"'&#\\]+)""",
        ),
        ("Password in a command", rf"""(?<![\w-])(?:-u|--user)[= ]+["']?[\w.@-]*[a-zA-Z][\w.@-]*:(?!//){_WORD}"""),
        (
            "Password in a command",
            rf"""\b(?:(?:sshpass|mysql\w*|docker +login)\b.*? -p|redis-cli\b.*? -a|wandb +login (?=\S*\d))"""
            rf""" *["']?(?!-){_WORD}""",
        ),
        (
            "Authorization header",
            rf"""(?i)\bauthorization["']?\s*[:=]\s*["']?(?:basic|bearer|token|digest|api-?key|key|bot) +{_WORD}""",
        ),
    )
]
_ALONE = re.compile(r"""(?<![^\s"'`=:,(\[])[\w+/-]{16,}=*(?![^\s"'`,;.)\]]|\.\w)""")
_LOOKED_BACK = 3  # words before a value, in which its name may stand


class Secret(NamedTuple):
    kind: str
    value: str
    lead: str = ""  # the text just before it
    is_guessed: bool = False  # it only looks random
    is_named: bool = False  # as a variable may be too


def secrets(text: str) -> Iterator[Secret]:
    for block in _PRIVATE_KEY.findall(text):
        yield from (Secret("Private key", row) for row in re.findall(r"[A-Za-z0-9+/=]{16,}", block.replace("\\n", " ")))
    for line in text.splitlines():
        for start in range(0, len(line), _LONGEST_LINE // 2):
            yield from _in_line(line[start : start + _LONGEST_LINE])


def value_of(name: str) -> str:
    return f"Value of {name.lstrip('-')}" if re.fullmatch(r"[\w-]+", name) else "Named value"


def _in_line(line: str) -> Iterator[Secret]:
    for kind, pattern in _PLACED:
        yield from (Secret(kind, match["value"], _lead(match)) for match in pattern.finditer(line))
    for detector in _detectors() if re.search(r"[\w+/-]{10}", line) and re.search(r"\d|\w{20}", line) else ():
        if hasattr(detector, "denylist"):
            yield from (Secret(detector.secret_type, value) for value in _detected(detector, line))
    for match in (match for pattern in _NAMED for match in pattern.finditer(line)):
        if labels.is_secret(match["name"], match["value"]):
            yield Secret(value_of(match["name"]), match["value"], _lead(match), is_named=True)
    words = [word.strip(",;.:()*") for word in re.split(r"""[\s="'`]+|:\s""", line)]
    for index, word in enumerate(words):  # `the password for staging is ...`
        if labels.looks_like_a_password(word):
            before = [each for each in words[max(index - _LOOKED_BACK - 1, 0) : index] if each.isidentifier()]
            before = ["password" if each.lower() == "login" else each for each in before]
            for name in (*before, *map("_".join, itertools.pairwise(before))):
                if labels.is_secret(name, word, is_sure=False) and (labels.names_a_secret(name) or len(word) >= 12):
                    yield Secret(value_of(name), word)
    for match in _ALONE.finditer(line):
        if not any(map(labels.is_public, re.findall(r"\w+", line[: match.start()])[-_LOOKED_BACK:])):
            yield from (Secret(kind, match[0], is_guessed=True) for kind in _random_kinds(match[0]))


def _lead(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start("value")]


@functools.cache
def _detectors() -> list[Any]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    kinds: Any = get_mapping_from_secret_type_to_class()
    return [kind() for name, kind in kinds.items() if name not in _NOT_USED]


def _detected(detector: Any, line: str) -> Iterator[str]:
    """Only the patterns are used: a detector's own `analyze_line` may ask the secret's issuer whether it is valid."""
    for match in (match for pattern in detector.denylist for match in pattern.finditer(line)):
        # A group is the secret where the pattern also matches what is around it, and else just a prefix.
        last = match.lastindex or 0
        start, end = match.span(last if last and match.end() - match.end(last) < 2 else 0)
        if core := re.search(r"[^\s\"'=:].*[^\s\"']", line[start:end]):
            rest = re.match(r"[\w.-]*[\w-]|", line[start + core.end() :])
            yield core[0] + (rest[0] if rest else "")


def _random_kinds(word: str) -> Iterator[str]:
    if labels.is_an_alphabet(word) or word.isdigit() or labels.is_words(word) or labels.is_path(word):
        return
    for detector in _detectors():
        is_its_kind = hasattr(detector, "entropy_limit") and set(word) <= set(detector.charset)
        if is_its_kind and detector.calculate_shannon_entropy(word) > detector.entropy_limit:
            yield detector.secret_type
    if labels.is_jumbled(word):
        yield "Random text"
