"""Tells a secret from a public name by what stands next to it: its label, or its place in a URL or command."""

import re
from collections.abc import Iterator

_SECRET_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:secrets?|passphrase|pwd|credentials?|authorization|cookies?"
    r"|(?:api|access|account|auth|private|secret|license|master|signing|encryption)[_-]?(?:key|token))(?:[^a-z]|$)"
    r"|(?:passw(?:or)?d|secret)(?:[^a-z]|$)|(?:db|smtp|mail|user|admin|ftp|proxy|redis|mysql|pg)[_-]?(?:pass|pw)$"
)
_MAYBE_SECRET_NAME = re.compile(r"(?i)(?:token|key)s?\W*$")
_TRAINING_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:monitor|metric|sort|label|input|output|text|image|target|loss|state|split|column|feature"
    r"|[eb]os|pad|unk|sep|cls|mask|start|end|stop|special)[_-]?(?:token|key)s?$"
)
_PUBLIC_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:rev|revision|commit|sha\d*|md5|hash|checksum|digest|fingerprint|etag|ref|branch|version"
    r"|model|repo|dataset|checkpoint|ckpt|tokenizer|run|experiment)(?:sum|_?(?:id|name|prefix|name_or_path))?$"
)
_SECRETS_NAME = re.compile(
    r"(?i)(?:^|[^a-z])(?:pass|pw|passw(?:or)?ds?|secrets|credentials?|(?:api|access)[_ -]?keys?)$"
)
_NO_VALUE = re.compile(r"(?i)|true|false|yes|no|on|off|null|none|~|\?\?\?|-?\d{1,3}|-?\d*\.\d+|<SECRET_\d+>")
_ABOUT_A_SECRET = ("_file", "_path", "_name", "_dir", "-file", "-stdin", "_env", "_var", "_field", "_prompt")

_QUOTED = r"""[rbf]?(?P<quote>["'])(?P<value>(?:\\.|[^\\])+?)(?P=quote)"""
_WORD = r"""(?P<value>[^\s"'\\]+)"""
_ASSIGNED = re.compile(
    r"""([\w-]+)["']?\]?(?:\s*:\s*str)?\s*[=:]\s*(?:[rbf]?(["'])((?:\\.|[^\\])+?)\2|([\w.+/~-]{8,}))"""
)
_VARIABLE = re.compile(r"[A-Za-z]+\d?(?:[_.][A-Za-z]+\d?)+_?\d*")
_NAMED = [
    re.compile(pattern)
    for pattern in (
        rf"""(?:env|get|setdefault|config|header)\(\s*["'](?P<name>[\w-]+)["']\s*(?:,\s*(?:default\s*=)?|\)\s*or)\s*{_QUOTED}""",
        rf"""["']--(?P<name>[\w-]+)["'],(?:[^()]*\bdefault\s*=)?\s*(?!["']-){_QUOTED}""",
        rf"""(?<![\w-])--(?P<name>[\w-]+)(?:=| +){_QUOTED}""",
        rf"""(?<![\w-])--(?P<name>[\w-]+)(?:=| +)(?!-){_WORD}""",
        rf"""(?:^[!%]|\b(?:export|env) +)(?P<name>[A-Z_]+)={_WORD}""",
    )
]
# Outside a string, `password=word` names a variable.
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_IN_A_STRING = re.compile(r"""(?<![\w?&-])(?P<name>[\w-]+)(?:=|: (?=\S+["']$))(?P<value>\{[^}]*\}|[^\s"';&\\]+)""")
_PLACED = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("Password in a URL", r"""://[^\s:/@"']*:(?!\d+/)(?P<value>(?:[^\s"'@]|@(?=[^\s"'/]*@))+)@"""),
        ("Password in a URL", r"""(?:\bthin:\w+/|\w:(?=[^\s"']+@(?:tcp|unix)\())(?P<value>[^\s"'@]+)@"""),
        ("Token in a URL", r"://(?P<value>(?=[a-zA-Z_-]*\d)[\w-]{16,}):?@"),
        ("Token in a URL", r"/(?:api/webhooks/\d+/|hooks?/)(?P<value>(?=[a-zA-Z_-]*\d)[\w-]{16,})"),
        (
            "Token in a URL",
            r"(?i)[?&](?:[\w-]*(?:token|signature|credential|secret|password|api_?key|accesskeyid)|sig|auth|pwd|pass"
            r"""|(?:key|code)(?==[\w%-]{12}))=(?P<value>[^\s"'&#\\]+)""",
        ),
        (
            "Password",
            rf"""(?:(?i:auth|credentials|creds)\w*["']?\s*[=:]\s*[\w.]*[(\[]|Auth\(|\.(?:login|authenticate)\()"""
            rf"""[^,()=]+,\s*{_QUOTED}\s*[)\]]""",
        ),
        (
            "Password in a command",
            rf"""(?<![\w-])(?:-u|--user)(?:["'],\s*|[= ]+)["']?[\w.@-]*[a-zA-Z][\w.@-]*:{_WORD}""",
        ),
        (
            "Password in a command",
            rf"""\b(?:(?:sshpass|mysql\w*|docker\W+login)\b.*?[ "']-p|redis-cli\b.*?[ "']-a|wandb\W+login )"""
            rf"""(?:["'],)? *["']?(?!-){_WORD}""",
        ),
        (
            "Authorization header",
            r"""(?i)\bauthorization["']?\]?\s*[:=,]\s*[bf]?["']?(?:basic|bearer|token|digest|api-?key|key|bot) +"""
            + _WORD,
        ),
    )
]
_SCHEME = re.compile(r"(?i)(?:basic|bearer|token|digest|api-?key|key|bot)(?: .*)?")


