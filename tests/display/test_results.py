"""What results say, as text and as HTML."""

import base64
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from display_samples import LOCK, deadlock, report, tree

from ddp_notebook._display import markup, outlines
from ddp_notebook._findings import Finding, Location
from ddp_notebook._results.report import Changes
from ddp_notebook._results.trial import Collective, Stack, StepTime


def html(result):
    return markup.render(outlines.outline(result))


def rows(result):
    return [re.split(r"\s{2,}", line.strip()) for line in str(result).splitlines()]


def test_a_report_says_what_where_why_and_what_to_type():
    second = replace(LOCK, message="trainer.file  (TextIOWrapper)\nIt is open.", fix="keep its path.")
    assert str(replace(report(), findings=(LOCK, second))).splitlines() == [
        "trainer cannot be sent by spawn: 2 things to change",
        "",
        "1. trainer.logger.lock  (lock)",
        "   A lock belongs to one process: cannot pickle '_thread.lock' object.",
        "   Fix: leave it out:",
        "       def __getstate__(self):",
        "           return {**self.__dict__, 'lock': None}",
        "",
        "2. trainer.file  (TextIOWrapper)",
        "   It is open.",
        "   Fix: keep its path.",
    ]


def test_code_in_a_fix_can_be_pasted_from_html():
    assert "<pre>def __getstate__(self):\n    return {" in html(report())


def test_undecided_is_never_called_fine():
    undecided = replace(report(), findings=(replace(LOCK, kind="undecided", severity="warning"),))
    assert str(undecided).startswith("Cannot tell whether trainer can be sent by spawn: 1 undecided")


def test_several_transports_add_a_table_of_culprits():
    trees = (*report().trees, tree((None, "trainer", "fine"), transport="yaml"))
    both = replace(report(), trees=trees)
    assert str(both).startswith("trainer cannot be sent by spawn:")
    assert rows(both)[2:4] == [["culprit", "spawn", "yaml"], ["trainer.logger.lock", "fails", "ok"]]


def test_changes_stand_beside_the_versions_that_changed():
    changes = Changes("before.json", (LOCK,), (replace(LOCK, paths=("trainer.old",)),), (("lightning", "2.5", "2.6"),))
    lines = rows(replace(report(), changes=changes))
    assert ["Since before.json: 1 broke, 1 mended"] in lines
    assert ["broke", "trainer.logger.lock"] in lines
    assert ["mended", "trainer.old"] in lines
    assert ["lightning", "2.5", "2.6"] in lines


def test_collectives_stand_side_by_side_and_the_parting_is_marked():
    assert ["group: default", "rank 0", "ranks 1-3"] in rows(deadlock())
    (marked,) = re.findall(r'<tr class="dn-marked">.*?</tr>', html(deadlock()))
    assert re.search(r"14.*first difference.*broadcast.*line 21.*barrier.*line 22", marked)


def test_identical_stacks_are_merged_and_library_frames_folded():
    text = str(replace(deadlock(), outcome="timed-out"))
    assert re.search(r"ranks 1-3:\n +In\[5\], line 22, in train\n +dist.barrier\(\)\n +torch/file0.py", text)
    assert text.count("… 5 library frames") == 2


def test_a_thousand_ranks_read_as_a_page():
    trial = deadlock(1024, odd=511, per_node=8)
    assert ["group: default", "ranks 0-510, 512-1023", "rank 511"] in rows(trial)
    assert [row[:2] for row in rows(trial) if "stopped" in row] == [
        ["128 nodes", "0-510, 512-1023"],
        ["gpu63", "511"],
    ]
    assert len(str(trial).splitlines()) < 60
    assert len(html(trial)) < 40_000


def test_a_thousand_ranks_that_all_differ_still_read_as_a_page():
    def apart(rank):
        where = Location("In[1]", rank.rank, "work()")
        calls = (Collective("default", 1, "all_reduce", f"float32[{rank.rank}]", where, parted=True),)
        state = "failed" if rank.rank == 777 else "stopped"
        return replace(rank, state=state, location=where, stacks=(Stack("main", (where,)),), collectives=calls)

    trial = deadlock(1024)
    trial = replace(trial, outcome="stopped", ranks=tuple(map(apart, trial.ranks)))
    assert ["777", "failed"] in [row[:2] for row in rows(trial)]
    assert len(str(trial).splitlines()) < 120


def test_ranks_are_grouped_by_node():
    table = [row[:2] for row in rows(deadlock(16, odd=9, per_node=8)) if "stopped" in row]
    assert table == [["gpu0", "0-7"], ["gpu1", "8, 10-15"], ["gpu1", "9"]]


def test_the_step_plot_names_a_straggler():
    page = html(deadlock(4, odd=2))
    assert "Rank 2 is the straggler: it works 48 ms a step longer than the rest, mostly loading data." in page
    plot = ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]))
    assert "data 50 ms · compute 22 ms · waiting 1 ms" in [text.text for text in plot.findall("{*}text")]


def test_one_slow_step_makes_no_straggler():
    trial = deadlock(2, odd=None)
    slow_start = replace(trial.ranks[1], steps=(StepTime(0, 0.0, 30.0, 0.0), *trial.ranks[1].steps))
    assert "straggler" not in html(replace(trial, ranks=(trial.ranks[0], slow_start)))


def test_a_killed_rank_shows_its_signal_or_exit_code():
    first, second = deadlock(2).ranks
    ranks = (replace(first, state="killed", exit_code=-9), replace(second, state="killed", exit_code=3))
    text = str(replace(deadlock(2), ranks=ranks))
    assert "killed by SIGKILL" in text
    assert "exited with 3" in text


def test_users_text_never_becomes_markup_or_control_codes():
    odd = '"><script>x</script>\x00\ud800\x1b[2J'
    where = Location(odd, 1, odd, odd)
    rank = replace(
        deadlock().ranks[0],
        **dict.fromkeys(["device", "node", "activity", "log", "log_file", "profile", "value_summary"], odd),
        location=where,
        stacks=(Stack(odd, (where,)),),
        collectives=(Collective(odd, 1, odd, odd, where, parted=True),),
    )
    finding = Finding(odd, "error", f"{odd}\n`{odd}`\n    {odd}", odd, (odd,), traceback=odd, aftermath=odd)
    trial = replace(deadlock(), target=odd, placement=odd, notes=(odd,), ranks=(rank,), findings=(finding,))
    changed = replace(report(), name=odd, findings=(finding,), changes=Changes(odd, (finding,), (), ((odd,) * 3,)))
    for result in (trial, changed):
        assert "<script" not in html(result)
        assert (html(result) + str(result)).replace("\n", "").replace("\xa0", "").isprintable()


def test_text_needs_neither_ipython_nor_graphviz_nor_torch():
    program = "import sys, display_samples as s; str(s.report()), str(s.deadlock()); print(*sys.modules)"
    support = Path(__file__).parents[1] / "support"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=support, capture_output=True, text=True, check=True)
    assert not {"IPython", "graphviz", "pygraphviz", "anywidget", "torch"} & set(loaded.stdout.split())
