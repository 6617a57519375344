"""What becomes of kept files when a kernel or a machine dies, and as time goes by."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from guarding import Guarded, guarded, kept, names, needs_the_filter, tree
from trials import wait_for

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import commands, settling, stores, upkeep

pytestmark = needs_the_filter


@pytest.fixture(autouse=True)
def before(folder, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    Path("best.pt").write_text("three weeks")
    return tree()


def overwrite(*_):
    Path("best.pt").write_text("trial")
    Path("new.ckpt").write_text("a whole run")


def let_time_pass():
    for _ in range(upkeep.UNDONE_KEPT + 1):
        guarded(lambda: Path("scratch").write_text("x"))
    upkeep.tidy(has_grown=True)
    for path in stores.named("").glob("*/settled.json"):
        os.utime(path, (0, 0))
        os.utime(path.parent, (0, 0))
    return upkeep.tidy(has_grown=True)


def test_a_kernel_that_dies_in_its_undo_is_outlived(before):
    files = guarded(overwrite, "never")
    program = f"""
import os, sys, pathlib
from ddp_notebook._files import stores
sys.addaudithook(lambda event, arguments: event == "os.rename" and "/before/" in str(arguments[0]) and os._exit(9))
stores.undo(pathlib.Path({files.folder!r}))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    wait_for(lambda: not Path(files.folder, "unfinished").exists())
    assert tree() == before


def test_after_a_machines_death_the_next_trial_gives_the_command_that_restores(before):
    Guarded(overwrite).kill()
    (note,) = let_time_pass()
    program, *words = shlex.split(re.search(r"`(.*? restore .*?)`", note)[1])
    subprocess.run([sys.executable, "-c", "import sys, ddp_notebook._cli as c; sys.exit(c.main())", *words], check=True)
    assert (program, tree()) == ("ddp-notebook", before)
    assert not upkeep.tidy(has_grown=False)


def test_a_checkpoint_written_long_after_the_death_is_not_taken_for_the_trials(capsys):
    trial = Guarded(lambda pause: (file := open("best.pt", "w"), pause(), file))  # noqa: SIM115
    record = (trial.folder / "journal").read_bytes()
    (trial.kill().folder / "journal").write_bytes(record)  # it never heard the file being closed
    os.utime(trial.folder / "journal", (0, 0))
    Path("best.pt").write_text("four weeks")
    assert not commands.main(["restore", trial.folder.name])
    assert Path("best.pt").read_text() == "four weeks"
    assert "best.pt" in capsys.readouterr().out


def test_a_whole_runs_checkpoint_outlasts_the_clean_up_and_a_smoke_tests_does_not():
    whole, smoke = guarded(overwrite, "on damage"), guarded(overwrite)
    stores.undo(Path(whole.folder))
    let_time_pass()
    assert b"a whole run" in kept(whole, "after")
    assert not Path(smoke.folder).exists()


def test_an_original_that_was_not_put_back_outlasts_the_clean_up():
    files = guarded(overwrite, "never")
    Path("best.pt").write_text("something else")
    assert names(stores.undo(Path(files.folder)).left) == ["best.pt"]
    let_time_pass()
    assert (kept(files), kept(files, "after")) == ([b"three weeks"], [])


def test_a_kept_trials_store_lasts_as_long_as_its_result_says():
    files = guarded(overwrite, "never")
    upkeep.tidy(has_grown=True)
    assert kept(files) == [b"three weeks"]
    let_time_pass()
    with pytest.raises(WrongCall, match="are gone"):
        stores.undo(Path(files.folder))


def test_the_command_lists_the_stores_and_frees_an_only_copy_only_by_name(capsys):
    whole, smoke = (Path(guarded(overwrite, undoes).folder) for undoes in ("on damage", "always"))
    commands.main([])
    assert re.search(rf"{whole.name} .* only copy", capsys.readouterr().out)
    commands.main(["free"])
    assert (whole.exists(), smoke.exists()) == (True, False)
    commands.main(["free", whole.name])
    assert not whole.exists()


@pytest.mark.parametrize("name", ["nothing", "..", "../..", "/"])
def test_only_a_store_can_be_freed(name):
    with pytest.raises(WrongCall, match="No trial's files"):
        commands.main(["free", name])


def test_a_running_trials_store_is_neither_restored_nor_freed():
    trial = Guarded(lambda pause: (overwrite(), pause()))
    commands.main(["free", "--all"])
    with pytest.raises(WrongCall, match="still running"):
        commands.main(["restore", trial.folder.name])
    assert not trial.go_on().end().left


def test_a_newer_store_is_refused():
    folder = Path(guarded(overwrite, "never").folder)
    (folder / settling.SETTLED).write_text('{"version": 99}')
    with pytest.raises(WrongCall, match="newer"):
        stores.undo(folder)


@pytest.mark.parametrize("was_cut_off", [False, True])
def test_a_store_of_version_1_still_undoes(folder, was_cut_off):
    store = unpack_version_1(folder)
    if was_cut_off:
        (store / settling.SETTLED).unlink()
    assert not stores.undo(store).left
    assert {path: held[0][:12] for path, held in tree("project").items() if isinstance(held, tuple)} == {
        "project/best.pt": b"best",
        "project/big.log": b"x" * 12,
        "project/config.json": b"{}",
        "project/last.pt": b"L" * 12,
        "project/log.txt": b"a real line\n",
        "project/old/first.pt": b"weights",
    }
    assert os.path.getsize("project/big.log") == 2**20


def unpack_version_1(folder):
    """A trial made it in /tmp/sample. Its paths and inodes are those of that place, and become those of this one."""
    subprocess.run(["tar", "xf", Path(__file__).parent / "released/store-1.tar.xz"], check=True)
    (store,) = folder.glob("state/ddp_notebook/files/*")
    (store / "before" / folder.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
    (store / "before/tmp/sample").rename(f"{store}/before{folder}")
    texts = {
        name: (store / name).read_text().replace("/tmp/sample", str(folder)) for name in ("journal", "settled.json")
    }
    inodes = {}
    for change in json.loads(texts["settled.json"])["changes"]:
        for side, path in (("after", change["entry"]["path"]), ("kept", f"{store}/before{change['entry']['path']}")):
            if change[side]["kind"] == "file":
                inodes[json.dumps(change[side]["inode"])] = json.dumps([os.stat(path).st_dev, os.stat(path).st_ino])
    for name, text in texts.items():
        (store / name).write_text(re.sub(r"\[\d+, \d+\]", lambda found: inodes.get(found[0], found[0]), text))
    return store
