import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from released import RELEASED, keeps

import ddp_notebook as dn
from ddp_notebook._results.trial import Rank, StepTime


@pytest.fixture
def saved(tmp_path):
    finding = dn.Finding("stall", "error", 'a "quote", é and \udcff', "fix", locations=(dn.Location("In[1]", 2, "x"),))
    rank = Rank(0, "stopped", steps=(StepTime(1, 0.5, math.inf, 0.0),))
    trial = dn.Trial("train", "ddp", "2 ranks", "timed-out", (rank,), (finding,))
    return trial, trial.save(tmp_path / "trial.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_with_a_bom_and_crlf(saved, encoding):
    trial, path = saved
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert dn.load(path) == trial


def test_every_truncation_is_called_one(saved):
    _, path = saved
    whole = path.read_bytes().rstrip()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            dn.load(path)


@pytest.mark.parametrize("content", [b'{"cells": []}', b"[1]", b"name,loss\n", b"\x89PNG\x00\x00", b"[" * 100_000])
def test_a_foreign_file_is_called_one(tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(ValueError, match="foreign"):
        dn.load(tmp_path / "other")


def test_a_huge_foreign_file_is_refused_unread(tmp_path):
    with open(tmp_path / "model.ckpt", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="foreign"):
        dn.load(tmp_path / "model.ckpt")


def test_a_pickle_is_refused_and_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "report.pkl").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="foreign"):
        dn.load(tmp_path / "report.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "newer ddp_notebook"),
        ({"type": "poem"}, "damaged"),
        ({"ranks": [{"rank": "0"}]}, "ranks.rank holds str"),
        ({"outcome": "won"}, "outcome is not one of"),
    ],
)
def test_a_newer_or_damaged_file_says_which(saved, change, words):
    _, path = saved
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=words):
        dn.load(path)


def test_a_place_that_cannot_be_read_or_written_is_named(saved, tmp_path):
    with pytest.raises(ValueError, match="Cannot read"):
        dn.load(tmp_path / "absent.json")
    with pytest.raises(ValueError, match="Cannot write"):
        saved[0].save(tmp_path / "absent" / "trial.json")


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*/*.json")), ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_what_an_earlier_format_saved_opens_whole(file, tmp_path):
    result = dn.load(file)
    assert keeps(json.loads(file.read_text()), json.loads(result.save(tmp_path / "again.json").read_text()))
    assert str(result)


@pytest.mark.parametrize("folder", sorted(RELEASED.glob("*/recording")), ids=lambda folder: folder.parent.name)
def test_what_an_earlier_format_recorded_is_still_diagnosed(folder):
    trial = dn.load(folder)
    assert [finding.kind for finding in trial.findings] == ["replica-divergence", "duplicate-data"]
    assert [rank.log for rank in trial.ranks] == ["trained\n", "trained\n"]


@pytest.mark.parametrize("saved_again_by_the_second", [False, True])
def test_a_first_release_trial_claims_no_number_of_steps(tmp_path, saved_again_by_the_second):
    fields = json.loads((RELEASED / "1" / "trial.json").read_text())
    if saved_again_by_the_second:
        fields |= {"steps": 0, "_is_counted": False, "ranks": [rank | {"steps_taken": 0} for rank in fields["ranks"]]}
    (tmp_path / "old.json").write_text(json.dumps(fields))
    trial = dn.load(dn.load(tmp_path / "old.json").save(tmp_path / "new.json"))
    assert "step" not in str(trial).splitlines()[0]


def test_a_result_that_a_new_process_unpickles_has_its_text(saved):
    code = "import pickle, sys; print(ascii(str(pickle.load(sys.stdin.buffer))))"
    shown = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(saved[0]))
    assert shown.decode().strip() == ascii(str(saved[0]))


def test_a_first_release_report_gets_the_errors_that_its_messages_hold():
    finding = dn.load(RELEASED / "1" / "report.json").findings[0]
    assert finding.errors
    assert all(f"fails with {error}" in finding.message for error in finding.errors)
