"""Random changes by Python, a shell and native code, with kills and a second writer, are all taken back."""

import contextlib
import ctypes
import functools
import mmap
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from guarding import Guarded, guarded, kept, needs_the_filter, tree

from ddp_notebook._files import stores
from ddp_notebook._internals import forking

pytestmark = [needs_the_filter, pytest.mark.usefixtures("folder")]
SEEDS = range(int(os.environ.get("SEEDS", 8)))
PLACES = ["a", "b", "c", "d", "d/a", "d/b", "e", "e/a", "d/e", "d/e/a"]
LIBC = ctypes.CDLL(None)
COMMANDS = [
    *("echo $3 > $1", "echo $3 >> $1", "rm -rf $1", "mv $1 $2", "test -d $1 || cp -a $1 $2", "sed -i s/./$3/ $1"),
    *(
        "truncate -s 3 $1",
        "touch $1",
        "mkdir -p $1",
        "ln -sf $3 $1",
        "tar cf t $1 && tar xf t -C $2",
        "chmod -R 750 $1",
    ),
]


def by_python(dice, *, all_audited=False):
    def write(mode):
        def change(path, _):
            with open(path, mode) as file:
                file.write(dice.randbytes(4) * dice.choice([0, 1, 9, 9, 2**18 + 1]))

        return change

    def empty_a_log(path, _):
        with open(path, "ab") as file:
            file.truncate(0)

    def move_while_open(path, other):
        with open(path, dice.choice(["ab", "wb", "r+b"]), buffering=0) as file:
            file.write(b"first")
            os.replace(path, other)
            file.write(b"second")

    return [
        *map(write, ("wb", "wb", "wb", "ab", "r+b", "xb", "a+b")),
        *(os.replace, os.replace, os.link, shutil.copyfile, shutil.copy2, move_while_open),
        *([] if all_audited else [empty_a_log]),
        lambda path, other: os.symlink(os.path.abspath(other), path),
        lambda path, _: os.makedirs(path),
        lambda path, _: os.remove(path),
        lambda path, _: shutil.rmtree(path),
        lambda path, _: os.truncate(path, 2),
        lambda path, _: os.chmod(path, dice.choice([0o700, 0o755])),
    ]


def by_a_shell(dice):
    def run(path, other):
        command = ["sh", "-c", dice.choice(COMMANDS), "sh", path, other, str(dice.randrange(1000))]
        subprocess.run(command, stderr=subprocess.DEVNULL)

    return [run] * 4


def by_native_code(dice):
    def through_a_mapping(path, _):
        if (descriptor := LIBC.open(path.encode(), os.O_RDWR)) >= 0:
            with open(descriptor, "r+b") as file, contextlib.suppress(ValueError):
                mmap.mmap(file.fileno(), 0)[0] = dice.randrange(256)

    def created(path, _):
        if (descriptor := LIBC.creat(path.encode(), 0o644)) >= 0:
            os.write(descriptor, dice.randbytes(5))
            os.close(descriptor)

    def in_a_folder(path, _):
        folder = os.open(os.path.dirname(path) or ".", os.O_PATH)
        LIBC.unlinkat(folder, os.path.basename(path).encode(), 0)
        os.close(folder)

    def exchanged(path, other):
        LIBC.renameat2(-100, path.encode(), -100, other.encode(), 2)

    return [through_a_mapping, created, in_a_folder, exchanged]


def scramble(seed, count, writers=(by_python, by_a_shell, by_native_code)):
    """Changes among a few names, so that they often meet. What the system refuses is skipped."""
    dice = random.Random(seed)
    changes = [change for writer in writers for change in writer(dice)]
    for _ in range(count):
        with contextlib.suppress(OSError, RecursionError):
            dice.choice(changes)(*dice.sample(PLACES, 2))


def fill(seed):
    scramble(-seed - 1, 60, [by_python])
    return tree()


