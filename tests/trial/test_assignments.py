"""A rank has what the notebook has set on the user's own modules. The notebook's own call is the oracle."""

import pytest
from live_kernel import Kernel

pytestmark = pytest.mark.kernel

SETTINGS = """import os
LR, EDITED, RANK, writer = 1, 1, os.environ.get("RANK"), None
OPTIONS, SIZES = {"lr": 1, "decay": {"rate": 1}, "rank": RANK}, [1]
class Config:
    lr = 1
    def scale(self):
        return 1
"""
TRAINING = """from project import settings
def read():
    return [settings.LR, settings.OPTIONS["lr"], settings.OPTIONS["decay"], settings.SIZES, settings.Config.lr,
            settings.Config().scale()]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "project").mkdir()
    (folder / "project/settings.py").write_text(SETTINGS)
    (folder / "training.py").write_text(TRAINING)
    (folder / "later.py").write_text("from project.settings import LR")
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    with Kernel(folder) as started:
        started.run("import threading, ddp_notebook as dn, project.settings, training\nfrom project import settings")
        yield started


def on_a_rank(kernel, function):
    kernel.run(f"trial = dn.trial({function}, nprocs=1, device='cpu')")
    return kernel.value("trial.ranks[0].value")


@pytest.mark.parametrize(
    "cell",
    [
        "settings.LR = 2",
        "project.settings.OPTIONS['decay']['rate'] *= 3",
        "settings.OPTIONS.update(lr=4)",
        "from project.settings import Config, SIZES\nConfig.lr = 5",
        "SIZES.append(6)",
        "Config.scale = lambda self: 7",
        "for name, value in {'LR': 8}.items(): setattr(settings, name, value)",
    ],
)
def test_a_rank_reads_what_the_notebook_reads(kernel, cell):
    before = kernel.value("training.read()")
    kernel.run(cell)
    assert on_a_rank(kernel, "training.read") == kernel.value("training.read()") != before


def test_all_else_is_as_the_file_has_it_now(kernel, folder):
    kernel.run("settings.OPTIONS.update(lr=9)\nsetattr(settings, 'LR', 9)")
    (folder / "project/settings.py").write_text(SETTINGS + "EDITED = 2\n")
    assert on_a_rank(kernel, "lambda: [settings.EDITED, settings.RANK, settings.OPTIONS['rank']]") == [
        2,
        "0",
        "0",
    ]


def test_a_module_that_imported_the_new_value_has_it(kernel):
    kernel.run("settings.LR = 0.5\nimport later")
    assert on_a_rank(kernel, "lambda: later.LR") == 0.5


def test_a_reproduction_sets_them_too(kernel, folder):
    kernel.run(
        "settings.LR = 0.125\ntrial = dn.trial(training.read, nprocs=1, device='cpu')\ndn.reproduce(trial, 'bug')"
    )
    assert "settings.LR = 0.125" in (folder / "bug/repro_ranks.py").read_text()


def test_a_value_that_cannot_be_sent_is_told_of_and_the_trial_runs(kernel):
    kernel.run("settings.writer = threading.Lock()\ntrial = dn.trial(training.read, nprocs=1, device='cpu')")
    assert kernel.value("trial.ok")
    assert "project.settings.writer" in kernel.value("' '.join(trial.notes)")
