import os
import random
import socket
import string

import pytest

from ddp_notebook._reproduce.scrubbing import Scrubber


def made_up(length, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(letters, k=length))


def scrubbed(*texts):
    scrubber = Scrubber()
    scrubber.learn(texts)
    return [scrubber.scrub(text) for text in texts]


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("A detector looked up a host."))


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("login('{}')", "ghp_" + made_up(36)),
        ("login('{}')", "hf_" + made_up(34, string.ascii_letters)),
        ("key id {} was refused", "AKIA" + made_up(16, string.ascii_uppercase)),
        ("client = OpenAI('{}')", "sk-proj-" + made_up(40)),
        ("wandb.login(key='{}')", made_up(40, "0123456789abcdef")),
        ("url = 'postgres://me:{}@db/train'", "s3cret"),
        ("password = '{}'", "hunter"),
        ("settings = dict(user='me', db_password='{}', api_key='other-one')", "correct horse"),
        ("os.environ['MY_SERVICE_TOKEN'] = '{}'", "abc123def456"),
        ("headers = {{'Authorization': 'Bearer {}'}}", made_up(24)),
        ("notify('{}')", "xoxb-1234-5678-" + made_up(24)),
        ("!export API_KEY={} && run", "abc123def456"),
        ("pem = '''-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----'''", made_up(64)),
    ],
)
def test_secret_is_replaced_and_the_rest_stays(template, secret):
    (text,) = scrubbed(template.format(secret))
    assert text == template.format("<SECRET_1>").replace("other-one", "<SECRET_2>")


@pytest.mark.parametrize(
    "code",
    [
        "tokenizer = load('distilbert/distilbert-base-uncased-finetuned-sst-2-english', eos_token='<|endoftext|>')",
        "pad_token = '[PAD]'; sort_key = 'length'; key = 'encoder.layer.0.weight'",
        "letters = 'abcdefghijklmnopqrstuvwxyz0123456789'",
        "password = getpass.getpass()",
        "token = tokens[0]; api_key = os.environ['API_KEY']",
        "sorted(rows, key=operator.itemgetter(0)); attend(query=hidden_states_1, key=encoder_hidden_states_2)",
        "open('/homework/data.txt')",
    ],
)
def test_ordinary_code_is_left_alone(code):
    assert scrubbed(code) == [code]


def test_secret_that_code_names_is_found_bare_and_cut_short_in_a_log():
    secret = "plain-words-that-nobody-guesses"
    _, log = scrubbed(f"password = '{secret}'", f"using {secret}, shown as {secret[:14]}… or ...{secret[-12:]}")
    assert log == "using <SECRET_1>, shown as <SECRET_1>… or ...<SECRET_1>"


def test_short_password_does_not_eat_code():
    assert scrubbed("password = 'train'\ntrain(model)") == ["password = '<SECRET_1>'\ntrain(model)"]


def test_home_folders_are_replaced_and_listed():
    scrubber = Scrubber()
    text = rf"{os.path.expanduser('~')}/a /home/someone/b /Users/some.one/c C:\Users\someone\d"
    assert scrubber.scrub(text) == r"<HOME>/a <HOME>/b <HOME>/c <HOME>\d"
    assert scrubber.replaced() == [("<HOME>", "Home folder")]
