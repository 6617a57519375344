"""Every writer is heard, and an undo takes back the trial's writes alone."""

import ctypes
import errno
import fcntl
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guarding import Guarded, guarded, kept, names, needs_the_filter, tree

from ddp_notebook._files import listings, stores
from ddp_notebook._files.keeping import FileOperation, Keeper
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals.linux_calls import new_inotify

pytestmark = [needs_the_filter, pytest.mark.usefixtures("folder")]
LARGE = 2**20 + 1


@pytest.fixture
def before(folder):
    Path("run").mkdir()
    Path("run/last.pt").write_bytes(b"L" * LARGE)
    Path("best.pt").write_text("three weeks")
    Path("train.log").write_text("epoch 8\n")
    return tree()


def shell(command):
    return lambda: subprocess.run(["sh", "-c", command], check=True)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf run best.pt",
        "sed -i s/three/no/ best.pt",
        "tar cf all.tar run best.pt && rm -r run && echo x > best.pt && tar xf all.tar",
        "truncate -s 0 run/last.pt",
        "mkdir archive && mv best.pt run archive/",
        "chmod -R 500 run && touch -d 2001-01-01 best.pt",
        "exec 3< best.pt; echo x > /dev/fd/3",
        "ln -s best.pt latest && echo x > latest",
        "mkfifo pipe",
        "echo x > \"$(printf 'not-utf8-\\377')\"",
    ],
)
def test_a_command_is_undone(before, command):
    files = guarded(shell(command))
    assert files
    assert not files.left
    assert tree() == before


def test_a_file_without_a_name_that_is_given_one_is_undone(before):
    def work():
        descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY)
        os.write(descriptor, b"new")
        ctypes.CDLL(None).linkat(-100, b"/proc/self/fd/%d" % descriptor, -100, b"new.pt", 0x400)

    assert names(guarded(work).made) == ["new.pt"]
    assert tree() == before


def test_openat2_is_heard(before):
    how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_TRUNC, 0, 0)
    assert names(guarded(lambda: ctypes.CDLL(None).syscall(437, -100, b"best.pt", how, 24)).changed) == ["best.pt"]
    assert tree() == before


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("stays_open", [False, True], ids=["closed", "open in the notebook"])
def test_a_database_is_put_back(mode, stays_open):
    notebook = sqlite3.connect("runs.db", isolation_level=None)
    notebook.executescript(f"pragma journal_mode={mode}; create table runs (name); insert into runs values ('real')")
    if not stays_open:
        notebook.close()
    insert = "import sqlite3; sqlite3.connect('runs.db').executescript('delete from runs').close()"

    def work():
        os.closerange(3, 1024)
        os.execv(sys.executable, [sys.executable, "-c", insert])

    assert not guarded(lambda: os.waitpid(os.fork() or work(), 0)).left
    reader = notebook if stays_open else sqlite3.connect("runs.db")
    assert reader.execute("select * from runs").fetchall() == [("real",)]
    assert reader.execute("pragma integrity_check").fetchall() == [("ok",)]
    reader.close()


def test_a_sparse_file_is_copied_without_its_holes():
    with open("data.mdb", "wb") as file:
        file.write(b"head")
        file.truncate(2**40)

    def work():
        with open("data.mdb", "r+b") as file:
            file.seek(2**30)
            file.write(b"trial")

    assert not guarded(work).left
    with open("data.mdb", "rb") as file:
        assert (file.read(4), os.pread(file.fileno(), 5, 2**30)) == (b"head", bytes(5))


def test_an_edit_that_could_not_be_undone_is_refused_and_explained(before):
    def work(pause):
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
            os.open("run/last.pt", os.O_RDWR)

    trial = Guarded(work, most_copied=1000)
    assert not trial.end()
    assert "last.pt: it is too large to copy" in trial.report.notes[0]


def test_a_signal_of_a_childs_end_fails_no_call():
    def work():
        signal.signal(signal.SIGCHLD, lambda *_: None)
        with subprocess.Popen(["sh", "-c", f"while kill -CHLD {os.getpid()}; do :; done"]) as pest:
            for _ in range(200):
                os.mkdir("a")
                os.rmdir("a")
            pest.kill()

    assert not guarded(work)


