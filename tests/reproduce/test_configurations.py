"""A configuration loses its secrets, keeps its other values, and still parses."""

import configparser
import json

import pytest
import yaml

from ddp_notebook._reproduce import configurations, scrubbing

YAML = """\
db:
  password: plum
  pass: 73914826
  secret: >-
    plum
    tree
  host: localhost
smtp_password: &pw plum tree
again: *pw
redis: {host: h, password: 'plum''s'}
env:
  - name: DB_PASSWORD
    value: plumb
  - MQ_PASSWORD=plums
api_keys:
  first: !!str plumy
admin_password: ${oc.env:PW,plumage}
# password: plummet
other_password:
  plump
"""
JSON = '{"auth":{"user":"bob","pass":"plum"},\n\t"password":\n"a\\"plum", "pin_password": 73914826, "lr": 0.1}'
TOML = """\
lr = 0.1
password = \"\"\"
plum
\"\"\"
"api key" = 'plumb'  # a remark
secrets = ["plums",
  "plumy"]
[passwords]
bob = "a\\"plum"
[model]
name = "small"
"""
INI = """\
[db]
password = my plum
db_pass=plum;tree
Password2: $plum%%
    plumb
; password = plummet
host = localhost
"""
PUBLIC = """\
tokenizer: bert-base-uncased
max_tokens: 4096
pad_token: "<pad>"
use_auth_token: true
secret_size: 1024
pass: 2
api_key: ${oc.env:COMET_API_TOKEN}
password: null
password_file: keys.txt
monitor_key: val_acc_top1
loop: &loop [*loop]
"""


def redacted(path, text):
    scrubber = scrubbing.Scrubber()
    text = configurations.redact(path, text, scrubber.conceal)
    scrubber.learn(prose=[text])
    text = scrubber.scrub(text)
    assert "plum" not in text
    assert "73914826" not in text
    assert all(placeholder in text for placeholder, _ in scrubber.replaced())
    return text


def test_yaml():
    loaded = yaml.safe_load(redacted("a.yaml", YAML))
    assert loaded.keys() == yaml.safe_load(YAML).keys()
    assert (loaded["db"]["host"], loaded["env"][0]["name"]) == ("localhost", "DB_PASSWORD")
    assert loaded["env"][1].startswith("MQ_PASSWORD=<SECRET")
    assert loaded["admin_password"].startswith("${oc.env:PW,<SECRET")


def test_json():
    loaded = json.loads(redacted("a.json", JSON))
    assert (loaded["auth"]["user"], loaded["lr"]) == ("bob", 0.1)


def test_toml():
    loaded = pytest.importorskip("tomllib").loads(redacted("a.toml", TOML))
    assert (loaded["lr"], loaded["model"], len(loaded["secrets"])) == (0.1, {"name": "small"}, 2)


def test_ini():
    parser = configparser.ConfigParser()
    parser.read_string(redacted("a.ini", INI))
    assert (parser["db"]["host"], len(parser["db"])) == ("localhost", 4)


def test_a_template_that_is_no_yaml_yet_is_read_by_lines():
    assert "lr: 0.1" in redacted("a.yaml", "{% if db %}\ndb:\n  password: plum\n  lr: 0.1\n{% endif %}\n")


def test_settings_that_are_no_secret_stay_as_they_are():
    assert redacted("a.yaml", PUBLIC) == PUBLIC


def test_a_secret_of_the_configuration_is_also_taken_out_of_a_log():
    scrubber = scrubbing.Scrubber()
    configurations.redact("a.yaml", "password: marigold", scrubber.conceal)
    assert scrubber.scrub("{'pw': 'marigold'}") == "{'pw': '<SECRET_1>'}"
