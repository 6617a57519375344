import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from generated import job
from released import RELEASED
from trials import assert_healthy, only, sources, wait_for

import ddp_notebook as dn
from ddp_notebook._protocol import codec, events
from ddp_notebook._recording import tape, writer

pytestmark = pytest.mark.slow

SCRIPT = """\
import os, pathlib, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
rank, fault = dist.get_rank(), sys.argv[1]
print("rank", rank, "got", sys.argv[1:], flush=True)
dist.barrier()
pathlib.Path(f"ready-{rank}").touch()
if rank == 1 and fault == "sleep":
    time.sleep(1000)
if rank == 1 and fault == "die":
    os.kill(os.getpid(), 9)
if rank == 1 and fault.endswith("crash"):
    import atexit, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    atexit.register(lambda: os.abort())
if rank == 1 and fault == "leave and crash":
    sys.exit()
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": next(name for name in psutil.net_if_addrs() if name.startswith("lo"))}


def start(folder, fault, variables):
    """Two ranks, as a scheduler starts them."""
    (folder / "train.py").write_text(SCRIPT)
    return [
        subprocess.Popen(
            [sys.executable, "-m", "ddp_notebook", "train.py", fault, "--folder", "theirs"],
            cwd=folder,
            env=os.environ | ENVIRONMENT | variables | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


def test_a_sound_job_keeps_its_arguments_and_output(tmp_path):
    ranks = start(tmp_path, "none", {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"})
    assert "rank 1 got ['none', '--folder', 'theirs']" in ranks[1].communicate()[0]
    assert [rank.wait() for rank in ranks] == [0, 0]
    trial = dn.load(tmp_path / "ddp_notebook_records" / "slurm-7.0")
    assert_healthy(trial)
    assert "rank 1 got" in trial.ranks[1].log


def test_a_recording_does_not_replace_the_users_own_log(tmp_path):
    (tmp_path / "rank-0.log").write_text("epoch 8")
    (tmp_path / "train.py").write_text("pass")
    command = [sys.executable, "-m", "ddp_notebook", "--folder", ".", "train.py"]
    assert "not from a recording" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert (tmp_path / "rank-0.log").read_text() == "epoch 8"


def test_two_launches_in_one_slurm_step_keep_both_recordings(tmp_path):
    step = {"SLURM_JOB_ID": "7", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
    for name in ("first", "second"):
        (tmp_path / "store").unlink(missing_ok=True)
        for rank in start(tmp_path, name, step):
            rank.communicate()
    for folder, name in (("slurm-7.0", "first"), ("slurm-7.0-launch-2", "second")):
        assert name in dn.load(tmp_path / "ddp_notebook_records" / folder).ranks[1].log


def test_a_requeued_slurm_job_keeps_its_first_recording(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first = writer.default_folder()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert (first.name, writer.default_folder().name) == ("slurm-7.0", "slurm-7.0-requeue-1")


def test_a_hung_job_is_diagnosed_after_it_was_killed(tmp_path):
    ranks = start(tmp_path, "sleep", {"WORLD_SIZE": "2"})
    try:
        wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        wait_for(lambda: dn.load(tmp_path / "ddp_notebook_records").ranks[0].activity)
        wait_for(lambda: dn.load(tmp_path / "ddp_notebook_records").findings[0].ranks == (1,))
    finally:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in ranks:
                rank.send_signal(number)
    (tmp_path / "train.py").unlink()
    finding = only(dn.load(tmp_path / "ddp_notebook_records"), "stall")
    assert (finding.ranks, sources(finding)) == ((1,), ["time.sleep(1000)"])


def test_a_crash_while_python_shuts_down_is_found(tmp_path):
    assert [rank.wait() for rank in start(tmp_path, "crash", {"WORLD_SIZE": "2"})] == [0, -signal.SIGABRT]
    trial = dn.load(tmp_path / "ddp_notebook_records")
    finding = only(trial, "killed")
    assert (finding.ranks, finding.locations[0].function) == ((1,), "<lambda>")
    assert "SIGABRT after your code had finished" in finding.message
    assert [(rank.state, rank.exit_code) for rank in trial.ranks] == [("finished", 0), ("killed", -signal.SIGABRT)]


def test_leaving_early_is_the_fault_of_a_rank_that_then_crashes(tmp_path):
    folder = tmp_path / ("deep" * 20)
    folder.mkdir()
    assert 0 not in [rank.wait() for rank in start(folder, "leave and crash", {"WORLD_SIZE": "2"})]
    finding = only(dn.load(folder / "ddp_notebook_records"), "collective-mismatch")
    assert "Rank 1 finished, while rank 0 still waits in all_reduce" in finding.message
    assert "deep/train.py, line 17   dist.all_reduce" in finding.message


def test_under_torchrun_the_rank_that_died_is_told_from_those_that_torchrun_ended(tmp_path):
    namespace = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]  # torchrun listens on all
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*namespace, *torchrun, "--log-dir=logs", "-m", "ddp_notebook", "--folder", "record", "train.py", "die"]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True).returncode
    assert only(dn.load(tmp_path / "record"), "killed").ranks == (1,)


def write_job(folder, size, steps=3):
    tapes = [
        tape.Tape(
            tape.RankFiles(folder, rank), tape.Header(tape.FORMAT, tape.VERSION, rank, size, "host", "train.py", {})
        )
        for rank in range(size)
    ]
    for rank, event in job(size, odd=1, steps=steps):
        tapes[rank].write([event])


def test_a_long_recording_stays_small_and_still_shows_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "SEGMENT_BYTES", 10_000)
    write_job(tmp_path, 3, steps=1000)
    assert sum(file.stat().st_size for file in tmp_path.glob("rank-0.*")) < 45_000
    assert "collective 1001" in only(dn.load(tmp_path), "collective-mismatch").message


def test_a_line_cut_short_by_a_kill_is_ignored_and_a_missing_rank_is_said(tmp_path):
    write_job(tmp_path, 3)
    with tape.RankFiles(tmp_path, 0).segment(0).open("ab") as file:
        file.write(codec.to_line(events.Beat(1))[:9])
    for file in tmp_path.glob("rank-2.*"):
        file.unlink()
    assert [(finding.kind, finding.ranks) for finding in dn.load(tmp_path).findings][1] == ("undecided", (2,))


def test_a_folder_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(ValueError, match="holds no recording"):
        dn.load(tmp_path)
    write_job(tmp_path, 2)
    files = tape.RankFiles(tmp_path, 0)
    files.events.write_text("garbage\n")
    with pytest.raises(ValueError, match="damaged at line 1"):
        dn.load(tmp_path)
    files.header.write_text(json.dumps({"format": tape.FORMAT, "version": 99}))
    with pytest.raises(ValueError, match="newer"):
        dn.load(tmp_path)


@pytest.mark.parametrize("pattern", ["rank-1.*.steps", "rank-1.events"])
@pytest.mark.parametrize("at_a_lines_end", [False, True])
def test_a_file_that_was_cut_short_is_named_and_is_no_deadlock(tmp_path, pattern, at_a_lines_end):
    folder = shutil.copytree(RELEASED / "2" / "recording", tmp_path / "recording")
    (file,) = folder.glob(pattern)
    part = file.read_bytes()[: file.stat().st_size // 3]
    file.write_bytes(part[: part.rfind(b"\n") + 1] if at_a_lines_end else part)
    trial = dn.load(folder)
    assert trial.outcome != "deadlocked"
    assert "collective-mismatch" not in [finding.kind for finding in trial.findings]
    assert file.name in trial.findings[-1].message
