"""JupyterLab in Chromium, used as a person would use it."""

import re

import browsers
import nbconvert
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not browsers.chromium(), reason="needs Chromium on PATH")]
expect.set_options(timeout=60_000)

SETUP = """
%load_ext ddp_notebook
import threading, time
import lightning

trainer = lightning.Trainer(logger=False, profiler="simple")
trainer.profiler.lock = threading.RLock()

def nap(rank):
    print(f"<b>rank {rank} is up</b>, $1 or $2")
    print(f"step of {rank}")
    while True:
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with browsers.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        notebook = lab.notebook(SETUP, "%ddp_check trainer -t spawn yaml", "%ddp_trial nap --timeout 200")
        notebook.lab = lab
        notebook.run(0)
        yield notebook
        assert notebook.errors == []


def node(output, path):
    return output.get_by_role("treeitem", name=re.compile(rf"^{re.escape(path)},"))


def test_clicking_a_culprit_shows_its_fix_and_the_tree_can_be_saved(notebook):
    output = notebook.run(1)
    node(output, "trainer.profiler.lock").click()
    expect(output.locator(".dn-detail[aria-live]")).to_contain_text(re.compile("cannot pickle.*Fix:"))
    expect(output.get_by_alt_text("The objects in trainer")).to_be_hidden()

    output.get_by_role("button", name="Copy path").click()
    expect(output.get_by_role("button", name="Copied")).to_be_visible()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "trainer.profiler.lock"
    for name, start in (("SVG", "<svg"), ("DOT", "digraph")):
        with notebook.page.expect_download() as download:
            output.get_by_role("button", name=name).click()
        saved = download.value.path().read_text()
        assert saved.startswith(start)
        assert "✕ .lock" in saved


def test_the_tree_unfolds_searches_zooms_pans_and_switches_transport(notebook):
    output = notebook.run(1)
    expect(node(output, "trainer.callbacks")).to_have_count(0)
    output.get_by_role("searchbox").fill("ModelCheckpoint")
    output.get_by_role("searchbox").press("Enter")
    expect(output.locator(".dn-path")).to_contain_text("callback")

    shown = output.get_by_role("treeitem").count()
    output.get_by_role("treeitem", name="more in trainer.profiler").click()
    expect(output.get_by_role("treeitem")).not_to_have_count(shown)

    before = node(output, "trainer").bounding_box()
    output.get_by_title("Zoom out").click()
    smaller = node(output, "trainer").bounding_box()
    assert smaller["width"] < before["width"]
    x, y = smaller["x"] + 5, smaller["y"] + 5
    notebook.page.mouse.move(x, y)
    notebook.page.mouse.down()
    notebook.page.mouse.move(x + 40, y, steps=2)
    notebook.page.mouse.up()
    assert node(output, "trainer").bounding_box()["x"] == pytest.approx(smaller["x"] + 40, abs=1)

    output.get_by_role("tab", name="yaml").click()
    expect(output.get_by_role("treeitem").first).to_have_attribute("aria-label", re.compile("goes through"))


WIDE = """
%load_ext ddp_notebook
import threading, types, torch
encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 48)
encoder.layers[40].self_attn.out_proj.statistics_of_the_attention = types.SimpleNamespace(guard=threading.Lock())
job = types.SimpleNamespace(encoder_of_the_source_text=encoder, log=open("log.txt", "w"))
"""


@pytest.mark.parametrize("width", [500, 1400])
def test_a_wide_tree_and_the_transports_table_open_legibly(notebook, width):
    check = "%ddp_check job.encoder_of_the_source_text -t all"
    own = notebook.lab.notebook(WIDE, check, width=width)
    own.run(0)
    output = own.run(1)
    culprit = output.get_by_role("treeitem", name=re.compile(r"\.guard,"))
    expect(culprit).to_be_visible()
    own.page.wait_for_timeout(300)
    box, canvas = culprit.bounding_box(), output.locator(".dn-canvas").bounding_box()
    assert canvas["x"] <= box["x"] < box["x"] + box["width"] <= canvas["x"] + canvas["width"]
    assert canvas["y"] <= box["y"] < box["y"] + box["height"] <= canvas["y"] + canvas["height"]
    assert culprit.locator("text").first.bounding_box()["height"] >= 12
    table = output.locator(".dn-stacks")
    assert table.evaluate("table => table.scrollWidth <= table.clientWidth")
    assert table.locator("td").first.bounding_box()["height"] < 100

    output.get_by_role("searchbox").fill("model.layers.3")
    output.get_by_role("searchbox").press("Enter")
    expect(output.locator(".dn-path")).to_have_text("job.encoder_of_the_source_text.layers[3]")
    box = node(output, "job.encoder_of_the_source_text.layers[3]").bounding_box()
    assert canvas["x"] <= box["x"] < box["x"] + box["width"] <= canvas["x"] + canvas["width"]
    own.close()


def test_the_tree_finds_layers_offers_a_fix_and_says_when_the_kernel_is_gone(notebook):
    own = notebook.lab.notebook(WIDE, "%ddp_check job -t pickle fork", "%ddp_fix")
    own.run(0)
    output = own.run(1)
    expect(output.get_by_role("tab", name="⚠ fork")).to_be_visible()
    output.get_by_role("tab", name="fork").click()
    expect(output.locator(".dn-verdict")).to_contain_text("by fork: 1 warning. What is to change is under pickle")
    expect(node(output, "job.log")).to_have_attribute("aria-label", re.compile("warning"))
    output.get_by_role("searchbox").fill("model.layers.47.linear1")
    output.get_by_role("searchbox").press("Enter")
    expect(output.locator(".dn-path")).to_have_text("job.encoder_of_the_source_text.layers[47].linear1")

    output.get_by_role("button", name="Fix", exact=True).click()
    expect(output.locator(".dn-fix pre")).to_contain_text("send_as(")
    own.run(2)
    expect(own.page.locator(".jp-Notebook .jp-Cell").nth(3)).to_contain_text("def send_as")

    own.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(output.get_by_role("alert")).to_contain_text("The kernel has restarted")
    expect(output.get_by_role("searchbox")).to_be_disabled()
    node(output, "job.log").click()
    expect(output.locator(".dn-path")).to_have_text("job.log")
    own.close()


def test_the_tree_works_by_keyboard(notebook):
    output, keyboard = notebook.run(1), notebook.page.keyboard
    output.get_by_role("button", name="DOT").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight"):
        keyboard.press(key)
    expect(output.locator(".dn-path")).to_have_text("trainer.profiler.lock")
    keyboard.press("ArrowLeft")
    keyboard.press("ArrowLeft")
    expect(node(output, "trainer.profiler.lock")).to_have_count(0)
    keyboard.press("Enter")
    expect(node(output, "trainer.profiler.lock")).to_be_visible()


def test_a_running_trial_shows_lines_and_stacks_and_stops(notebook):
    output = notebook.start(2)
    log = output.get_by_role("log")
    expect(log).to_contain_text("<b>rank 1 is up</b>, $1 or $2")
    expect(log).to_contain_text("step of 0")
    output.get_by_role("tab", name="rank 1").click()
    output.get_by_role("searchbox").fill("STEP")
    expect(log).to_have_text("step of 1")

    output.get_by_role("button", name="Take stacks").click()
    expect(output.get_by_role("tabpanel")).to_contain_text("time.sleep(0.05)")
    expect(output.locator(".dn-live .dn-headline")).to_contain_text("has been running")
    output.get_by_role("button", name="Stop").click()
    expect(output.locator(".dn-live .dn-headline")).to_contain_text("was stopped")
    notebook.finish()
    expect(output.locator(".dn-twin")).to_be_hidden()


def test_the_picture_and_the_fix_survive_in_a_reopened_notebook_and_in_html(notebook):
    notebook.run(1).get_by_role("tree").wait_for()
    notebook.command("docmanager:save")
    copy = notebook.path.with_name("copy.ipynb")
    copy.write_bytes(notebook.path.read_bytes())
    reopened = notebook.lab.open(copy.name)
    output = reopened.output(1)
    expect(output.get_by_alt_text("The objects in trainer")).to_be_visible()
    expect(output.get_by_text("Fix:")).to_be_visible()
    assert "model not found" not in output.inner_text()
    reopened.close()

    html, _ = nbconvert.HTMLExporter(template_name="basic").from_filename(copy)
    assert 'src="data:image/svg+xml;base64,' in html
    assert "trainer.profiler.lock" in html
