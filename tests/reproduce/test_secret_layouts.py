"""Whatever binds a value to a secret's name, and however it is laid out, the value goes and the program stays."""

import ast
import json
import random
import string
import urllib.parse

import pytest

from ddp_notebook._reproduce.scrubbing import Scrubber

# NAME is an identifier, TEXT a name in a string, and VALUE a literal. A line may break at each `|`.
BINDINGS = [
    "NAME = VALUE",
    "NAME: Optional[str] = VALUE",
    "other = self.NAME = VALUE",
    "user, NAME = 'bob', VALUE",
    "(host, (user, NAME)) = (|'db', [|'bob', |VALUE|])",
    "*rest, NAME = 'a', 'b', VALUE",
    "settings['db']['TEXT'] = VALUE",
    "NAME = [|VALUE|]",
    "NAME = []\nNAME.append(|VALUE|)",
    "NAME = given or VALUE",
    "NAME = (|VALUE |if live |else None|)",
    "NAME = VALUE.strip()",
    "NAME = SecretStr(|VALUE|)",
    "NAME = os.environ.get(|'SETTING', |VALUE|)",
    "NAME = lambda: VALUE",
    "use(|(NAME := VALUE)|)",
    "connect(|host='db', |NAME=VALUE|)",
    "settings = {|'host': 'db', |'TEXT': |VALUE|}",
    "settings = [|{'name': 'TEXT', |'value': VALUE}|]",
    "os.getenv(|'TEXT', |VALUE|)",
    "os.getenv(|'TEXT', |default=VALUE|)",
    "use(os.getenv('TEXT') |or VALUE)",
    "os.environ.setdefault(|'TEXT', |VALUE|)",
    "setattr(|settings, |'TEXT', |VALUE|)",
    "parser.set(|'db', |'TEXT', |VALUE|)",
    "parser.add_argument(|'-p', |'--TEXT', |type=str, |help='of (any) user', |default=VALUE|)",
    "flags.DEFINE_string(|'TEXT', |VALUE, |'What to log in with.'|)",
    "run([|'tool', |'--TEXT', |VALUE, |'--fast'|])",
    "@click.option(|'--TEXT', |default=VALUE|)\ndef main(): pass",
    "def connect(|user='bob', |NAME: str = VALUE, |*, |port=1|): pass",
    "def connect(|*, |NAME=VALUE|): pass",
    "def get_NAME():\n    return VALUE",
    "def start(host, NAME): pass\nstart(|'db', |VALUE|)",
    "class Db:\n    def __init__(self, host, NAME): pass\nDb(|'db', |VALUE|)",
    "class Args:\n    NAME: str = field(|default=VALUE|)",
    "class Args:\n    host: str\n    NAME: str\nArgs(|'db', |VALUE|)",
    "mine = VALUE\nconnect(|NAME=mine|)",
    "for NAME in [|VALUE|]: pass",
    "settings = dict([|('host', 'db'), |('TEXT', |VALUE)|])",
    "settings = dict(zip(|['user', 'TEXT'], |['bob', |VALUE]|))",
    "class Args(BaseModel):\n    NAME: str = Field(|VALUE|)",
    "client.set_NAME(|VALUE|)",
]
NAMES = ["password", "db_password", "dbPassword", "API_KEY", "API_KEYS", "client_secret", "HF_TOKEN", "smtp_pass"]
PUBLIC = {
    "model": ["TheBloke/Mixtral-8x7B-Instruct-GPTQ", "HuggingFaceH4/zephyr-7b-beta", "$MODEL", "/data/models/x1"],
    "revision": ["3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01"],
    "teacher": ["TheBloke/Mixtral-8x7B-Instruct-GPTQ", "NousResearch/Nous-Hermes-2-Mixtral-8x7B-DPO"],
    "password_file": ["/run/secrets/db", "keys.txt"],
    "monitor_key": ["val_acc_top1"],
}


def made_up(chance):
    letters = chance.choice([string.ascii_lowercase, string.ascii_letters + string.digits])
    first, second = ("".join(chance.choices(letters, k=chance.randint(5, 12))) for _ in range(2))
    return chance.choice(["", "", "$", "/", ".", "~", "%"]) + "q" + first + chance.choice(["", *"\"'\\@ é#"]) + second


def spelled(chance, value):
    half = len(value) // 2
    return chance.choice(
        [
            repr(value),
            json.dumps(value),
            f'"""{json.dumps(value)[1:-1]}"""',
            f"(|{value[:half]!r} |{value[half:]!r}|)",
            f"({value[:half]!r} |+ {value[half:]!r})",
        ]
    )


def laid_out(chance, form, name, literal):
    text = form.replace("NAME", name).replace("TEXT", name).replace("VALUE", literal)
    first, *rest = text.split("|")
    text = first + "".join(chance.choice(["", " ", "\n  ", "  # why\n"]) + part for part in rest)
    if chance.random() < 0.3:
        text = "if True:\n" + "".join(f"    {line}\n" for line in text.splitlines())
    return text


def shape(code):
    """The program without its strings."""
    return [(type(node), getattr(node, "id", None)) for node in ast.walk(ast.parse(code))]


@pytest.mark.parametrize("form", BINDINGS)
def test_secret_goes_from_the_code_and_from_a_log(form):
    chance = random.Random(form)
    for _ in range(12):
        secret = made_up(chance)
        code = laid_out(chance, form, chance.choice(NAMES), spelled(chance, secret))
        log = f"refused {secret} as {[secret]} or {json.dumps(secret)} at /?q={urllib.parse.quote(secret, safe='')}"
        scrubber = Scrubber()
        scrubber.learn([code], [log])
        clean = scrubber.scrub_code(code)
        assert shape(clean) == shape(code)
        for text in (clean, scrubber.scrub(log)):
            assert secret[2:6] not in text, code
            assert secret[-4:] not in text, code


@pytest.mark.parametrize("form", BINDINGS)
def test_secret_goes_from_a_comment_and_from_a_script_that_does_not_parse(form):
    chance = random.Random(form)
    code = laid_out(chance, form, chance.choice(NAMES), "'Tr0ub4dor'")
    for text in ("".join(f"# {line}\n" for line in code.splitlines()), f"{code}\nprint 'done'\n"):
        scrubber = Scrubber()
        scrubber.learn([text])
        assert "Tr0ub" not in scrubber.scrub_code(text)


@pytest.mark.parametrize("form", BINDINGS)
def test_public_value_stays(form):
    chance = random.Random(form)
    for name, values in PUBLIC.items():
        for value in values:
            code = laid_out(chance, form, name, spelled(chance, value))
            scrubber = Scrubber()
            scrubber.learn([code])
            assert scrubber.scrub_code(code) == code
