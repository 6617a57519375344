"""Stop, pdb and stacks in a real kernel. These also run on Colab's old Jupyter stack."""

import re

import pytest
from trials import wait_for

pytestmark = pytest.mark.kernel

PROGRAMS = """
def naps():
    print("up")
    time.sleep(1000)

def pauses():
    if dist.is_initialized() and dist.get_rank() == 1:
        breakpoint()
        print("went on")
    if dist.is_initialized():
        dist.barrier()

def raises():
    torch.nn.Linear(3, 1)(torch.ones(4 if dist.get_rank() else 3))
"""


@pytest.fixture(scope="module", autouse=True)
def programs(kernel):
    kernel.run(f"{PROGRAMS}\n%ddp_start -n 2")
    yield
    kernel.run("%ddp_stop")


def run_with_a_queued_cell(kernel, code, answers=(), press_stop=False):
    """The cell, and whether the queued one ran."""
    kernel.run("ran, number = False, len(In)")
    cell = kernel.start(code, answers, stop_on_error=True)
    queued = kernel.start("ran = True")
    if press_stop:
        cell.wait(lambda cell: [0, "up"] in cell.widget[1].get("lines", ()))
        kernel.send_to_widget(cell.widget[0], {"do": "stop"})
    cell.wait()
    queued.wait()
    wait_for(lambda: kernel.run("print('taken')").text)  # ipykernel 6 goes on cancelling for a moment
    return cell, kernel.value("ran")


@pytest.mark.parametrize(
    "code",
    ["%ddp_trial naps\nran = True", "%ddp_compare naps\nran = True", "%%ddp\nnaps()", "ddp_notebook.trial(naps)"],
)
def test_stop_cancels_the_queued_cells_and_keeps_the_result(kernel, code):
    cell, ran = run_with_a_queued_cell(kernel, code, press_stop=True)
    assert not ran
    assert "stopped" in cell.text
    assert kernel.value("_.ok, 'stopped' in str(_), _._origin.cell == number") == (False, True, True)


@pytest.mark.parametrize(
    "code",
    [
        "%ddp_trial pauses",
        "%ddp_trial raises --pdb",
        "%ddp_compare pauses",
        "%%ddp\npauses()",
        "ddp_notebook.trial(pauses)",
    ],
)
def test_quitting_pdb_cancels_the_queued_cells(kernel, code):
    assert not run_with_a_queued_cell(kernel, code, ["q"])[1]


@pytest.mark.parametrize("code", ["%ddp_trial pauses", "%ddp_trial raises --pdb", "%%ddp\npauses()"])
def test_continuing_in_pdb_lets_the_queued_cells_run(kernel, code):
    assert run_with_a_queued_cell(kernel, code, ["c"])[1]


@pytest.mark.parametrize("code", ["%ddp_trial pauses", "%%ddp\npauses()"])
def test_at_a_prompt_stacks_are_taken_and_the_widget_can_answer(kernel, code):
    def stacks(cell):
        return "".join(html for title, html, _ in cell.widget[1]["panels"] if title == "Stacks")

    cell = kernel.start(code, [..., ...])
    cell.wait(lambda cell: cell.prompts and cell.widget[1].get("prompt"))
    kernel.send_to_widget(cell.widget[0], {"do": "stacks"})
    cell.wait(lambda cell: stacks(cell).count("s into the run") == 2)
    assert not re.search(r"(pdb|bdb|queue)\.py", stacks(cell))
    first = cell.widget[1]["prompt"]["number"]
    for _ in range(2):  # as by a double click
        kernel.send_to_widget(cell.widget[0], {"do": "answer", "number": first, "text": "p 6 * 7"})
    cell.wait(lambda cell: "42" in cell.widget[1]["prompt"].get("earlier", ""))
    kernel.send_to_widget(cell.widget[0], {"do": "answer", "number": first + 1, "text": "c"})
    assert cell.wait().error is None
    assert kernel.value("_.ok, _.ranks[1].log") == (True, "went on\n")


@pytest.mark.parametrize(
    ("code", "current"),
    [("%ddp_trial pauses", "pauses"), ("%ddp_trial raises --pdb", "raises"), ("%%ddp\npauses()", "pauses")],
)
def test_pdb_lists_none_of_our_frames_and_calls_a_cell_by_its_number(kernel, code, current):
    text = kernel.run(code, ["w", "c"]).text
    listed = re.findall(r"^([> ]) (\S+)\(\d+\)(\S+)\(\)$", text, re.MULTILINE)
    assert {function for mark, _, function in listed if mark == ">"} == {current}
    assert all(re.fullmatch(r"In\[\d+\]|.*/torch/.*", file) for _, file, _ in listed)


def test_stepping_past_the_end_of_the_users_code_ends_the_trial(kernel):
    kernel.run("def brief():\n    if dist.get_rank():\n        breakpoint()")
    cell = kernel.run("%ddp_trial brief", ["s"] * 3)
    assert kernel.value("_.ok")
    assert ".py(" not in cell.text
