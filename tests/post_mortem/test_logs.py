"""What `load` makes of a job's log."""

import gzip
import json
import os
import random
import re
import shlex

import pytest
from made_up_logs import CLOSED, TIMED_OUT, TORCH, by, steps, summary, traceback, waiting, watchdog

import ddp_notebook as dn
from ddp_notebook import _cli
from ddp_notebook._display import markup, outlines
from ddp_notebook._post_mortem.logs import reading

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 39.39 GiB"
TIME_LIMIT = "slurmstepd: error: *** JOB 4812 ON gpu1 CANCELLED AT 2026-03-01T03:00:00 DUE TO TIME LIMIT ***\n"
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=4812.0. Some of the step tasks have been OOM Killed.\n"
)
UNUSED = (
    "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.\n"
    "Parameter indices which did not receive grad for rank 1: 4 5"
)
IN_A_WORKER = (
    "ValueError: Caught ValueError in DataLoader worker process 0.\nOriginal Traceback (most recent call last):\n"
    '  File "/home/ada/data.py", line 7, in __getitem__\n    return decode(row)\nValueError: bad row\n'
)
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
ASSERTION = "Loss.cu:250: nll_kernel: block: [0,0,0], thread: [3,0,0] Assertion `t < n_classes` failed.\n"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77\nncclSystemError: System call failed."
NO_ID = "DistBackendError: [5] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d,"
SIGNAL = (
    "[rank{0}]:[E1229 03:14:08.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {0}] Received a dump "
    "signal due to a collective timeout from  rank 0 and we will try our best to dump the debug info. Last enqueued "
    "NCCL work: {1}, last completed NCCL work: 4811.This is most likely caused by incorrect usages\n"
)
SEGFAULT = (
    "Fatal Python error: Segmentation fault\n\nCurrent thread 0x01 (most recent call first):\n"
    '  File "/home/ada/train.py", line 22 in main\n  File "/home/ada/train.py", line 60 in <module>\n\n'
)
RICH = (
    "╭─── Traceback (most recent call last) ───╮\n│ /home/ada/train.py:31 in main           │\n"
    "│   30 │   out = model(x)                 │\n│ ❱ 31 │   loss = batch['labels']         │\n"
    "╰─────╯\nKeyError: 'labels'\n"
)


def each(ranks, piece):
    return "".join(piece(rank) if callable(piece) else by(rank, piece) for rank in ranks)


