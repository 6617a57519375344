"""Tells a secret from a public value by the name that it is given, and by its looks."""

import functools
import itertools
import os
import re

# These match a name's words, in lower case and with spaces between them.
_SECRET = re.compile(
    r"\b(?:\w*(?:passw(?:or)?d|secret)s?|pass ?phrases?|passcodes?|pwd|creds|credentials?|authorization|cookies?"
    r"|(?:api|access|account|app|auth|priv|private|service|client|db|database|license|master|signing|encryption"
    r"|subscription) ?(?:key|token)s?"
    r"|(?:bearer|refresh|bot|hf|hub|github|slack) ?tokens?"
    r"|(?:db|database|key|smtp|mail|email|user|admin|root|ftp|ssh|proxy|redis|mysql|pg) ?(?:pass|pw))\b|^(?:pw|pass)$"
)
_MAYBE_SECRET = re.compile(r"(?:token|key)s?$|\b(?:pass|pw|pat|auth)$")
_HOLDER = re.compile(
    r"\b(?:pass|pw|passw(?:or)?ds?|secrets|creds|credentials?|cookies|(?:api|access) ?(?:key|token)s)$"
)
_ABOUT_ONE = re.compile(
    r"\b(?:file|filename|path|name|dir|stdin|env|var|field|prompt|url|uri|endpoint|type|mode|method|re|regex|pattern"
    r"|format|template|prefix|message|msg|error|help|label|description|length|size|user|username|host|port|region)s?$"
)
_OF_TRAINING = re.compile(
    r"\b(?:monitor|metric|sort|label|input|output|text|image|target|loss|state|split|column|feature"
    r"|[eb]os|pad|unk|sep|cls|mask|start|end|stop|special) ?(?:token|key)s?$"
)
_PUBLIC = re.compile(
    r"\b(?:rev|revision|commit|sha|md|hash|hashe|checksum|digest|fingerprint|etag|ref|branch|version|model|repo"
    r"|dataset|checkpoint|ckpt|tokenizer|run|experiment)(?: ?sum| id| name| prefix| name or path)?s?$"
)
_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|on|off|null|none|~|\?\?\?|-?\d{1,3}|-?\d*\.\d+")
_STANDS_FOR_ONE = re.compile(
    r"<[\w -]+>|\{[\w.\[\]'\"]*\}|\{\{.*\}\}|\$\{.*|\$\(.*|\$[A-Z]+(?:_[A-Z\d]+)*|%(?:\(\w+\))?s|\W*|None|[xX]+"
)
_SCHEME = re.compile(r"(?i)^(?:basic|bearer|token|digest|api-?key|key|bot)(?: +|$)")
_FILE = re.compile(r"[\w./~-]+\.(?:json|ya?ml|toml|ini|cfg|txt|pem|key|env|py|pt|csv)|\w+://[^@]*")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def is_secret(name: str, value: str, *, is_sure: bool = True) -> bool:
    """Unless the value `is_sure` to be what the name means, it must also look like a password."""
    words = _words(name)
    if _ABOUT_ONE.search(words) or not (found := _SECRET.search(words) or _MAYBE_SECRET.search(words)):
        return False
    if (
        stands_for_one(value)
        or _NO_VALUE.fullmatch(value)
        or _SCHEME.match(value)
        or is_path(value)
        or _is_a_name(value, words)
    ):
        return False
    if found.re is _SECRET or (name == "TOKEN" and value.isalnum()):
        return (is_sure and (found.end() == len(words) or " " not in value)) or looks_like_a_password(value)
    if _OF_TRAINING.search(words) or not _looks_random(value) or is_an_alphabet(value):
        return False
    return not (is_words(value) and ("key" in words or not is_sure))


def is_secret_setting(name: str, value: str) -> bool:
    """In a configuration a bare word is a value, where in code it would name a variable."""
    if value.isdecimal() and not holds_secrets(name):
        return False
    return is_secret("password" if holds_secrets(name) else name, value)


