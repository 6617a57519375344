"""A running trial's widget, and live ranks, in JupyterLab."""

import re

import browsers
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not browsers.chromium(), reason="needs Chromium on PATH")]
expect.set_options(timeout=30_000)

SETUP = """
%load_ext ddp_notebook
import logging, os, time
import lightning, torch, torch.distributed as dist

def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.05)

def two_places():
    print("first")
    while not os.path.exists("move"): time.sleep(0.05)
    print("second")
    while True: time.sleep(0.06)

def flood(rank):
    for number in range(30_000):
        print(f"line {number} of rank {rank}")
    while not os.path.exists("enough"):
        print("more")
        time.sleep(0.002)

def pauses(rank):
    if rank == 1:
        breakpoint()
    dist.barrier()

def with_a_slow_peer(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        time.sleep(0.2 * (rank == 0))
        model(torch.randn(4, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

class Logs(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, number):
        time.sleep(0.15)
        self.log_dict({f"a_long_metric_{n}": 1.0 for n in range(3)}, prog_bar=True)
        logging.getLogger("mine").warning(f"logged {number}")
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

def with_a_bar(rank):
    if rank == 0:
        logging.getLogger("mine").addHandler(logging.StreamHandler())
    bar = lightning.pytorch.callbacks.RichProgressBar()
    trainer = lightning.Trainer(max_epochs=1, devices=2, callbacks=bar, logger=False, enable_checkpointing=False)
    trainer.fit(Logs(), torch.utils.data.DataLoader(torch.randn(16, 2), 2))
"""
CELLS = {
    "setup": SETUP,
    "loop": "for turn in range(3):\n    %ddp_trial wait_for('never')",
    "queued": "print('ran', turn)",
    "kept": "print(_.outcome, turn)",
    "bar": "%ddp_trial with_a_bar",
    "flood": "%ddp_trial flood",
    "pdb": "%ddp_trial pauses",
    "stacks": "%ddp_trial two_places",
    "slow": "slow = %ddp_trial with_a_slow_peer\n"
    "print('waits', all(s.waiting > s.compute for s in slow.ranks[1].steps[2:]))",
    "stale": "from ddp_notebook._display.trial_widget import TrialWidget as W\nsend = W.send_state\n"
    "W.send_state = lambda *_, **__: None\n%ddp_trial dist.barrier()\nW.send_state = send",
    "start": "%ddp_start -n 2",
    "plot": "%%ddp\nimport matplotlib.pyplot as plt\nplt.plot([0, rank, 2])\nplt.show()\n'<b>' + 'text'",
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with browsers.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.notebook(*CELLS.values())
        notebook.lab = lab
        notebook.page.on("dialog", lambda dialog: dialog.accept())
        notebook.run(0)
        yield notebook
        assert notebook.errors == []


def start(notebook, name):
    return notebook.start(list(CELLS).index(name))


def run(notebook, name):
    return notebook.run(list(CELLS).index(name))


def headline(output):
    return output.locator(".dn-headline").locator("visible=true")


def test_an_interrupt_ends_a_loop_and_the_queued_cells_and_keeps_the_result(notebook):
    output = start(notebook, "loop")
    expect(output.get_by_text("time.sleep(0.05)").first).to_be_visible()
    queued = start(notebook, "queued")
    notebook.command("notebook:interrupt-kernel")
    expect(headline(output)).to_contain_text("was stopped")
    expect(output).to_contain_text("KeyboardInterrupt")
    expect(run(notebook, "kept")).to_have_text("stopped 0")
    expect(queued).to_have_text("")


def test_a_rich_bar_keeps_to_one_line_and_erases_nothing(notebook):
    output = run(notebook, "bar")
    output.get_by_role("tab", name="rank 0").click()
    log = output.get_by_role("log")
    expect(log).to_contain_text("4/4")
    lines = log.inner_text().splitlines()
    assert [line for line in lines if "logged" in line] == [f"logged {number}" for number in range(4)]
    (bar,) = (line for line in lines if "Epoch" in line)
    assert bar.count("a_long_metric") == 3


def test_a_flood_draws_few_rows_and_can_be_downloaded_while_it_runs_and_after(notebook):
    output = start(notebook, "flood")
    log = output.get_by_role("log")
    expect(log).to_contain_text("more")
    expect(output.get_by_role("tab", name="rank 1")).to_be_visible()
    assert log.locator(".dn-rows > div").count() <= 300
    with notebook.page.expect_download() as download:
        output.get_by_role("button", name="Download log").click()
    assert "line 0 of rank 1\n" in download.value.path().read_text()
    (notebook.lab.folder / "enough").touch()
    notebook.finish()
    output.get_by_role("tab", name="rank 0").click()
    log.evaluate("log => log.scrollTop = 0")
    expect(log).to_contain_text("earlier lines")
    with notebook.page.expect_download() as download:
        output.get_by_role("button", name="Download log").click()
    assert download.value.path().read_text().startswith("".join(f"line {n} of rank 0\n" for n in range(30_000)))


@pytest.mark.parametrize("how", ["stop", "quit"])
def test_leaving_pdb_stops_the_trial_with_no_finding(notebook, how):
    output = start(notebook, "pdb")
    prompt = output.locator(".jp-Stdin-input")
    expect(prompt).to_be_visible()
    expect(output.locator(".dn-live")).to_contain_text("debugging")
    if how == "stop":
        output.get_by_role("button", name="Stop").click()
    else:
        prompt.fill("quit")
        prompt.press("Enter")
    expect(headline(output)).to_have_text(re.compile(r"was stopped after .*steps\)$"))
    notebook.finish()
    expect(run(notebook, "kept")).to_contain_text("stopped")


def test_the_table_follows_a_rank_after_its_stacks_were_taken(notebook):
    output = start(notebook, "stacks")
    expect(output.get_by_role("log")).to_contain_text("first")
    output.get_by_role("button", name="Take stacks").click()
    expect(output.get_by_role("tabpanel")).to_contain_text("time.sleep(0.05)")
    (notebook.lab.folder / "move").touch()
    expect(output.locator(".dn-steady table")).to_contain_text("time.sleep(0.06)")
    output.get_by_role("button", name="Stop").click()
    notebook.finish()


def test_the_wait_for_a_slow_peers_buffers_is_drawn_as_waiting(notebook):
    output = run(notebook, "slow")
    expect(output).to_contain_text("waits True")
    output.get_by_role("tab", name="Step time").click()
    expect(output.get_by_role("tabpanel")).to_contain_text("Rank 0 is the straggler")


def test_a_widget_that_missed_its_state_gives_way_to_its_twin(notebook):
    output = run(notebook, "stale")
    expect(output.locator(".dn-live")).to_contain_text("Starting")
    expect(headline(output)).to_have_text(re.compile("finished in"))


def test_a_live_cell_shows_each_ranks_plot_and_no_widget(notebook):
    expect(run(notebook, "start")).to_contain_text("Live: 2 ranks")
    run(notebook, "plot")
    output = run(notebook, "plot")
    expect(output.locator("img")).to_have_count(2)
    expect(output).to_contain_text("[rank 1] '<b>text'")