# A log; then its one finding's kind and ranks, one of its lines, and words in it.
LOGS = {
    "the victims print first": (
        steps() + each([0, 3], waiting()) + by(2, traceback()) + summary({0: 1, 2: 1, 3: 1}, [1]),
        ("exception", [2], 31, "KeyError: 'labels'"),
    ),
    "it raised, and its peers timed out": (
        steps() + by(2, traceback()) + each([0, 1, 2, 3], watchdog) + summary({0: -6}, [1, 2, 3]),
        ("exception", [2], 31, "--pdb"),
    ),
    "an earlier error was caught": (
        steps() + by(0, traceback("OSError: flaky disk", 12)) + steps(4, range(3, 8)) + by(2, traceback()),
        ("exception", [2], 31, "KeyError"),
    ),
    "errors were caught in every step": (
        (steps(4, [1]) + by(0, traceback("OSError: flaky disk", 12))) * 30 + steps() + each([0, 1, 3], watchdog),
        ("stall", [2], None, "4812"),
    ),
    "only a caught error": (
        steps() + by(0, traceback("OSError: flaky disk", 12)) + steps(4, range(3, 8)),
        ("undecided", [], None, "no failure"),
    ),
    "a destructor's error": (
        "Exception ignored in: <function __del__>\n" + traceback("OSError: closed", 5) + steps(),
        ("undecided", [], None, "no failure"),
    ),
    "cleanup failed too": (by(2, traceback() + DURING + waiting(CLOSED, "barrier", 44)), ("exception", [2], 31, "Key")),
    "no prefix, and one rank failed": (traceback() + summary({1: 1}, [0]), ("exception", [1], 31, "KeyError")),
    "no prefix, and no telling": (traceback() + waiting() + summary({0: 1, 1: 1}), ("exception", [], 31, "A process")),
    "printed over each other": (
        "".join(line * 2 + "\n" for line in traceback().splitlines()[:1])
        + "".join(f"{line}\n{line}\n" for line in traceback().splitlines()[1:-1])
        + "KeyErrorKeyError: : 'labels''labels'\n"
        + summary({0: 1, 1: 1}),
        ("exception", [0, 1], 31, "raised KeyError: 'labels'\n"),
    ),
    "spawned": (
        f'Traceback (most recent call last):\n  File "{TORCH}/multiprocessing/spawn.py", line 9, in join\n    raise\n'
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 3 terminated with the following error:\n"
        + traceback(),
        ("exception", [3], 31, "KeyError"),
    ),
    "its own class": (by(1, traceback("trainer.Diverged: at step 9")), ("exception", [1], 31, "trainer.Diverged")),
    "in a worker": (by(1, traceback(IN_A_WORKER)), ("exception", [1], 7, "bad row (raised in DataLoader worker")),
    "drawn by rich": (by(1, RICH), ("exception", [1], 31, "loss = batch['labels']")),
    "only its end was pasted": (by(1, traceback().partition("main()\n")[2]), ("exception", [1], 31, "KeyError")),
    "cut short": (by(1, traceback().rpartition("Key")[0]), ("undecided", [], 31, "cut short")),
    "the GPU is full": (by(1, traceback(OOM)) + steps(2, [0]), ("exception", [1], 31, "estimate -n 2 --gpu 39.39")),
    "only its last line": (steps() + by(1, OOM) + each([0, 2, 3], watchdog), ("exception", [1], None, "FSDP")),
    "a kernel's assertion": (
        ASSERTION * 9 + by(1, traceback("RuntimeError: CUDA error: device-side assert triggered")),
        ("exception", [1], 31, "t < n_classes"),
    ),
    "unused parameters": (by(1, traceback(UNUSED)), ("unused-parameter", [1], 31, "parameter 4, parameter 5")),
    "a tensor on the CPU": (
        by(1, waiting("RuntimeError: No backend type associated with device type cpu")),
        ("wrong-device", [1], 35, "CPU tensor"),
    ),
    "one GPU for all": (
        each([0, 1], waiting("torch.distributed.DistBackendError: NCCL error\nDuplicate GPU detected : rank 0")),
        ("wrong-device", [0, 1], 35, "set_device"),
    ),
    "killed": (each([0], waiting()) + summary({2: -9, 0: 1}, [1, 3]), ("killed", [2], None, "SIGKILL")),
    "killed on another machine": (
        each(range(4), waiting(NCCL)) + summary({0: 1}, [1, 2, 3]) + summary({1: -9}, [0, 2, 3], 4, "gpu2"),
        ("killed", [5], None, "SIGKILL"),
    ),
    "the launcher had to kill a peer": (
        by(2, traceback()) + summary({2: 1, 0: -9}, [0]),
        ("exception", [2], 31, "KeyError"),
    ),
    "Slurm's limit on memory": (summary({2: -9}, [0, 1]) + OOM_KILL, ("killed", [2], None, "run out of memory")),
    "the kernel's limit": (
        "[9.1] Out of memory: Killed process 9002 (pt_main_thread) total-vm:1kB\n" + each([0, 1], watchdog),
        ("killed", [], None, "out of memory"),
    ),
    "srun's tasks": (
        "srun: error: gpu1: task 2: Segmentation fault (core dumped)\nsrun: error: gpu1: tasks 0-1,3: Terminated\n",
        ("killed", [2], None, "SIGSEGV"),
    ),
    "a crash": (SEGFAULT + summary({1: -11}, [0]), ("killed", [1], 22, "SIGSEGV")),
    "it exited": (each([0], waiting()) + summary({1: 3, 0: 1}), ("killed", [1], None, "code 3")),
    "DeepSpeed's launcher": ("[launch.py] ['python'] exits with return code = -9\n", ("killed", [], None, "SIGKILL")),
    "the time limit": (
        steps() + TIME_LIMIT + each([0], waiting()) + summary({1: -15, 2: -9}),
        ("killed", [], None, "--resume-at"),
    ),
    "the time limit, after a hang": (steps() + each([0, 1, 3], watchdog) + TIME_LIMIT, ("stall", [2], None, "4812")),
    "a machine failed": (
        steps() + each([0, 1], watchdog) + "srun: error: Node failure on gpu2\n",
        ("killed", [], None, "no fault of your code"),
    ),
    "one did not time out": (
        each([0, 1, 2], watchdog) + summary({0: -6}, [1, 2, 3]),
        ("stall", [3], None, "all_reduce (collective 4812)"),
    ),
    "one had nothing pending": (
        watchdog(0) + SIGNAL.format(1, 4811) + SIGNAL.format(2, 4812),
        ("stall", [1], None, "4812"),
    ),
    "in a group of two": (
        steps() + watchdog(3, 7, group="2", in_group=1) + each([0, 1], watchdog),
        ("stall", [2], None, "of group 2"),
    ),
    "with its stack": (
        steps(2)
        + watchdog(0)
        + "[rank0]:[E1229 03:14:07.6 ProcessGroupNCCL.cpp:9] Stack trace of the failed collective: \n"
        + f"#0 all_reduce from {TORCH}/distributed/distributed_c10d.py:9\n#1 main from /home/ada/train.py:35\n",
        ("stall", [1], 35, "train.py, line 35"),
    ),
    "wrapped by a terminal": (
        each([0, 3], watchdog) + watchdog(1).replace("ALLRE", "ALLRE\n"),
        ("stall", [2], None, "4812"),
    ),
    "another operation": (
        each([0, 1, 3], watchdog) + watchdog(2, operation="BROADCAST"),
        ("collective-mismatch", [2], None, "broadcast"),
    ),
    "another size": (
        each([0, 1, 3], watchdog) + watchdog(2, elements=1),
        ("collective-mismatch", [2], None, "1 element"),
    ),
    "another number": (each([0, 1, 3], watchdog) + watchdog(2, 4813), ("collective-mismatch", [2], None, "4813")),
    "a send and its recv": (watchdog(0, 5, "SEND") + watchdog(1, 5, "RECV"), ("undecided", [], None, "network")),
    "all timed out alike": (each(range(4), watchdog), ("undecided", [], None, "network")),
    "one machine's log": (each(range(4, 8), watchdog), ("undecided", [0, 1, 2, 3], None, "ranks 0-3")),
    "Ray left out repeats": (
        steps() + watchdog(0) + watchdog(1).replace("timing out.", "timing out. [repeated 2x across cluster]"),
        ("undecided", [], None, "RAY_DEDUP_LOGS"),
    ),
    "its error names who is missing": (
        by(5, waiting(f"{NO_ID} but store->get('0') got error: Socket Timeout", "barrier")),
        ("stall", [0], 35, "timed out in barrier"),
    ),
    "a barrier names who is missing": (
        by(0, waiting("RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 9 ms", "monitored_barrier")),
        ("stall", [3], 35, "monitored_barrier"),
    ),
    "the watchdog itself is stuck": (
        each([0, 1], watchdog) + by(2, "[PG 0 Rank 2] ProcessGroupNCCL's watchdog got stuck for 480 seconds without"),
        ("stall", [2], None, "HEARTBEAT"),
    ),
    "a download timed out": (by(1, traceback("OSError: Operation timed out")), ("exception", [1], 31, "OSError")),
    "it does not compile": (
        '  File "/home/ada/train.py", line 3\n    def main(\n            ^\nSyntaxError: never closed\n',
        ("exception", [], 3, "SyntaxError"),
    ),
    "gloo timed out": (
        each([0, 3], waiting(TIMED_OUT)) + by(1, waiting()) + summary({0: 1, 1: 1, 3: 1}, [2]),
        ("stall", [2], 35, "timed out in all_reduce"),
    ),
    "gloo in two collectives": (
        each([0, 1, 3], waiting(TIMED_OUT)) + by(2, waiting(TIMED_OUT, "barrier", 40)),
        ("collective-mismatch", [2], 40, "barrier"),
    ),
    "one finished early": (
        each([0, 1, 3], waiting()) + summary({0: 1, 1: 1, 3: 1}),
        ("collective-mismatch", [2], 35, "finished"),
    ),
    "only the victims": (steps() + each([0, 1, 3], waiting()), ("undecided", [2], 35, "Nothing here shows")),
    "stderr is elsewhere": (summary({0: 1, 1: 1}), ("undecided", [], None, "does not hold the error")),
    "words of failure in a healthy log": (
        "val error: 0.3\nKilled 4 outliers\nTimeout: 600\n1: loss 2\n2: loss 1\n",
        ("undecided", [], None, "no failure"),
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(text, name="job.log"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return dn.load(tmp_path / name)

    return load


def gist(trial):
    return [(each.kind, each.ranks, [place.line for place in each.locations], each.raised) for each in trial.findings]


@pytest.mark.parametrize("name", LOGS)
def test_the_first_real_failure_is_told_from_all_that_followed(load, tmp_path, name):
    text, (kind, ranks, line, words) = LOGS[name]
    trial = load(text)
    (finding,) = trial.findings
    assert (finding.kind, list(finding.ranks)) == (kind, ranks)
    assert line is None or line in [place.line for place in finding.locations]
    assert words in finding.message + "\n" + finding.fix
    assert finding.fix.splitlines()[-1].startswith("    ddp-notebook ")
    assert not trial.ok
    assert dn.load(trial.save(tmp_path / "saved.json")) == trial


def lines_of(change):
    return lambda text: "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def in_bulk(text):
    return "a routine line, with a number: 12345\n" * 70_000 + text + "[I 03:15] cleaning up, and no cue\n" * 70_000


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with bad bytes": lambda text: b"caf\xe9 \x00\x00\n" + text.encode(),
    "fenced, with no last newline": lambda text: f"It died:\n```\n{text}```",
    "indented": lines_of(lambda _, line: f"    {line}"),
    "quoted": lines_of(lambda _, line: f"> {line}"),
    "coloured": lines_of(lambda _, line: f"\x1b[31m{line}\x1b[0m"),
    "with times": lines_of(lambda number, line: f"2026-03-01T03:{number % 60:02}:07.123456789Z {line}"),
    "kubectl": lines_of(lambda number, line: f"[pod/job-0/pytorch] 2026-03-01T03:{number % 60:02}:07.1Z {line}"),
    "pdsh": lines_of(lambda _, line: f"gpu-node-1: {line}"),
    "docker": lines_of(lambda _, line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "after progress bars": lambda text: re.sub(r"(?m)^(?=\[rank|slurmstepd)", "\r 4%|▍  | 4/99 [00:01<09:00]", text),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_log_as_people_save_it_gives_the_same_answer(load, how):
    differing = [name for name, (text, _) in LOGS.items() if gist(load(SAVED_AS[how](text))) != gist(load(text))]
    assert differing == []


@pytest.mark.parametrize("name", ["the victims print first", "one did not time out", "the time limit"])
def test_a_failure_is_found_in_the_middle_of_a_long_log(load, name):
    assert gist(load(in_bulk(LOGS[name][0]))) == gist(load(LOGS[name][0]))


def test_a_rank_that_fell_silent_long_before_the_end_keeps_its_last_line(load):
    trial = load(in_bulk(by(3, "evaluating")) + each([0, 1, 2], watchdog))
    assert (trial.findings[0].ranks, trial.ranks[3].log) == ((3,), "evaluating\n")
    assert trial.findings[0].message.endswith("The last line of rank 3 is:\n    evaluating")


@pytest.mark.parametrize(
    "label", ["{}: ", "[default{}]:", "[1,{}]<stderr>:", "(RayTrainWorker pid=70{}, ip=10.0.0.2) "]
)
def test_interleaved_lines_are_parted_by_their_labels(load, label):
    workers = "".join(f"- (ip=10.0.0.2, pid=70{rank}) world_rank={rank}, local_rank={rank}\n" for rank in range(4))
    for seed in range(10):
        texts = {rank: f"hello {rank}\n" + (traceback() if rank == 2 else waiting()) for rank in range(4)}
        left = {rank: text.splitlines(keepends=True) for rank, text in texts.items()}
        order = [rank for rank, lines in left.items() for _ in lines]
        random.Random(seed).shuffle(order)
        trial = load(workers + "".join(label.format(rank) + left[rank].pop(0) for rank in order))
        assert gist(trial) == [("exception", (2,), [31, 60], "KeyError")]
        assert [rank.log for rank in trial.ranks] == list(texts.values())


def test_an_endless_chain_of_exceptions_is_read(load):
    because = "\nThe above exception was the direct cause of the following exception:\n\n"
    assert gist(load(by(0, because.join([traceback()] * 1100)))) == [("exception", (0,), [31, 60], "KeyError")]


def test_a_task_that_printed_one_line_is_a_rank(load):
    text = "2: hello\n" + "".join(f"{rank}: {line}\n" for rank in (0, 1) for line in watchdog(rank).splitlines())
    assert load(text).findings[0].ranks == (2,)


def test_a_local_rank_is_not_taken_for_a_rank(load):
    def machine(task, text):
        return "".join(f"{task}: {line}\n" for line in text.splitlines())

    failing = "".join(f"[default1]:{line}\n" for line in traceback().splitlines())
    text = machine(0, "[default1]:fine\n" * 2) + machine(1, failing)
    assert load(text).findings[0].ranks == ()
    assert load(text + machine(1, summary({1: 1}, [0], first_rank=2))).findings[0].ranks == (3,)


def test_no_damage_to_a_log_crashes_or_turns_it_green(load):
    chance, texts = random.Random(0), [text for text, _ in LOGS.values()]
    for _ in range(150):
        text = chance.choice(texts) + chance.choice(texts)
        for _ in range(chance.randrange(6)):
            start = chance.randrange(len(text))
            text = text[:start] + chance.choice(["", "\n", "9" * 30, "[rank7]:"]) + text[start + chance.randrange(90) :]
        trial = load(text)
        assert not trial.ok
        assert trial.findings[0].message.splitlines()[0][:20] in str(trial)


def test_a_folder_of_logs_is_one_job(tmp_path):
    for local in range(3):
        for attempt, text in enumerate([traceback("OSError: at first"), traceback() if local == 1 else waiting()]):
            (folder := tmp_path / "run" / f"attempt_{attempt}" / str(local)).mkdir(parents=True)
            (folder / "stderr.log").write_text(text)
    (tmp_path / "train.py").write_text(traceback())
    assert gist(dn.load(tmp_path)) == [("exception", (1,), [31, 60], "KeyError")]


def test_files_may_be_packed_and_named_after_their_ranks(tmp_path):
    (tmp_path / "rank_0.log").write_text(waiting())
    (tmp_path / "rank_1.log.gz").write_bytes(gzip.compress(traceback().encode()))
    assert gist(dn.load(tmp_path)) == [("exception", (1,), [31, 60], "KeyError")]


def test_of_several_slurm_jobs_the_newest_is_read(tmp_path):
    (tmp_path / "slurm-1.out").write_text(by(0, traceback()))
    (tmp_path / "slurm-2.out").write_text(steps())
    (tmp_path / "slurm-2.err").write_text(TIME_LIMIT)
    os.utime(tmp_path / "slurm-1.out", (0, 0))
    trial = dn.load(tmp_path)
    assert [finding.kind for finding in trial.findings] == ["killed"]
    assert "2 jobs" in trial.notes[0]


def test_a_logs_text_stays_text(load):
    text = by(1, traceback("KeyError: '<script>alert(1)</script>'"))
    trial = load(text.replace("/home/ada/train.py", "{os.abort()} $(reboot).py"))
    assert "<script>" not in markup.render(outlines.outline(trial))
    assert shlex.split(trial.findings[0].fix.splitlines()[-1])[-2:] == ["--pdb", "train.py"]


def test_a_log_past_the_limit_is_refused_unread(tmp_path, load, monkeypatch):
    with open(tmp_path / "huge.log", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="4 GiB"):
        dn.load(tmp_path / "huge.log")
    monkeypatch.setattr(reading, "MOST_BYTES", 2**20)
    with pytest.raises(ValueError, match="more than"):
        load(gzip.compress((b"x" * 1023 + b"\n") * 2**11), "packed.log.gz")


def test_what_cannot_be_read_is_named(tmp_path, load):
    assert load(steps(), "output").findings[0].kind == "undecided"
    with pytest.raises(ValueError, match="Did you mean 'output'"):
        dn.load(tmp_path / "outptu")
    with pytest.raises(ValueError, match="damaged"):
        load(gzip.compress(steps().encode())[:-9], "cut.log.gz")
    os.mkfifo(tmp_path / "pipe.log")
    with pytest.raises(ValueError, match="pipe"):
        dn.load(tmp_path / "pipe.log")


def test_the_command_shows_a_log_and_saves_the_result(tmp_path, capsys):
    (tmp_path / "my job.log").write_text(by(2, traceback()))
    assert _cli.main(["show", str(tmp_path / "my job.log"), "--json", str(tmp_path / "result.json")]) == 1
    shown = capsys.readouterr().out
    assert "Rank 2 raised KeyError" in shown
    assert _cli.main(["show", str(tmp_path / "result.json")]) == 1
    assert capsys.readouterr().out == shown
    assert [_cli.main(words.split()) for words in ("show", "show a b", "show --jsno a", "attach x")] == [2] * 4
