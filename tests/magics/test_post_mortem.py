"""%ddp_load and %ddp_attach, in a real kernel."""

import pytest
from live_kernel import WIDGET
from made_up_logs import by, steps, traceback

pytestmark = pytest.mark.kernel


def test_a_log_gets_a_trials_widget_once_with_its_text_as_text(kernel, tmp_path):
    (log := tmp_path / "last night.out").write_text(steps() + by(2, traceback("KeyError: '<b>labels'")))
    cell = kernel.run(f"folder = {str(tmp_path)!r}\n%ddp_load '{{folder}}/last night.out'  # why?")
    assert len(cell.shown(WIDGET)) == 1
    assert cell.text.count("Rank 2 raised KeyError") == 1
    assert "<b>labels" not in cell.html + str(cell.widget[1])
    assert [2, "step 0 loss 1.2"] in cell.widget[1]["lines"]
    assert not cell.widget[1]["running"]
    kernel.run(f"trial = %ddp_load {log}")
    assert kernel.value("trial.findings[0].ranks") == (2,)
    assert "Rank 2 raised KeyError" in kernel.run("%ddp_last").text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%ddp_load", "Name one file"),
        ("%ddp_load absent.out", "No such file"),
        ("%ddp_attach torchrun", "process id"),
        ("pid = 2**22 + 1\n%ddp_attach pid", "No process 4194305"),
    ],
)
def test_a_wrong_line_gets_one_sentence(kernel, line, words):
    cell = kernel.run(line, may_raise=True)
    assert words in cell.text
    assert "Traceback" not in cell.text
