"""Runs the tutorials and stores their outputs: `python notebooks/refresh.py [NOTEBOOK ...]`.

It also writes each one's badges and first code cell, which come from `ADDRESS`.
"""

import json
import os
import re
import sys
import sysconfig
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

# The project's address, as `https://github.com/OWNER/NAME`, and the only place that holds it. It has none yet.
ADDRESS = ""

FOLDER = Path(__file__).resolve().parent
_WIDGET = "application/vnd.jupyter.widget-view+json"
_BADGES = re.compile(r"\n\n\[!\[Open in Colab.*")
_FROM_WHEEL = """\
    wheels = sorted(glob.glob("ddp_notebook-*.whl"))
    if not wheels:
        raise RuntimeError("Upload a wheel of ddp_notebook beside this notebook. `pip wheel --no-deps .` builds one.")
    %pip install -q "{wheels[-1]}"
"""


def tutorials():
    return sorted(FOLDER.glob("*.ipynb"))


def setup_cell(notebook, address=ADDRESS):
    """It never installs the project by name: on a registry, that name may be a stranger's."""
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    source = "# Installs what is missing, as on Colab.\n" + "import glob\n" * (not address)
    source += 'import importlib.util\n\nif not importlib.util.find_spec("ddp_notebook"):\n'
    source += f'    %pip install -q "git+{address}"\n' if address else _FROM_WHEEL
    for package, wanted in {"lightning": "lightning", "tokenizers": '"tokenizers<1"'}.items():
        if re.search(rf"^(import|from) {package}\b", code, re.MULTILINE):
            source += f'if not importlib.util.find_spec("{package}"):\n    %pip install -q {wanted}\n'
    return source + "importlib.invalidate_caches()\n\n%load_ext ddp_notebook"


def stamp(notebook, name, address=ADDRESS):
    title, setup = notebook.cells[:2]
    title.source, setup.source = _BADGES.sub("", title.source), setup_cell(notebook, address)
    if address:
        repository = address.removeprefix("https://github.com/")
        colab = f"https://colab.research.google.com/github/{repository}/blob/main/notebooks/{name}"
        binder = f"https://mybinder.org/v2/gh/{repository}/HEAD?labpath=notebooks%2F{name}"
        title.source += f"\n\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({colab})"
        title.source += f" [![Open in Binder](https://mybinder.org/badge_logo.svg)]({binder})"


def run(notebook):
    """A copy with new outputs, as GitHub can draw them: no widgets, and no paths of this machine."""
    notebook = nbformat.from_dict(notebook)
    with tempfile.TemporaryDirectory() as scratch:
        # Without a kernel of its own making, `python3` could be one that the user has installed elsewhere.
        private = {name: os.path.join(scratch, ".private") for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR")}
        state = private["XDG_STATE_HOME"] = os.path.join(scratch, ".state")
        client = NotebookClient(notebook, timeout=240, record_timing=False, store_widget_state=False)
        client.execute(cwd=scratch, env=os.environ | private)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if not _is_passing(output)]
        text = json.dumps(notebook)
        shortened = {state: "~/.local/state", sysconfig.get_path("purelib"): "site-packages", scratch: "."}
        for folder, short in (shortened | {sys.prefix: "env", Path.home(): "~"}).items():
            text = text.replace(f"{folder}{os.sep}", f"{short}/")
    return nbformat.from_dict(json.loads(text))


def _is_passing(output):
    """A widget, or the place where a line of progress was."""
    data = output.get("data")
    return data is not None and (_WIDGET in data or not any(data.values()))


if __name__ == "__main__":
    for path in [Path(argument) for argument in sys.argv[1:]] or tutorials():
        print(path.name, flush=True)
        tutorial = nbformat.read(path, as_version=4)
        stamp(tutorial, path.name)
        nbformat.write(run(tutorial), path)
