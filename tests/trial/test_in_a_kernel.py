import psutil
import pytest
from live_kernel import Kernel
from trials import is_gone, wait_for

pytestmark = pytest.mark.kernel

STUBBORN = """
def stubborn(rank):
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN)
    batches = iter(torch.utils.data.DataLoader(torch.ones(4), num_workers=1))
    print("ready", rank)
    dist.barrier()
    pathlib.Path(f"ready-{rank}").touch()
    time.sleep(1000)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel")


@pytest.fixture(scope="module")
def kernel(folder):
    with Kernel(folder) as started:
        started.run("%load_ext ddp_notebook\nimport ddp_notebook as dn")
        started.run("import dataclasses, pathlib, signal, time, torch, torch.distributed as dist")
        started.run(STUBBORN)
        yield started


def start_stubborn(kernel, folder):
    for file in folder.glob("ready-*"):
        file.unlink()
    cell = kernel.start("trial = dn.trial(stubborn, device='cpu')")
    wait_for(lambda: len(list(folder.glob("ready-*"))) == 2)
    return cell


def test_a_traceback_shows_the_cell_and_its_source(kernel):
    kernel.run("def train(rank):\n    return 1 / (rank - 1)")
    kernel.run("finding = dn.trial(train, device='cpu').findings[0]")
    file, line, source = kernel.value("dataclasses.astuple(finding.locations[0])[:3]")
    assert (line, source) == (2, "return 1 / (rank - 1)")
    assert kernel.value(f"{file}.startswith('def train')")
    assert f'File "{file}", line 2, in train\n    return 1 / (rank - 1)' in kernel.value("finding.traceback")


def test_a_cell_that_is_named_as_on_colab_is_still_told_by_its_number(kernel, folder):
    kernel.run(
        "compiler = get_ipython().compile\n"
        f"compiler.get_code_name = lambda raw, code, number: f'{folder}/ipython-input-{{abs(hash(code))}}.py'"
    )
    try:
        kernel.run("def on_colab(rank):\n    return 2 / (rank - 1)")
    finally:
        kernel.run("del compiler.get_code_name")
    assert "ipython-input-" in kernel.value("on_colab.__code__.co_filename")
    kernel.run("finding = dn.trial(on_colab, device='cpu').findings[0]")
    assert kernel.value(kernel.value("finding.locations[0].file")).startswith("def on_colab")


def test_a_cells_class_crosses_between_ranks_and_comes_back_untouched(kernel):
    kernel.run("@dataclasses.dataclass\nclass Score:\n    rank: int\n    def show(self): return self.rank")
    kernel.run(
        "def gather(rank):\n    scores = [None, None]\n    dist.all_gather_object(scores, Score(rank))\n"
        "    return scores\nmethod = Score.show\ntrial = dn.trial(gather, device='cpu')"
    )
    assert kernel.value("trial.ranks[0].value == [Score(0), Score(1)], Score.show is method") == (True, True)


def test_a_cell_body_shares_its_variables_with_the_notebooks_functions(kernel):
    kernel.run("scale = 1\ndef scaled(x): return x * scale")
    kernel.run("%%ddp_trial --device cpu\nscale = 10\nscaled(rank)")
    assert kernel.value("[rank.value for rank in _.ranks], scale") == ([0, 10], 1)


def test_breakpoint_opens_pdb_while_the_others_wait(kernel):
    kernel.run("def train(rank):\n    loss = 41 + rank\n    if rank == 1:\n        breakpoint()\n    dist.barrier()")
    answers = ["p loss", "!__import__('time').sleep(1.5)", "list", "continue"]
    cell = kernel.run("trial = dn.trial(train, device='cpu', timeout=1)", answers)
    assert cell.prompts[0].startswith("rank 1 (Pdb)")
    assert "42\n" in cell.text
    assert "loss = 41 + rank" in cell.text
    assert kernel.value("trial.ok, trial.findings") == (True, ())


def test_pdb_opens_on_the_users_frame_of_an_exception(kernel):
    kernel.run(
        "def train(rank):\n    width = 3 + rank\n    torch.nn.Linear(3, 1)(torch.ones(width))\n    dist.barrier()"
    )
    cell = kernel.run("trial = dn.trial(train, device='cpu', pdb=True)", ["p width * 11", "quit"])
    assert "44\n" in cell.text
    assert kernel.value("[(f.kind, f.ranks) for f in trial.findings]") == [("exception", (1,))]


def test_an_interrupt_ends_ranks_that_ignore_signals_and_returns_the_trial(kernel, folder):
    cell = start_stubborn(kernel, folder)
    template = {process.pid for process in psutil.Process(kernel.pid).children()}
    family = [process for process in psutil.Process(kernel.pid).children(recursive=True) if process.pid not in template]
    kernel.interrupt()
    assert cell.wait().error is None
    wait_for(lambda: all(map(is_gone, family)), seconds=5)  # the supervisor says goodbye before it exits
    assert kernel.value("trial.outcome, trial.ok, trial.findings") == ("stopped", False, ())
    assert kernel.value("'ready 1' in trial.ranks[1].log")
    assert kernel.value("trial.ranks[1].stacks[0].frames[-1].source") == "time.sleep(1000)"


def test_nothing_outlives_a_killed_kernel(kernel, folder):
    """It ends the shared kernel, so it comes last."""
    start_stubborn(kernel, folder)
    family = psutil.Process(kernel.pid).children(recursive=True)
    assert len(family) >= 6  # the template, a supervisor, two ranks and their workers
    kernel.kill()
    wait_for(lambda: all(map(is_gone, family)), seconds=5)