def placed(line: str) -> Iterator[tuple[str, re.Match[str]]]:
    """The kind of each secret that only its place gives away, and a match whose group `value` it is."""
    return ((kind, match) for kind, pattern in _PLACED for match in pattern.finditer(line))


def named(line: str) -> Iterator[tuple[str, str, str]]:
    """Each label, its value, and the text just before that value."""
    for name, _, quoted, bare in _ASSIGNED.findall(line):
        if quoted or (_looks_random(bare) and not _VARIABLE.fullmatch(bare)):
            yield name, quoted or bare, ""
    inside = (match for string in _STRING.findall(line) for match in _IN_A_STRING.finditer(string))
    for match in (*(match for pattern in _NAMED for match in pattern.finditer(line)), *inside):
        yield match["name"], match["value"], lead(match)


def lead(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start("value")]


def is_secret(name: str, value: str) -> bool:
    if value.startswith(("/", "~", ".")) or name.lower().endswith(_ABOUT_A_SECRET) or _SCHEME.fullmatch(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not _MAYBE_SECRET_NAME.search(name) or _TRAINING_NAME.search(name):
        return False
    return _looks_random(value) and not ("key" in name.lower() and is_words(value))


def is_secret_setting(name: str, value: str) -> bool:
    """In a configuration a bare word is a value, where in code it would name a variable."""
    if _NO_VALUE.fullmatch(value) or (value.isdecimal() and not holds_secrets(name)):
        return False
    return is_secret("password" if holds_secrets(name) else name, value)


def holds_secrets(name: str) -> bool:
    """Whatever stands below this name is one."""
    return bool(_SECRETS_NAME.search(name))


def is_public(name: str) -> bool:
    """A value under this name may look random, and the code needs it as it is."""
    return bool(_PUBLIC_NAME.search(name)) and not _SECRET_NAME.search(name)


def is_words(value: str) -> bool:
    """As in `Qwen/Qwen2.5-0.5B-Instruct` or `val_acc_top1`. Random text seldom keeps one case for three letters."""
    pieces = re.split(r"[-_./@]+", value)
    word = r"(?:[A-Z]?[a-z]{3,}|[A-Z]{2,})+[A-Z]?\d{0,4}[a-zA-Z]?|[A-Za-z]{1,2}\d{0,3}|(?:\d+x)?\d{1,4}[A-Za-z]{0,2}"
    in_words = sum(len(piece) for piece in pieces if len(piece) <= 20 and re.fullmatch(word, piece))
    return len(pieces) > 1 and in_words >= 0.75 * sum(map(len, pieces))


def _looks_random(value: str) -> bool:
    is_word = re.fullmatch(r"[\w.+/=~:!@#$%^&*-]{8,}", value) and not re.fullmatch(r"[\w.]+\.(weight|bias)", value)
    return bool(is_word) and ((any(map(str.isdigit, value)) and any(map(str.isalpha, value))) or len(value) >= 20)
