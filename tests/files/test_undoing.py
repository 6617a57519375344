"""A trial never costs the user a file."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import psutil
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader
from trials import assert_healthy, contents, is_gone, only, run, train, wait_for

import ddp_notebook as dn

pytestmark = pytest.mark.usefixtures("folder")
LARGE = 2**20 + 1


@pytest.fixture
def before(folder):
    Path("run/old").mkdir(parents=True)
    Path("run/last.pt").write_bytes(b"L" * LARGE)
    Path("run/old/first.pt").write_bytes(b"weights")
    Path("run/log.txt").write_text("a real line\n")
    return contents()


def overwrite(rank=0):
    if not rank:
        torch.save(torch.zeros(1), "run/last.pt")
        torch.save(torch.zeros(1), "run/new.pt")
        shutil.rmtree("run/old")
        with open("run/log.txt", "a") as log:
            log.write("a trial's line\n")


def names(paths):
    return [os.path.relpath(path) for path in paths]


def test_writes_stay_and_are_listed_until_they_are_undone(before):
    trial = run(overwrite)
    assert names(trial.files.made) == ["run/new.pt"]
    assert names(trial.files.changed) == ["run/last.pt", "run/log.txt"]
    assert names(trial.files.removed) == ["run/old/first.pt"]
    assert torch.load("run/last.pt").item() == 0
    for _ in range(2):
        trial.undo()
        assert contents() == before


def test_a_saved_result_can_still_undo(before, tmp_path_factory):
    dn.load(run(overwrite).save(tmp_path_factory.mktemp("saved") / "trial.json")).undo()
    assert contents() == before


def test_after_an_undo_the_trials_own_versions_are_where_the_result_says(before, folder):
    trial = run(overwrite, files="undo")
    assert contents() == before
    assert f"{trial.files.folder}/after" in str(trial)
    assert torch.load(f"{trial.files.folder}/after{folder}/run/new.pt").item() == 0


@pytest.mark.parametrize(("files", "is_undone"), [("auto", True), ("keep", False)])
def test_steps_undoes_unless_told_to_keep(before, files, is_undone):
    assert_healthy(run(lambda rank: (overwrite(rank), train(9)), steps=2, files=files))
    assert (contents() == before) == is_undone


def test_a_killed_rank_changes_nothing(before):
    trial = run(lambda rank: (overwrite(rank), rank or os.kill(os.getpid(), signal.SIGKILL)), files="undo")
    only(trial, "killed")
    assert contents() == before


def test_a_large_file_is_kept_without_a_copy(before):
    inode = os.stat("run/last.pt").st_ino
    run(overwrite, files="undo")
    assert os.stat("run/last.pt").st_ino == inode


def test_what_someone_changed_after_the_trial_is_left_alone(before):
    trial = run(overwrite)
    Path("run/last.pt").write_text("a later, real run")
    Path("run/new.pt").write_text("a later, real run")
    with pytest.warns(UserWarning, match="Not put back.*last.pt"):
        trial.undo()
    assert Path("run/last.pt").read_text() == Path("run/new.pt").read_text() == "a later, real run"
    assert Path("run/old/first.pt").read_bytes() == b"weights"


def test_a_log_that_the_notebook_has_open_goes_on_working(before):
    with open("run/log.txt", "a") as log:
        run(lambda rank: rank or Path("run/log.txt").write_text("the trial's"), files="undo")
        log.write("another\n")
    assert Path("run/log.txt").read_text() == "a real line\nanother\n"


def test_a_folder_keeps_its_age(before):
    os.utime("run/old", (5, 5))
    run(overwrite, files="undo")
    assert os.stat("run/old").st_mtime == 5


def in_a_worker(path):
    list(DataLoader([0], num_workers=1, collate_fn=lambda _: Path(path).write_text("cached")))


def in_a_spawned_process(path):
    child = multiprocessing.get_context("spawn").Process(target=os.truncate, args=(path, 1))
    child.start()
    child.join()


def by_a_rename(path):
    Path("partial").write_text("new")
    os.replace("partial", path)


def by_parquet(path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), path)


def by_the_profiler(path):
    with torch.profiler.profile() as profile:
        torch.ones(1)
    profile.export_chrome_trace(path)


WRITERS = {
    "the profiler": by_the_profiler,
    "torch.save": lambda path: torch.save(1, path),
    "torch.save of old": lambda path: torch.save(1, Path(path), _use_new_zipfile_serialization=False),
    "TorchScript": lambda path: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(path),
    "safetensors": lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path),
    "h5py": lambda path: h5py.File(path, "w").close(),
    "parquet": by_parquet,
    "a worker": in_a_worker,
    "a spawned process": in_a_spawned_process,
    "a mapping": lambda path: torch.from_file(path, shared=True, size=4, dtype=torch.uint8).fill_(1),
    "a command": lambda path: subprocess.run(["truncate", "-s", "1", path], check=True),
    "a rename": by_a_rename,
    "a copy": lambda path: shutil.copy2(sys.executable, path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_is_undone_whatever_makes_it(before, writer):
    write = WRITERS[writer]
    trial = run(lambda: [write(path) for path in ("run/last.pt", "run/log.txt")], nprocs=1, files="undo")
    assert_healthy(trial)
    assert names(trial.files.changed) == ["run/last.pt", "run/log.txt"]
    assert contents() == before


def test_a_spawned_process_may_begin_by_asking_for_a_temporary_folder():
    def job():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(tempfile.gettempdir)

    assert_healthy(run(job, nprocs=1, timeout=30))


def test_what_a_command_writes_in_a_folder_of_the_trials_making_is_new(before):
    def job():
        os.mkdir("frames")
        subprocess.run(["touch", "frames/1.png", "frames/2.png"], check=True)
        os.remove("frames/1.png")

    trial = run(job, nprocs=1, files="undo")
    assert (names(trial.files.made), trial.files.removed) == (["frames/2.png"], ())
    assert contents() == before


def test_a_downloaded_model_is_left_in_its_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
    (cache / "torch").mkdir()
    trial = run(lambda: (cache / "torch" / "resnet.pt").write_text("weights"), files="undo")
    assert not trial.files
    assert (cache / "torch" / "resnet.pt").exists()


def test_ranks_that_share_files_do_not_take_each_other_for_another_job(before):
    def job(rank):
        with open("run/log.txt", "a", buffering=1) as log:
            for step in range(100):
                log.write("held open\n")
                torch.save(step, "run/last.pt")
                Path(f"run/{rank}.tmp").write_text("new")
                os.replace(f"run/{rank}.tmp", "run/old/first.pt")
                with open("run/new.log", "a") as other:
                    other.write("opened for each line\n")

    assert not run(job, files="undo", watch=False).files.left
    assert contents() == before


def test_what_a_hook_has_a_command_do_in_a_check_is_taken_back(before):
    class Tidy:
        def __getstate__(self):
            os.makedirs("spill", exist_ok=True)
            torch.save(1, "spill/table.pt")
            subprocess.run(["rm", "-rf", "run"], check=True)
            return {}

    assert dn.check(Tidy(), transport="deepcopy").ok
    assert contents() == before


def test_compare_starts_every_run_from_the_same_files(before):
    def job():
        is_fresh = os.path.exists("run/old")
        torch.distributed.barrier()
        overwrite(int(os.environ["RANK"]))
        return is_fresh

    comparison = dn.compare(job, device="cpu")
    assert [trial.ranks[0].value for trial in comparison.trials.values()] == [True] * 3
    assert contents() == before


def test_a_scripts_writes_are_undone_on_nodes_too(before):
    Path("job.py").write_text("import os\nif os.environ['RANK'] == '0':\n    os.remove('run/last.pt')\n")
    trial = run("job.py", nodes=["env"], nprocs=1)
    assert names(trial.files.removed) == ["run/last.pt"]
    trial.undo()
    assert contents("run").items() <= before.items()
    assert Path("run/last.pt").exists()


def test_what_a_command_writes_in_a_cell_is_undone_with_that_cell(before):
    with dn.start(nprocs=2, device="cpu", files="undo") as ranks:
        first = ranks.run("import os; log = open('run/log.txt', 'a', buffering=1); os.system('rm -rf run/old')")
        second = ranks.run("log.write('a line through a file that an earlier cell opened\\n')")
        assert names(first.files.removed) == ["run/old/first.pt"]
        assert names(second.files.changed) == ["run/log.txt"]
        assert contents() == before


@pytest.mark.parametrize("nodes", [None, ["env"]], ids=["here", "on a node"])
def test_the_kernels_death_ends_in_the_undo(before, nodes):
    job = "lambda: (os.system('rm run/last.pt'), time.sleep(600))"
    code = f"import os, time, ddp_notebook\nddp_notebook.trial({job}, nprocs=1, files='undo', nodes={nodes})"
    with subprocess.Popen([sys.executable, "-c", code]) as kernel:
        wait_for(lambda: not os.path.exists("run/last.pt"), 200)
        below = psutil.Process(kernel.pid).children(recursive=True)
        kernel.kill()
    wait_for(lambda: all(map(is_gone, below)))
    assert contents() == before
