"""Configuration files in a reproduction."""

import os
from pathlib import Path

import pytest

import ddp_notebook as dn
from ddp_notebook._reproduce import including

SCRIPT = """\
import os, pydoc, yaml
from beside import WIDTH

with open(os.path.join(os.path.dirname(__file__), "../configs", "model/net.yaml")) as file:
    config = yaml.safe_load(file)
pydoc.locate(config["_target_"])(WIDTH, config["height"])
"""
PROJECT = {
    "src/train.py": SCRIPT,
    "src/beside.py": "WIDTH = 3\n",
    "src/nets/__init__.py": "",
    "src/nets/mlp.py": "def build(width, height):\n    return width / height\n",
    "src/nets/unnamed.py": "",
    "configs/model/net.yaml": "\ufeff_target_: nets.mlp.build\r\nheight: 0\r\ndb_password: plum-Tree-88\r\n",
    "configs/.env": "PRIVATE=1\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)


@pytest.mark.kernel
def test_script_fails_the_same_way_with_its_configuration_which_is_copied_only_when_asked(project, capsys):
    trial = dn.trial("src/train.py", device="cpu")
    dn.reproduce(trial, "without")
    told = capsys.readouterr().out
    assert "Data left out: ../configs." in told
    assert "--include" in told
    assert not list(Path("without").rglob("*.yaml"))

    dn.reproduce(trial, "with", include="configs", verify=True)
    told = capsys.readouterr().out
    assert "Verified" in told
    assert "left out" not in told
    assert 'db_password: "<SECRET_1>"' in told
    written = {file.relative_to("with").as_posix(): file for file in Path("with").rglob("*") if file.is_file()}
    assert PROJECT.keys() - written.keys() == {"src/nets/unnamed.py", "configs/.env"}
    assert not any("plum" in file.read_text() for file in written.values())

    with pytest.raises(ValueError, match="Nothing was written"):
        dn.reproduce(trial, ".", include=["configs"], overwrite=True)
    assert all(Path(name).read_bytes() == text.encode() for name, text in PROJECT.items())


def test_a_file_is_read_once_however_it_is_named_and_a_hidden_one_by_its_name(project):
    paths = [Path("configs"), Path("src/../configs/model/net.yaml").absolute(), Path("configs/.env")]
    texts = including.read(paths)
    assert list(texts) == ["configs/model/net.yaml", "configs/.env"]
    assert texts["configs/model/net.yaml"].startswith("_target_: nets.mlp.build\nheight")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("weights.pt", b"\x80\x02", "not UTF-8"),
        ("wide.yaml", "a: 1".encode("utf-16"), "not UTF-8"),
        ("rows.csv", b"1" * (2 << 20), "1 MiB"),
        ("ISSUE.md", b"", "of that name"),
        ("{print(1)}.yaml", b"", "of that name"),
        ("missing.yaml", None, "no such file"),
        (os.path.join("..", "other.yaml"), None, "outside the working directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_included_is_refused_with_its_cause(project, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        including.read([Path(name)])
