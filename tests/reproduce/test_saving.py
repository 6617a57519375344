"""An export replaces what an earlier one wrote, of any release, unless the user has edited it."""

import json
from pathlib import Path

import nbformat
import pytest

from ddp_notebook._display.blocks import Image
from ddp_notebook._reproduce import documents, saving
from ddp_notebook._reproduce.program import Program

FILES = ["ISSUE.md", "binder/environment.yml", "layers.py", "reproduction.ipynb"]


def todays():
    account = documents.Account("it fails", "findings", "", Image("<svg/>", ""), "| a |\n", "", [], [], [], [])
    program = Program(("import layers",), {"layers.py": "WIDTH = 2\n", "empty.py": ""})
    files = program.files | {documents.ISSUE: documents.issue(account), documents.BINDER: documents.binder({})}
    return files | {documents.NOTEBOOK: documents.notebook(program, {}, account, files)}


@pytest.fixture(params=["0.1", "0.2", "today"])
def exported(request, tmp_path):
    sample = Path(__file__).parent / "released" / f"{request.param}.json"
    saving.save(tmp_path, todays() if request.param == "today" else json.loads(sample.read_text()))
    return tmp_path


def names_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("was_run", [False, True])
def test_untouched_export_is_replaced_whole(exported, was_run):
    if was_run:
        notebook = nbformat.read(exported / documents.NOTEBOOK, as_version=4)
        notebook.cells[-1].outputs = [nbformat.v4.new_output("stream", text="failed")]
        notebook.cells.append(nbformat.v4.new_code_cell())
        nbformat.write(notebook, exported / documents.NOTEBOOK)
    saving.save(exported, dict.fromkeys(FILES, "new"))
    assert names_in(exported) == FILES
    assert {(exported / name).read_text() for name in FILES} == {"new"}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("ISSUE.md", "## To reproduce", "It began on Monday.\n\n## To reproduce"),
        ("ISSUE.md", "## Environment\n", "## Environment\n\nA laptop.\n"),
        ("ISSUE.md", "## Findings\n\n```text\n", "## Findings\n\n```text\nLook here:\n"),
        ("binder/environment.yml", "  - pip\n", "  - pip\n  - ffmpeg\n"),
        ("layers.py", "2", "3"),
        ("reproduction.ipynb", '"cells": [', '"cells": [{"cell_type": "markdown", "id": "a", "source": "Notes"},'),
    ],
)
def test_edited_file_is_named_and_nothing_is_written(exported, name, old, new):
    (exported / name).write_text((exported / name).read_text().replace(old, new, 1))
    before = {each: (exported / each).read_text() for each in names_in(exported)}
    with pytest.raises(ValueError, match=name):
        saving.save(exported, dict.fromkeys(FILES, "new"))
    assert {each: (exported / each).read_text() for each in names_in(exported)} == before
