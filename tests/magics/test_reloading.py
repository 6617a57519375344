"""JupyterLab's page is reloaded, and its kernel restarted, in the middle of things."""

import json

import browsers
import pytest
from playwright.sync_api import expect

pytestmark = [
    pytest.mark.browser,
    pytest.mark.slow,
    pytest.mark.skipif(not browsers.chromium(), reason="needs Chromium on PATH"),
]
expect.set_options(timeout=60_000)

SETUP = """
%load_ext ddp_notebook
import os, time
import torch.distributed as dist

def obeys():
    print("waiting")
    while not os.path.exists("order"):
        time.sleep(0.05)
    assert os.listdir("order") == []

def pauses(rank):
    if rank == 1:
        breakpoint()
    dist.barrier()
"""
TRIAL, PDB, LIVE = 1, 2, 3


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with browsers.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.notebook(SETUP, "%ddp_trial obeys", "%ddp_trial pauses", "%%ddp\n'old'")
        notebook.page.on("dialog", lambda dialog: dialog.accept())
        notebook.run(0)
        yield notebook
        assert notebook.errors == []


def headline(output):
    return output.locator(".dn-headline").locator("visible=true")


def test_a_reload_replaces_an_earlier_green_by_the_running_trial_and_then_by_its_result(notebook):
    order, aside = notebook.path.with_name("order"), notebook.path.with_name("aside")
    order.mkdir()
    output = notebook.run(TRIAL)
    expect(headline(output)).to_contain_text("finished in")
    notebook.command("docmanager:save")
    order.rename(aside)
    (aside / "fail").touch()
    expect(notebook.start(TRIAL).get_by_role("log")).to_contain_text("waiting")
    notebook.reload()
    expect(headline(output)).to_contain_text("has been running")
    expect(output.get_by_role("button", name="Stop")).to_be_enabled()
    aside.rename(order)
    expect(headline(output)).to_contain_text("failed after")
    expect(output.locator(".dn-twin")).to_have_count(1)
    notebook.command("docmanager:save")
    saved = json.dumps(json.loads(notebook.path.read_text())["cells"][TRIAL]["outputs"])
    assert "failed after" in saved
    assert "finished in" not in saved
    assert "No result" not in saved
    order.rename(aside)


def test_a_reload_at_a_prompt_finds_the_prompt_and_the_cells_that_ended_unsaved(notebook):
    notebook.type(LIVE + 1, "%ddp_start -n 2")
    notebook.run(LIVE + 1)
    notebook.type(LIVE, "%%ddp\n'edited'")
    notebook.run(LIVE)
    output = notebook.start(PDB)
    expect(output.locator(".jp-Stdin-input")).to_be_visible()
    expect(output.get_by_label("Command for pdb")).to_be_hidden()
    notebook.reload()
    expect(output.get_by_role("button", name="Stop")).to_be_enabled()
    output.get_by_label("Command for pdb").fill("p rank + 41")
    output.get_by_label("Command for pdb").press("Enter")
    expect(output.locator(".dn-pdb")).to_contain_text("42")
    output.get_by_label("Command for pdb").fill("c")
    output.get_by_label("Command for pdb").press("Enter")
    expect(headline(output)).to_contain_text("finished in")
    expect(notebook.output(LIVE)).to_contain_text("with this text")
    expect(notebook.output(LIVE)).to_contain_text("[ranks 0-1] 'edited'")


def test_a_comparison_in_a_cell_that_was_never_saved_comes_back_and_can_be_stopped(notebook):
    notebook.type(LIVE + 1, "%ddp_compare obeys")
    output = notebook.start(LIVE + 1)
    expect(output.get_by_role("log")).to_contain_text("waiting")
    notebook.reload()
    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("The comparison was stopped")
    expect(output.get_by_role("button", name="Stop")).to_have_count(0)


def test_a_reload_while_another_cell_keeps_the_kernel_busy_brings_the_newest_result(notebook):
    notebook.run(LIVE)
    notebook.command("docmanager:save")
    notebook.type(LIVE, "%%ddp\n'newer'")
    notebook.run(LIVE)
    notebook.type(LIVE + 1, "obeys()")
    expect(notebook.start(LIVE + 1)).to_contain_text("waiting")
    notebook.reload()
    expect(notebook.output(LIVE)).to_contain_text("[ranks 0-1] 'newer'")
    notebook.command("notebook:interrupt-kernel")
    notebook.wait_for_kernel()


def test_after_a_restart_nothing_reads_as_running_or_as_a_missing_widget(notebook):
    output = notebook.start(TRIAL)
    expect(output.get_by_role("log")).to_contain_text("waiting")
    notebook.command("docmanager:save")
    notebook.restart()
    expect(headline(output)).not_to_contain_text("running")
    expect(output.get_by_role("button", name="Stop")).to_be_hidden()
    notebook.reload()
    expect(headline(output)).to_contain_text("No result")
    expect(headline(notebook.output(PDB))).to_contain_text("finished in")
    expect(notebook.output(PDB)).to_contain_text("%ddp_last")
    expect(notebook.page.get_by_text("model not found").locator("visible=true")).to_have_count(0)