def test_connections_over_tcp_are_noticed():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        address = server.getsockname()
        trial = Guarded(lambda _: [datagrams.connect(address), *(socket.create_connection(address) for _ in "ab")])
        trial.end()
    assert [(host.address, host.port) for host in trial.report.remote.hosts] == [address]


def test_a_jobs_files_in_a_folder_of_the_trials_making_stay(before):
    trial = Guarded(lambda pause: (os.makedirs("runs/smoke"), Path("runs/smoke/1.pt").write_text("smoke"), pause()))
    Path("runs/real.pt").write_text("real")
    assert not trial.go_on().end().left
    assert tree().keys() - before.keys() == {"runs", "runs/real.pt"}


@pytest.mark.parametrize("is_last", [True, False], ids=["after the trial's", "between two of the trial's"])
def test_a_checkpoint_that_a_job_overwrites_stays_the_jobs(before, is_last):
    def work(pause):
        Path("best.pt").write_text("smoke 1")
        pause()
        is_last or Path("best.pt").write_text("smoke 2")

    trial = Guarded(work)
    Path("best.pt").write_text("four weeks")
    files = trial.go_on().end()
    assert Path("best.pt").read_text() == "four weeks"
    assert (names(files.left), kept(files)) == (["best.pt"], [b"three weeks"])


@pytest.fixture
def job(before):
    """It has the log open, and writes each line that it is given."""
    with subprocess.Popen(
        ["sh", "-c", 'exec 3>>train.log; echo; while read l; do echo "$l" >&3; echo; done'], stdin=-1, stdout=-1
    ) as sh:

        def write(line):
            os.write(sh.stdin.fileno(), f"{line}\n".encode())
            sh.stdout.readline()

        sh.stdout.readline()
        yield write


@pytest.mark.parametrize(
    "command", ["echo smoke >> train.log", "echo smoke > train.log", "rm train.log", "mv train.log run/"]
)
def test_a_log_that_a_job_has_open_holds_its_lines_alone(before, job, command):
    trial = Guarded(lambda pause: (shell(command)(), pause()))
    job("epoch 9")
    assert not trial.go_on().end().left
    job("epoch 10")
    assert Path("train.log").read_text() == "epoch 8\nepoch 9\nepoch 10\n"
    assert tree().keys() == before.keys()


@pytest.mark.parametrize("job_writes", [True, False])
def test_a_kept_trials_lines_in_an_open_log_are_taken_back_only_if_the_job_wrote_none(job, job_writes):
    def work(pause):
        with open("train.log", "a") as log:
            pause()
            log.write("smoke\n")

    trial = Guarded(work, "never")
    job_writes and job("epoch 9")
    left = stores.undo(Path(trial.go_on().end().folder)).left
    assert Path("train.log").read_text() == ("epoch 8\nepoch 9\nsmoke\n" if job_writes else "epoch 8\n")
    assert bool(left) == job_writes


@pytest.mark.parametrize("writes_again", [True, False])
def test_a_line_that_a_job_adds_while_the_trial_has_the_log_open_stays(before, writes_again):
    def work(pause):
        with open("train.log", "a", buffering=1) as log:
            log.write("smoke\n")
            pause()
            pause()
            writes_again and log.write("smoke\n")

    trial = Guarded(work)
    append("train.log", "epoch 9\n")
    assert names(trial.go_on().go_on().end().left) == ["train.log"]
    assert "epoch 9" in Path("train.log").read_text()


def test_what_one_trial_made_and_another_removed_does_not_come_back(before):
    first = Guarded(lambda pause: (shell("mkdir checkpoint-2; echo smoke > checkpoint-2/model.pt")(), pause()))
    second = Guarded(lambda pause: (shell("rm -r checkpoint-2")(), pause()))
    first.go_on().end()
    second.go_on().end()
    assert tree() == before


