import os
import random
import socket
import string

import pytest

from ddp_notebook._reproduce.scrubbing import Scrubber


def made_up(length, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(letters, k=length))


def scrubbed(code, *logs):
    scrubber = Scrubber()
    scrubber.learn([code], logs)
    return [scrubber.scrub_code(code), *map(scrubber.scrub, logs)]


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
        ("connect('postgresql://bob:{}@db/x?user=a@b')", "Km/wp@zq41!"),
        ("connect('redis://:{}@cache/0')", "letters"),
        ("connect('bob:{}@tcp(db)/x')", "letters"),
        ("connect('jdbc:oracle:thin:bob/{}@db')", "letters"),
        ("!git clone https://{}@example.invalid/x", made_up(20)),
        ("connect('Server=x;UID=bob;PWD={};')", "letters"),
        ("connect('host=db password={} port=1')", "letters"),
        ("connect('AccountName=a;AccountKey={};')", made_up(30) + "=="),
        ("os.getenv('DB_PASSWORD', '{}')", "letters"),
        ("os.environ.get('HF_TOKEN') or '{}'", "abc123def456"),
        ("parser.add_argument('--db-password', type=str, default='{}')", "letters"),
        ("requests.get(url, auth=('bob', '{}'))", "letters"),
        ("HTTPBasicAuth(user, '{}')", "letters"),
        ("smtp.login('bob', '{}')", "letters"),
        ("run(['tool', '--password', '{}', '--fast'])", "letters"),
        ("os.system('tool --password {} --fast')", "letters"),
        ("!tool --api-key={}", "letters"),
        ("!curl -u bob:{} https://example.invalid", "letters"),
        ("!mysql -u bob -p{} train", "letters"),
        ("!PGPASSWORD={} psql", "letters"),
        ("!wandb login {}", "abc123def456"),
        ("headers = {{'Authorization': 'Basic {}'}}", "Ym9iOlFwemxtdzI5"),
        ("!curl -H 'Authorization: token {}'", "letters"),
        ("!curl -H 'X-Api-Key: {}'", "letters"),
        ("headers = {{'X-Api-Key': '{}'}}", "letters"),
        ("get('https://data.invalid/a.tar?token={}&part=2')", "letters"),
        ("get('https://data.invalid/a?sv=2020&sig={}')", "a%2Fb3"),
        ("get('https://bucket.invalid/k?X-Amz-Signature={}')", made_up(64, "0123456789abcdef")),
        ("something('{}')", made_up(40, "0123456789abcdef")),
        ("!export API_KEY={} && run", "abc123def456"),
        ("import json  # wandb: paste {}", made_up(40, "0123456789abcdef")),
        ("# the password for staging is {}.", "Tr0ub4dor"),
        ("connect()  # password: {}", "letters"),
        ("def main():\n    'Log in with the key {}'", made_up(24)),
        ("secrets = {{'user': 'bob', 'db': '{}'}}", "letters"),
        ("assert password == '{}'", "Tr0ub4dor"),
        ("key = b64decode(b'{}')", made_up(22) + "=="),
        ("FTP('host', 'bob', '{}')", "Tr0ub4dor"),
        ("run(['curl', '-u',\n 'bob:{}'])", "letters"),
        ('json.loads(\'{{"password": "{}"}}\')', "letters"),
        ("yaml.safe_load('''\ndb:\n  password: {}\n''')", "letters"),
        ("url = f'postgres://{{user}}:{}@' + host", "letters"),
        ("class Secrets:\n    user = 'bob'\n    db = '{}'", "letters"),
        ("login(token='{}')", "letters"),
        ("TOKEN = '{}'", "marigold"),
        ("# api key {}", "Tr0ub4dor"),
        ("# login: bob / {}", "Tr0ub4dor"),
        ("tokens = ['{}']", made_up(12) + "1"),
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
        "load('HuggingFaceTB/SmolLM2-135M-Instruct', revision='3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01')",
        "load('TinyLlama/TinyLlama-1_1B-Chat-v1_0'); load('mistralai/Mixtral-8x7B-Instruct-v01')",
        "download(url, md5='c58f30108f718f92721af3b95e74349a'); COMMIT = '3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01'",
        "Saver(monitor_key='val_acc_top1', metric_key='top5accuracy', best_key='val/loss_epoch2')",
        "columns = ['username', 'password', 'email']; connect(password=password, token=token)",
        "get(f'postgresql://bob:{password}@db/x?token={token}', headers={'Authorization': f'Bearer {token}'})",
        "get('http://localhost:8080/models@main'); parser.add_argument('--password', help='of the database')",
        "!docker run -u 1000:1000 image --max-tokens 128 --password-file secret.txt",
        "password = getpass.getpass()",
        "token = tokens[0]; api_key = os.environ['API_KEY']",
        "sorted(rows, key=operator.itemgetter(0)); attend(query=hidden_states_1, key=encoder_hidden_states_2)",
        "password = getpass('Your password: '); secret = userdata.get('HF_TOKEN'); pwd = parser.get('db', 'password')",
        "credentials = 'service.json'; api_key = open('/run/secrets/key').read(); password = '$DB_PASSWORD'",
        "import json  # as in commit 3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01",
        "import json  # see https://example.invalid/blob/3f5a9c1e7b2d4f6a8c0e1b3d5f7a9c2e4b6d8f01/train.py",
        "load('TheBloke/Mixtral-8x7B-Instruct-GPTQ'); load('bartowski/DeepSeek-R1-Distill-Qwen-32B-GGUF')",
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


def test_password_that_is_a_plain_word_goes_from_a_sentence():
    assert scrubbed("password = 'plum'", "login with plum failed, said the plumber")[1] == (
        "login with <SECRET_1> failed, said the plumber"
    )


def test_password_that_is_a_number_leaves_code_that_runs():
    assert scrubbed("connect(password=73914826, port=54321)") == ['connect(password="<SECRET_1>", port=54321)']


def test_home_folders_are_replaced_and_listed():
    scrubber = Scrubber()
    text = rf"{os.path.expanduser('~')}/a /home/someone/b /Users/some.one/c C:\Users\someone\d"
    assert scrubber.scrub(text) == r"<HOME>/a <HOME>/b <HOME>/c <HOME>\d"
    assert scrubber.replaced() == [("<HOME>", "Home folder")]