def without_scheme(value: str) -> str:
    """What is secret in a header's `Bearer abc`."""
    return _SCHEME.sub("", value)


def names_a_secret(name: str) -> bool:
    return bool(_SECRET.search(_words(name))) and not describes(name)


def describes(name: str) -> bool:
    """As `password_file` or `user` does, beside a secret."""
    return bool(_ABOUT_ONE.search(_words(name)))


def holds_secrets(name: str) -> bool:
    """Whatever stands below this name is one."""
    return bool(_HOLDER.search(_words(name)))


def is_public(name: str) -> bool:
    """A value under this name may look random, and the code needs it as it is."""
    return bool(_PUBLIC.search(_words(name))) and not _SECRET.search(_words(name))


def stands_for_one(value: str) -> bool:
    """A variable, a template's field or a placeholder."""
    return bool(_STANDS_FOR_ONE.fullmatch(value)) and not (len(set(value)) > 4 and not re.search(r"\w", value))


def is_words(value: str) -> bool:
    """As in `Qwen/Qwen2.5-0.5B` or `val_acc_top1`. Random text changes between cases and digits twice as often."""
    pieces = re.findall(r"[A-Za-z\d]+", value)
    if (
        (len(pieces) < 2 and not (value.isalpha() and value != value.lower()))
        or re.fullmatch(r"[\da-fA-F-]+", value)
        or not re.fullmatch(r"(?a)[\w./@:-]+", value)
    ):
        return False
    runs = _RUN.findall(value)
    letters = sum(map(len, pieces))
    in_words = sum(len(run) for run in runs if len(run) > 2 and re.search(r"(?i)[aeiouy]", run))
    return len(runs) - len(pieces) <= letters * (0.3 if in_words > 0.6 * letters else 0.15) + 1 - letters / 40


def is_an_alphabet(value: str) -> bool:
    return sum(ord(after) - ord(before) == 1 for before, after in itertools.pairwise(value)) > 0.8 * len(value)


def is_jumbled(value: str) -> bool:
    """A key that is too short to have the entropy that detect-secrets asks for."""
    is_mixed = all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d")) and len(set(value)) >= 16
    return (
        is_mixed
        and len(value) >= 20
        and len(_RUN.findall(value)) - len(re.findall(r"[-_/]", value)) >= 0.4 * len(value)
    )


def looks_like_a_password(value: str) -> bool:
    is_mixed = re.search(r"[A-Za-z]", value) and re.search(r"[\d!@#$^&*]", value)
    return bool(is_mixed and re.fullmatch(r"[^\s(){}\[\]<>\\|]{7,}", value)) and not is_words(value)


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(run.lower() for run in _RUN.findall(name) if not run.isdigit())


def _is_a_name(value: str, words: str) -> bool:
    """`API_KEY = "api_key"` and `secret = "HF_TOKEN"` say where a secret is kept."""
    if not re.fullmatch(r"\$?[A-Za-z_-]+", value):
        return False
    own = _words(value)
    is_variable = value[0] == "$" or (value.isupper() and "_" in value)
    return own in words or bool(_SECRET.fullmatch(own) or (is_variable and (_SECRET.search(own) or "key" in own)))


def is_path(value: str) -> bool:
    if top := re.match(r"(?:~|\.\.?|/[\w.-]+)(?:/|$)", value):
        return os.path.isdir(os.path.expanduser(top[0])) or (top[0][-1] == "/" and is_words(value))
    return bool(_FILE.fullmatch(value))


def _looks_random(value: str) -> bool:
    is_word = re.fullmatch(r"[\w.+/=~:!@#$%^&*-]{8,}", value) and not re.fullmatch(r"[\w.]+\.(weight|bias)", value)
    has_digits = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return bool(is_word) and (has_digits or (len(value) >= 20 and not is_words(value)))
