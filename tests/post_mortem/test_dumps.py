"""What `load` makes of Flight Recorder dumps. These are made up, with the fields that torch writes for NCCL."""

import json
import os
import pickle

import pytest
from made_up_logs import TORCH, by, traceback, watchdog

import ddp_notebook as dn


def entry(number, name="all_reduce", state="completed", size=4, line=35, group="0"):
    frames = [(name, f"{TORCH}/distributed/distributed_c10d.py", 9), ("main", "/home/ada/train.py", line)]
    return {
        "profiling_name": f"nccl:{name}",
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": number,
        "is_p2p": " " in name,
        "state": state,
        "retired": state == "completed",
        "time_created_ns": number,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "frames": [dict(zip(("name", "filename", "line"), frame, strict=True)) for frame in frames],
    }


DONE = [entry(number) for number in range(100, 103)]
STUCK = [*DONE, entry(103, state="started"), entry(104, state="scheduled", line=36)]
IN_A_PAIR = [*DONE, entry(1, state="started", line=50, group="2")]


@pytest.fixture
def load(tmp_path):
    def load(*ranks, write=lambda dump: pickle.dumps(dump, 2), ending=""):
        groups = {"0": {"ranks": str(list(range(len(ranks))))}, "2": {"ranks": "[2, 3]"}}
        for rank, entries in enumerate(ranks):
            if entries is not None:
                dump = {
                    "version": "2.10",
                    "pg_config": dict(list(groups.items())[: len(ranks) // 2]),
                    "entries": entries,
                }
                (tmp_path / f"nccl_trace_rank_{rank}{ending}").write_bytes(write(dump))
        return dn.load(tmp_path)

    return load


@pytest.mark.parametrize(
    ("ranks", "kind", "suspects", "line"),
    [
        ([STUCK, STUCK, DONE, STUCK], "stall", (2,), 35),
        ([STUCK, None, DONE, STUCK], "stall", (2,), 35),
        ([STUCK, STUCK, STUCK, None], "stall", (3,), 35),
        ([STUCK, STUCK, DONE, IN_A_PAIR], "stall", (2,), 50),
        ([STUCK, [*DONE, entry(103, "broadcast", "started", line=41)], STUCK, STUCK], "collective-mismatch", (1,), 41),
        ([STUCK, STUCK, [entry(102, size=8, line=42), *STUCK[3:]], STUCK], "collective-mismatch", (2,), 42),
        ([STUCK, STUCK, STUCK, IN_A_PAIR], "collective-mismatch", (3,), 50),
        ([[*DONE, entry(102, "recv 0<-1", "started", line=43)], DONE], "stall", (1,), 43),
        ([STUCK] * 4, "undecided", (), 35),
        ([DONE] * 4, "undecided", (), None),
        ([[*DONE, entry(103)], DONE, None, DONE], "undecided", (), None),  # one dump was merely written later
    ],
)
def test_dumps_give_the_collective_who_stayed_away_and_the_lines(load, ranks, kind, suspects, line):
    (finding,) = load(*ranks).findings
    assert (finding.kind, finding.ranks) == (kind, suspects)
    assert line is None or line in [place.line for place in finding.locations]


def test_gloo_shows_a_wait_only_by_a_rank_that_is_behind(load):
    def gloo(*numbers):
        return [entry(n) | {"profiling_name": "gloo:all_reduce", "state": "scheduled"} for n in numbers]

    (finding,) = load(gloo(1, 2, 5), None, gloo(1, 2, 5), gloo(1, 2, 5)).findings
    assert (finding.kind, finding.ranks, finding.locations[0].line) == ("undecided", (1,), 35)
    (finding,) = load(gloo(1, 2, 5), None, gloo(1, 2), gloo(1, 2, 5)).findings
    assert (finding.kind, finding.ranks) == ("stall", (2,))
    assert "collective 5" in finding.message


def test_dumps_may_be_json(load):
    trial = load(STUCK, DONE, write=lambda dump: json.dumps(dump, indent=1).encode("utf-8-sig"), ending=".json")
    assert "collective 103" in trial.findings[0].message
    assert [len(rank.collectives) for rank in trial.ranks] == [4, 3]


def test_a_dump_that_is_cut_short_counts_as_missing(load, tmp_path):
    load(STUCK, STUCK, DONE, STUCK)
    whole = (file := tmp_path / "nccl_trace_rank_1").read_bytes()
    for length in range(60, len(whole), 41):
        file.write_bytes(whole[:length])
        trial = dn.load(tmp_path)
        assert trial.findings[0].ranks == (2,)
        assert "cut short" in trial.notes[0]


def test_a_log_beside_the_dumps_gives_the_cause(load, tmp_path):
    (tmp_path / "slurm-7.out").write_text(watchdog(0))
    assert [(each.kind, each.ranks) for each in load(STUCK, DONE).findings] == [("stall", (1,))]
    (tmp_path / "slurm-7.out").write_text(by(1, traceback()) + watchdog(0))
    assert [(each.kind, each.ranks) for each in load(STUCK, DONE).findings] == [("exception", (1,))]


def test_a_dump_runs_no_code(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="only plain data"):
        load([Trap()], DONE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entries", [7, [{"profiling_name": 1}], [entry(1) | {"frames": [None]}]])
def test_a_damaged_dump_is_named(load, entries):
    with pytest.raises(ValueError, match="nccl_trace_rank_1 is damaged"):
        load(DONE, entries)


def test_a_line_is_quoted_only_from_a_file_that_has_not_changed_since(load, tmp_path):
    (script := tmp_path / "train.py").write_text("dist.barrier()\n")
    stuck = entry(1, state="started") | {"frames": [{"name": "main", "filename": str(script), "line": 1}]}
    assert load([stuck], []).findings[0].locations[0].source == ""
    os.utime(script, (0, 0))
    assert load([stuck], []).findings[0].locations[0].source == "dist.barrier()"