@pytest.mark.parametrize("seed", SEEDS)
def test_changes_happen_as_they_would_unguarded_and_are_undone(seed, folder):
    """Only the names are held against the unguarded run, since a guarded write parts a file from its hard links."""

    def outcome():
        return {path: isinstance(held, tuple) or held for path, held in tree().items()}

    fill(seed)
    scramble(seed, 50)
    unguarded = outcome()
    subprocess.run("rm -rf ./*", shell=True, cwd=folder, check=True)
    earlier = fill(seed)
    files = guarded(lambda: scramble(seed, 50), "never")
    assert outcome() == unguarded
    assert not stores.undo(Path(files.folder)).left
    assert tree() == earlier


@pytest.mark.parametrize("seed", SEEDS)
def test_pythons_changes_are_undone_without_the_filter(seed):
    earlier = fill(seed)
    assert not guarded(lambda: scramble(seed, 50, [functools.partial(by_python, all_audited=True)]), filters=False).left
    assert tree() == earlier


@pytest.mark.parametrize("seed", SEEDS)
def test_a_trial_and_its_undo_may_be_killed_at_any_moment(seed):
    earlier, dice = fill(seed), random.Random(seed)
    trial = Guarded(lambda pause: (scramble(seed, 20), pause(), scramble(seed + 1, 10**6))).go_on(waits=False)
    time.sleep(dice.random() / 20)
    trial.kill()
    for _ in range(4):
        undo_until_call(trial.folder, dice.randrange(60))
    assert not stores.undo(trial.folder).left
    assert tree() == earlier


def undo_until_call(folder, count):
    """Dies before that many changes to files."""

    def count_down(event, arguments):
        nonlocal count
        if event.startswith("os.") or event == "open":
            count -= 1
            if count < 0:
                os._exit(0)

    if not (pid := forking.fork()):
        try:
            stores.owned.add(folder)  # so that nothing else finishes it
            sys.addaudithook(count_down)
            stores.undo(folder)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_of_a_second_writers_is_lost_and_nothing_is_left_unsaid(seed):
    """The job writes the trial's own paths. At each, its newest version stays, and what else is amiss is named."""
    for name in "abc":
        Path(name).write_text(f"original {name}")
    expected, dice = tree(), random.Random(seed)

    def trial(pause):
        changes = ["echo $3 > $1", "echo $3 >> $1", "echo $3 > t; mv t $1", "rm -f $1", "mkdir -p d; mv $1 d/trial"]
        for _ in range(12):
            os.system(f"set -- {dice.choice('abcf')} - trial{dice.random()}; {dice.choice(changes)} 2>/dev/null")
            pause()

    running, newest, job = Guarded(trial), {}, random.Random(-seed)
    while running.is_paused:
        if job.random() < 0.3:
            path, text = (
                job.choice(["a", "b", "f", "g", *(["d/job"] if os.path.isdir("d") else [])]),
                f"job {job.random()}",
            )
            way = job.choice(["w", "a", "rename"])
            with open("job.tmp" if way == "rename" else path, "a" if way == "a" else "w") as file:
                file.write(text)
            if way == "rename":
                os.replace("job.tmp", path)
            newest[path] = text
        running.go_on()
    files = running.end()
    now = tree()
    for path, text in newest.items():
        assert text in Path(path).read_text()
    for path in (now.keys() | expected.keys()) - {"d", *map(os.path.relpath, files.left)}:
        assert now.get(path) == expected.get(path) or (path in newest and b"trial" not in now[path][0])
    for path in set("abc") - newest.keys():
        assert now[path] == expected[path] or expected[path][0] in kept(files)


@pytest.mark.parametrize("seed", SEEDS)
def test_two_trials_that_take_turns_leave_the_originals(seed):
    for name in "ab":
        Path(name).write_text(f"original {name}")
    earlier, dice = tree(), random.Random(seed)

    def trial(pause):
        changes = ["echo $2 > $1", "echo $2 >> $1", "echo $2 > t; mv t $1"]
        for _ in range(5):
            os.system(f"set -- {dice.choice('abc')} {dice.random()}; {dice.choice(changes)}")
            pause()

    trials = [Guarded(trial), dice.random() and Guarded(trial)]
    while trials:
        if not (chosen := dice.choice(trials)).go_on().is_paused:
            trials.remove(chosen)
            chosen.end()
    assert tree() == earlier