def test_a_lock_that_a_job_holds_still_shuts_the_trial_out():
    def work():
        with open("data.lock", "w") as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with open("data.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not guarded(work).left


def test_what_a_trial_adds_to_a_cache_stays_and_what_it_overwrites_there_comes_back(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
    (cache / "torch").mkdir()
    (cache / "torch/mine.pt").write_text("mine")
    files = guarded(shell(f"cd {cache}/torch; echo x > mine.pt; echo x > part; mv part resnet.pt"))
    assert (files.made, files.changed) == ((), (f"{cache}/torch/mine.pt",))
    assert {path.name: path.read_text() for path in (cache / "torch").iterdir()} == {
        "mine.pt": "mine",
        "resnet.pt": "x\n",
    }


def test_only_a_folder_that_is_laid_out_as_the_hubs_is_a_cache():
    guarded(shell("mkdir -p models--a/blobs models--b; echo x > models--a/blobs/1; echo x > models--b/best.pt"))
    assert tree().keys() == {"models--a", "models--a/blobs", "models--a/blobs/1"}


def test_a_cache_that_the_script_chooses_is_known(folder):
    guarded(lambda: (os.environ.update(HF_DATASETS_CACHE=f"{folder}/data"), shell("mkdir data; echo x > data/a")()))
    assert Path("data/a").exists()


@pytest.mark.parametrize("size", [9, LARGE])
@pytest.mark.parametrize("command", ["rm last.pt", "echo x > last.pt"])
def test_files_on_another_file_system_come_back(size, command):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        Path(elsewhere, "last.pt").write_bytes(b"L" * size)
        earlier = tree(elsewhere)
        files = guarded(shell(f"cd {elsewhere}; {command}"))
        assert tree(elsewhere) == earlier
        assert not [link for link in Path(files.folder).glob("annex-*") if link.exists()]


@pytest.mark.skipif(subprocess.run(["unshare", "-m", "true"]).returncode, reason="needs a mount namespace of its own")
def test_an_undo_needs_no_room(folder):
    program = """
import os, guarding
os.environ["XDG_STATE_HOME"] = os.getcwd() + "/state"
os.makedirs("run/old")
os.system("echo a > run/a; echo b > run/old/b; echo c > run/c; echo log > run/log")
earlier = guarding.tree("run")
trial = guarding.Guarded(lambda _: os.system("cd run; echo x >a; rm -r old; echo x >>log; truncate -s 0 c; echo x >d"))
os.system("cat /dev/zero > the-jobs 2>/dev/null")
assert not trial.end().left and guarding.tree("run") == earlier
"""
    mounts = 'mount -t tmpfs -o size=1m tmpfs "$1" && cd "$1" && "$2" -c "$3"'
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        ["unshare", "-m", "sh", "-c", mounts, "sh", folder, sys.executable, program], check=True, env=variables
    )


def test_without_the_filter_what_was_not_heard_is_named_and_left(before):
    def work():
        os.mkdir("archive")
        Path("train.log").write_text("smoke")
        shell("mv best.pt archive/")()

    assert names(guarded(work, filters=False).left) == ["archive/best.pt", "best.pt"]
    assert (Path("archive/best.pt").read_text(), Path("train.log").read_text()) == ("three weeks", "epoch 8\n")


def test_without_the_filter_a_folder_too_large_to_list_is_not_called_put_back(before, monkeypatch):
    monkeypatch.setattr(listings, "MOST", 2)
    assert guarded(lambda: os.remove("best.pt"), filters=False).doubts


def test_without_the_filter_a_jobs_later_checkpoint_stays(before):
    trial = Guarded(lambda pause: (Path("best.pt").write_text("smoke"), pause()), filters=False)
    Path("best.pt").write_text("four weeks")
    assert names(trial.go_on().end().left) == ["best.pt"]
    assert Path("best.pt").read_text() == "four weeks"


@pytest.mark.parametrize("is_open_heard_first", [False, True])
@pytest.mark.parametrize("new", ["train.log", "new.pt"])
def test_an_open_that_races_a_rename_does_not_reach_the_kept_version(before, is_open_heard_first, new):
    folder, old, new = stores.named(stores.new_name()), os.path.abspath("best.pt"), os.path.abspath(new)
    calls = [FileOperation("rename", old, new), FileOperation("open", new, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC)]
    with stores.owning(folder):
        keeper = Keeper(GuardPlan(str(folder), "always", str(folder)), [os.getpid()], inotify := new_inotify())
        for thread, call in enumerate(reversed(calls) if is_open_heard_first else calls, 1):
            keeper.before(thread, call)
        os.rename(old, new)
        Path(new).write_text("the trial's")
        keeper.journal.close()
        os.close(inotify)
    stores.close(folder, "always")
    assert Path("best.pt").read_text() == "three weeks"
