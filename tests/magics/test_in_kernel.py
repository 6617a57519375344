"""The magics and the widgets' kernel side, in a real kernel. These also run on Colab's old Jupyter stack."""

import base64
import json
import re

import pytest
from live_kernel import WIDGET

pytestmark = [pytest.mark.kernel, pytest.mark.gate]

JOB = "job = types.SimpleNamespace(logger=types.SimpleNamespace(lock=threading.Lock()), weights=torch.ones(9))"
NAP = """
def nap(rank):
    print(f"rank {rank} is up")
    while True:
        time.sleep(0.05)
"""


def log(cell):
    return [tuple(line) for line in cell.widget[1].get("lines", ())]


def test_loading_the_extension_imports_nothing_heavy(kernel):
    assert not {"torch", "anywidget", "pygraphviz", "detect_secrets"} & set(kernel.loaded_at_once)


def test_check_shows_a_widget_a_static_picture_and_text_once(kernel):
    kernel.run(JOB)
    cell = kernel.run("%ddp_check job")
    assert len(cell.shown(WIDGET)) == 1
    assert cell.text.count("job cannot be sent by spawn: 1 thing to change") == 1
    assert "✕ .lock" in cell.widget[1]["drawing"]["svg"]
    assert "✕ .lock" in base64.b64decode(re.search(r'<img [^>]*base64,([^"]+)', cell.html)[1]).decode()
    assert "job.logger.lock" in cell.html
    assert not [output for output in cell.outputs if output["output_type"] == "stream"]


def test_a_magic_evaluates_to_its_result_and_sees_local_variables(kernel):
    kernel.run("def local(x):\n    report = %ddp_check {'k': [x]} -t pickle,deepcopy\n    return report")
    kernel.run("report = local(threading.Lock())")
    assert kernel.value("report.findings[0].paths") == ("{'k': [x]}['k'][0]",)
    assert "culprit" in kernel.run("report").text


def test_against_takes_a_file_or_a_variable(kernel):
    kernel.run(
        f"{JOB}\nbefore = ddp_notebook.check(job, name='job')\nbefore.save('before.json')\njob.logger.lock = None"
    )
    for earlier in ("before.json", "before"):
        assert re.search(r"mended +job.logger.lock", kernel.run(f"%ddp_check job --against {earlier}").text)


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("%ddp_check jbo", "Did you mean 'job'?"),
        ("%ddp_check job.loger", "Did you mean 'logger'?"),
        ("%ddp_check job --transprot yaml", "Did you mean '--transport'?"),
        ("%ddp_check job --transport yml", "Did you mean 'yaml'?"),
        ("%ddp_check job[", "not a Python expression"),
        ("%ddp_check", "Name the object to check"),
        ("%ddp_trial print -n two", "'two' is not a number of ranks"),
        ("%ddp_trial print --strategy dpp", "Did you mean"),
        ("%ddp_trial len('a')('b')", "Cannot run an int"),
        ("%ddp_trial missing.py", "missing.py"),
        ("%%ddp_trial print\npass", "runs its cell"),
        ("%ddp_env now", "unexpected 'now'"),
        ("%ddp_repro job folder", "job is not the result"),
    ],
)
def test_a_mistake_gets_one_line(kernel, typed, answer):
    kernel.run(JOB)
    (line,) = kernel.run(typed, may_raise=True).text.strip().splitlines()
    assert answer in line


def test_help_gives_examples_and_flags(kernel):
    text = kernel.value("get_ipython().object_inspect('%ddp_check')['docstring']")
    assert "%ddp_check trainer" in text
    assert "--transport NAME" in text


def test_a_trial_leaves_one_static_summary_with_the_end_of_each_log(kernel):
    kernel.run("def greet(rank, word):\n    print(f'\\x1b[31m<{word} {rank}>')\n    return rank * 2")
    cell = kernel.run("%ddp_trial greet('hello') -n 3")
    assert cell.text.count("on 3 ranks finished") == 1
    assert '<span style="color:#e0443e">&lt;hello 2&gt;</span>' in cell.html
    assert kernel.value("[rank.value for rank in _.ranks]") == [0, 2, 4]
    assert "on 3 ranks finished" in kernel.run("trial = %ddp_trial greet('hello') -n 3").text
    assert "on 3 ranks finished" in kernel.run("trial").text


def test_a_cell_runs_with_the_variables_it_uses_and_fails_at_its_own_line(kernel):
    kernel.run("divisors = [1, 0]")
    cell = kernel.run("%%ddp_trial -n 2\nrank = dist.get_rank()\n1 / divisors[rank]")
    assert re.search(r"In\[\d+\], line 3", cell.text)
    assert "ZeroDivisionError" in cell.html


