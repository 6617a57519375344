"""Takes the pictures in docs/images from the tutorials, in JupyterLab: `python tests/support/screenshots.py`."""

import tempfile
from pathlib import Path

import browsers
import nbformat

ROOT = Path(__file__).resolve().parents[2]
RUNNING = """
import time
from tqdm import trange

def train(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(9):
        for _ in trange(20, desc=f"epoch {epoch}", ncols=80):
            time.sleep(0.15 if rank == 1 else 0.03)
            loss = model(torch.randn(8, 4)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"loss {loss:.4f}")

%ddp_trial train
"""


def code_cells(name, count):
    cells = nbformat.read(ROOT / "notebooks" / name, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"][:count]


def save(notebook, name, element):
    notebook.page.add_style_tag(content=".dn-live { padding: 8px 12px; }")
    notebook.page.mouse.move(0, 0)
    element.evaluate("element => element.scrollIntoView({block: 'center'})")
    element.screenshot(path=ROOT / "docs" / "images" / name)


def main(lab):
    looks = {"width": 1080, "height": 1300, "scale": 1.5}
    for theme, name in (("light", "check.png"), ("dark", "check-dark.png")):
        notebook = lab.notebook(*code_cells("01_tour.ipynb", 4), theme=theme, **looks)
        output = [notebook.run(index) for index in (0, 1, 3)][-1]
        output.locator(".dn-canvas .culprit").last.click()
        save(notebook, name, output.locator(".dn-live"))
        notebook.close()

    notebook = lab.notebook(*code_cells("07_hang.ipynb", 2), RUNNING, **looks)
    notebook.run(0)
    widget = notebook.run(1).locator(".dn-live")
    widget.get_by_text("first difference").wait_for()
    save(notebook, "deadlock.png", widget)
    widget = notebook.start(2).locator(".dn-live")
    widget.get_by_role("log").get_by_text("epoch 2:").first.wait_for()
    save(notebook, "trial.png", widget)
    widget.get_by_role("button", name="Stop").click()
    notebook.finish()
    widget.get_by_role("tab", name="Step time").click()
    save(notebook, "steps.png", widget)
    notebook.close()

    notebook = lab.notebook(*code_cells("12_will_it_fit.ipynb", 3), **looks)
    output = [notebook.run(index) for index in range(3)][-1]
    save(notebook, "estimate.png", output.locator(".dn"))
    notebook.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, browsers.jupyterlab(folder) as lab:
        main(lab)
