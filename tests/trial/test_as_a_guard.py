"""`assert_ok` in a user's own tests."""

import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch
from trials import replica, run

import ddp_notebook

USERS_TESTS = """\
import torch
import ddp_notebook as dn


class Net(torch.nn.Linear):
    pass


def train(spoiled=False):
    model = torch.nn.parallel.DistributedDataParallel(Net(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + spoiled * torch.distributed.get_rank())
    while True:
        assert model.training
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_healthy(capfd):
    dn.trial(train, steps=3).assert_ok()
    assert capfd.readouterr() == ("", "")


def test_spoiled():
    dn.trial(train, kwargs={"spoiled": True}, steps=3).assert_ok()
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--import-mode=importlib"], ["-n", "1"]], ids=["importlib", "xdist"])
def test_guard_works_on_what_a_test_module_defines(flags, folder):
    (folder / "checks").mkdir()
    (folder / "checks/test_training.py").write_text(USERS_TESTS)
    command = [sys.executable, "-I", "-m", "pytest", "-q", "--show-capture=no", *flags]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in said, said
    assert "replica-divergence" in said
    assert "ddp_notebook/" not in said


def test_failure_holds_the_findings_and_no_frame_of_ours():
    with pytest.raises(AssertionError, match="lock") as caught:
        ddp_notebook.check([threading.Lock()], transport="pickle").assert_ok()
    assert [Path(entry.path) for entry in caught.traceback.filter(caught)] == [Path(__file__)]  # as pytest shows it
    assert len(traceback.extract_tb(caught.tb)) == 1 or sys.version_info < (3, 11)
    assert ddp_notebook.check([1], transport="pickle").assert_ok() is None


def test_warning_fails_unless_it_is_allowed(folder):
    trial = run(lambda: open("log.txt", "w").close())
    assert [finding.severity for finding in trial.findings] == ["warning"]
    trial.assert_ok(warnings=False)
    with pytest.raises(AssertionError, match="file-race"):
        trial.assert_ok()


def test_what_no_probe_covered_fails_a_guard_unless_it_was_turned_off(tmp_path):
    def skips():
        (model, optimizer), scaler = replica(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        scaler.scale(model(torch.randn(8, 4)).sum()).backward()
        scaler.step(optimizer)

    for trial in (uncovered := run(skips), ddp_notebook.load(uncovered.save(tmp_path / "trial.json"))):
        with pytest.raises(AssertionError, match=r"^unwatched"):
            trial.assert_ok()
        trial.assert_ok(unwatched=False)
    run(skips, watch=False).assert_ok()