def test_a_script_gets_its_own_flags(kernel):
    kernel.run("%%writefile job_script.py\nimport sys\nprint(sys.argv[1:])")
    kernel.run("trial = %ddp_trial -n 1 job_script.py -n 5 'a b'")
    assert kernel.value("[rank.log for rank in trial.ranks]") == ["['-n', '5', 'a b']\n"]
    cell = kernel.run("trial = %ddp_trial job_script.py --steps 2")
    assert cell.text.startswith("--steps went to the script")
    assert "%ddp_trial --steps ... job_script.py" in kernel.value("trial.notes[0]")


def test_the_newest_result_can_be_shown_again_whoever_made_it(kernel):
    kernel.run("%ddp_trial dist.get_rank()")
    assert "get_rank on 2 ranks finished" in kernel.run("%ddp_last").text
    kernel.run("later = ddp_notebook.trial(lambda: 1 / 0)")
    assert "ZeroDivisionError" in kernel.run("%ddp_last").text
    assert kernel.value("_ is later")


def test_stacks_and_stop_work_while_the_cell_runs(kernel):
    kernel.run(NAP)
    cell = kernel.start("%ddp_trial nap --timeout 100")
    cell.wait(lambda cell: {(0, "rank 0 is up"), (1, "rank 1 is up")} <= set(log(cell)))
    kernel.send_to_widget(cell.widget[0], {"do": "stacks"})
    cell.wait(lambda cell: any(title == "Stacks" and "in nap" in html for title, html, _ in cell.widget[1]["panels"]))
    assert cell.widget[1]["running"]
    kernel.send_to_widget(cell.widget[0], {"do": "stop"})
    assert "was stopped" in cell.wait().text
    assert kernel.value("_.outcome") == "stopped"


def test_the_panels_follow_a_running_trial(kernel):
    def drawn(cell):
        return {html for title, html, _ in cell.widget[1].get("panels", ()) if title == "Collectives"}

    cell = kernel.start("%%ddp_trial\nwhile True:\n    torch.distributed.barrier()\n    time.sleep(0.05)")
    first = drawn(cell.wait(drawn))
    assert "barrier" in drawn(cell.wait(lambda cell: drawn(cell) != first)).pop()
    assert cell.widget[1]["running"]
    kernel.send_to_widget(cell.widget[0], {"do": "stop"})
    assert "was stopped" in cell.wait().text


def test_a_flood_of_output_reaches_the_browser_bounded(kernel):
    kernel.run(
        "def flood(rank):\n"
        "    import os\n"
        "    os.write(1, b'\\xff\\xfe\\n')\n"
        "    for _ in range(100):\n"
        "        print('x' * 1_000_000 if rank else 'line\\n' * 10_000, end='')\n"
        "    print('\\nthe end')"
    )
    cell = kernel.run("%ddp_trial flood")
    assert {(0, "the end"), (1, "the end")} <= set(log(cell))
    assert max(len(json.dumps(message["content"])) for message in cell.messages) < 400_000
    assert len(cell.html) < 20_000


def test_old_widgets_are_closed(kernel):
    count = "len([comm for comm in get_ipython().kernel.comm_manager.comms])"
    show = "for _ in range(25):\n    display(ddp_notebook.check(1))"
    kernel.run(show)
    before = kernel.value(count)
    kernel.run(show)
    assert 0 < kernel.value(count) == before


def test_compare_shows_one_table(kernel):
    kernel.run("layer, batch = torch.nn.Linear(2, 1), torch.randn(4, 2)")
    cell = kernel.run("%ddp_compare layer(batch)")
    assert re.findall(r"^(\w+) +passed", cell.text, re.MULTILINE) == ["single", "dp", "ddp", "spawn"]


def test_env_shows_a_table_and_markdown(kernel):
    cell = kernel.run("%ddp_env")
    assert "<td>torch</td>" in cell.html
    assert "| torch |" in cell.html


def test_repro_takes_the_last_result_or_a_named_one(kernel):
    kernel.run(JOB)
    kernel.run("named = %ddp_check job")
    kernel.run("other = [threading.RLock()]")
    kernel.run("later = ddp_notebook.check(other, name='other')")
    kernel.run("last = %ddp_repro\nchosen = %ddp_repro named bug")
    assert kernel.value("[last.parent.name, chosen.parent.name]") == ["reproduction", "bug"]
    assert kernel.value("['other[0]' in last.read_text(), 'job.logger.lock' in chosen.read_text()]") == [True, True]
