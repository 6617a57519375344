"""`ddp-notebook`, run as a script or a CI job would run it."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ddp_notebook

pytestmark = pytest.mark.slow

JOB = """
import os, threading, types
print("importing")
os.write(1, b"natively too")
healthy = [1, 2]
trainer = types.SimpleNamespace(lock=threading.Lock())
os.chdir("..")
if __name__ == "__main__":
    raise SystemExit("training began")
"""
TRAIN = """
import os, sys
print("rank", os.environ["RANK"], "got", sys.argv[1:])
assert "--fail" not in sys.argv or os.environ["RANK"] == "0", "asked to"
"""


@pytest.fixture
def command(tmp_path):
    for name, text in {"job.py": JOB, "train.py": TRAIN, "broken.py": "1 / 0"}.items():
        (tmp_path / name).write_text(text)

    def run(*words):
        program = Path(sys.executable).with_name("ddp-notebook")
        return subprocess.run([program, *words], cwd=tmp_path, capture_output=True, text=True)

    return run


def test_findings_exit_1_and_are_saved_as_json_and_svg(command, tmp_path):
    done = command("check", "job.py:trainer", "--json", "report.json", "--svg", "tree.svg")
    assert done.returncode == 1
    assert "trainer cannot be sent by spawn" in done.stdout
    assert ddp_notebook.load(tmp_path / "report.json").findings[0].paths == ("trainer.lock",)
    assert "✕ .lock" in "".join(ElementTree.parse(tmp_path / "tree.svg").getroot().itertext())


@pytest.mark.parametrize(
    "words",
    ["run --json train.py job.py", "run --json train.py", "check job.py:trainer --svg train.py --json new.json"],
)
def test_an_output_flag_does_not_replace_the_users_file(command, tmp_path, words):
    done = command(*words.split())
    assert done.returncode == 2
    assert "train.py is not a ddp_notebook result" in done.stderr
    assert (tmp_path / "train.py").read_text() == TRAIN


def test_output_flags_replace_our_own_results_but_not_what_the_users_code_has_just_written(command, tmp_path):
    words = ("--json", "report.json", "--svg", "tree.svg")
    assert command("check", "job.py:trainer", *words).returncode == 1
    assert command("check", "job.py:healthy", *words).returncode == 0
    assert ddp_notebook.load(tmp_path / "report.json").ok
    (tmp_path / "scores.py").write_text("size = open('scores.json', 'w').write('[0.9]')")
    assert command("check", "scores.py:size", "--json", "scores.json").returncode == 2
    assert (tmp_path / "scores.json").read_text() == "[0.9]"


def test_a_healthy_object_exits_0_with_nothing_but_json_on_stdout(command):
    done = command("check", "--json", "job:healthy", "--transport", "pickle", "deepcopy")
    assert done.returncode == 0
    assert [tree["transport"] for tree in json.loads(done.stdout)["trees"]] == ["pickle", "deepcopy"]


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("chek job.py:trainer", "Did you mean 'check'?"),
        ("check job.py", "as in: ddp-notebook check job.py:trainer"),
        ("check jbo.py:trainer", "Did you mean 'job.py'?"),
        ("check jbo:trainer", "Did you mean 'job'?"),
        ("check job.py:traner", "Did you mean 'trainer'?"),
        ("check job.py:trainer --jsno", "Did you mean '--json'?"),
        ("check job.py:trainer -t spwan", "Did you mean 'spawn'?"),
        ("check job.py:trainer --json --svg", "cannot share stdout"),
        ("run -n 2", "Name the script"),
        ("run --timout 3 train.py", "Did you mean '--timeout'?"),
    ],
)
def test_a_wrong_call_exits_2_with_one_line(command, words, answer):
    done = command(*words.split())
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert answer in line


def test_a_file_that_fails_to_import_exits_2_with_its_own_traceback(command):
    done = command("check", "broken.py:trainer")
    assert done.returncode == 2
    assert done.stderr.count('File "') == 1
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("words", ["--help", "check --help", "run -h"])
def test_help_exits_0(command, words):
    done = command(*words.split())
    assert (done.returncode, done.stdout[:19]) == (0, "usage: ddp-notebook")


def test_run_prefixes_lines_and_passes_the_scripts_flags_on(command):
    done = command("run", "-n", "2", "train.py", "-n", "9")
    assert done.returncode == 0
    assert "[rank 1] rank 1 got ['-n', '9']" in done.stdout.splitlines()


def test_run_exits_1_and_names_the_rank_and_line(command, tmp_path):
    done = command("run", "--json", "trial.json", "train.py", "--fail")
    assert done.returncode == 1
    assert "train.py, line 4" in done.stdout
    assert ddp_notebook.load(tmp_path / "trial.json").findings[0].ranks == (1,)
