"""Every tutorial runs, fits in Binder's memory, and says what its stored outputs say."""

import contextlib
import re
import runpy
import threading
from pathlib import Path
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from live_kernel import Kernel

refresh = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "notebooks" / "refresh.py")))
each_tutorial = pytest.mark.parametrize("path", refresh.tutorials(), ids=lambda path: path.stem)
BINDER_MEMORY = 2_000_000_000


def verdicts(notebook):
    """The first line of each result and of each value, without the times."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    return [re.sub(r"[\d.]+ (m?s|min \d+ s)\b", "…", output.data["text/plain"].split("\n")[0]) for output in outputs]


@contextlib.contextmanager
def memory_samples():
    """The memory of the processes started inside the block, with shared pages counted once where Linux can tell."""
    samples, done, earlier = [], threading.Event(), set(psutil.Process().children(recursive=True))

    def sample():
        while not done.wait(0.25):
            samples.append(0)
            for process in set(psutil.Process().children(recursive=True)) - earlier:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_full_info()
                    samples[-1] += getattr(memory, "pss", memory.uss)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@pytest.mark.kernel
@each_tutorial
def test_it_runs_to_its_stored_verdicts_within_binders_memory(path):
    stored = nbformat.read(path, as_version=4)
    with memory_samples() as samples:
        fresh = refresh.run(stored)
    print(f"\n{path.stem} peaked at {max(samples) / 1e6:.0f} MB")
    assert verdicts(fresh) == verdicts(stored) != []
    assert "deprecated" not in str(fresh.cells)
    assert max(samples) < BINDER_MEMORY


@each_tutorial
def test_it_is_stored_as_github_can_draw_it(path):
    stored, text = nbformat.read(path, as_version=4), path.read_text(encoding="utf-8")
    nbformat.validate(stored)
    assert "widgets" not in stored.metadata
    assert "widget-view" not in text
    assert not re.findall(r"""(?<=[\s"'(;>])/(?:home|root|Users|tmp|work|opt)/\S*""", text)
    # Jupyter serves nothing above the folder that it was started on.
    assert set(re.findall(r"\]\(([\w./]+)\)", text)) <= {other.name for other in path.parent.iterdir()}
    refresh.stamp(stored, path.name)
    assert stored == nbformat.read(path, as_version=4)


def test_an_address_brings_badges_and_is_what_gets_installed():
    path = refresh.tutorials()[0]
    notebook = nbformat.read(path, as_version=4)
    for _ in range(2):
        refresh.stamp(notebook, path.name, "https://github.com/owner/name")
    assert notebook.cells[0].source.count(f"/github/owner/name/blob/main/notebooks/{path.name}") == 1
    assert '%pip install -q "git+https://github.com/owner/name"' in notebook.cells[1].source


@pytest.mark.kernel
def test_with_no_address_the_first_cell_asks_for_a_wheel_and_installs_that(tmp_path):
    setup = refresh.setup_cell(nbformat.v4.new_notebook(), address="")
    with Kernel(tmp_path) as kernel:
        kernel.run(
            "import importlib.util\n"
            "find, installs = importlib.util.find_spec, []\n"
            "importlib.util.find_spec = lambda name, *a: None if name == 'ddp_notebook' else find(name, *a)\n"
            "get_ipython().register_magic_function(lambda line: installs.append(line), magic_name='pip')"
        )
        assert "Upload a wheel" in kernel.run(setup, may_raise=True).error
        (tmp_path / "ddp_notebook-1.0-py3-none-any.whl").touch()
        kernel.run(setup)
        assert kernel.value("installs") == ['install -q "ddp_notebook-1.0-py3-none-any.whl"']
