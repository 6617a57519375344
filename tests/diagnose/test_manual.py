"""Each example in docs/faults.md causes its fault, and its fix mends it."""

import re
from pathlib import Path

import pytest
from trials import assert_healthy, run

from ddp_notebook._diagnose.faults import IGNORABLE

MANUAL = (Path(__file__).parents[2] / "docs" / "faults.md").read_text()
PREAMBLE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
ENTRIES = dict(re.findall(r"### `([\w-]+)`\n\n```diff\n(.*?)```", MANUAL, re.DOTALL))
OPTIONS = {"nothing-ran": {"steps": 2}, "stall": {"timeout": 4}}


def tried(kind, left_out, **options):
    lines = [line[1:] for line in ENTRIES[kind].splitlines() if not line.startswith(left_out)]
    Path("example.py").write_text(
        PREAMBLE.replace("rank = ", 'dist.init_process_group("gloo")\nrank = ', 1) + "\n".join(lines)
    )
    return run("example.py", **options)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ENTRIES)
def test_the_example_causes_the_fault_and_the_fix_mends_it(kind):
    faulty = tried(kind, "+", **OPTIONS.get(kind, {}))
    assert [finding.kind for finding in faulty.findings] == [kind], str(faulty)
    assert_healthy(tried(kind, "-"))


@pytest.mark.parametrize("kind", ["duplicate-data", "file-race", "unloaded-state"])
def test_a_kind_can_be_ignored(kind):
    assert_healthy(tried(kind, "+", ignore=kind))


def test_every_entry_starts_with_an_example():
    assert re.findall(r"### `([\w-]+)`", MANUAL) == re.findall(r"### `([\w-]+)`\n\n```", MANUAL)
    assert set(IGNORABLE) - set(re.findall(r"### `([\w-]+)`", MANUAL)) == {
        "data-alias",
        "lost-write",
        "not-split",
        "shared-write",
        *("expected-difference", "explained-difference", "unexplained-difference"),
    }


@pytest.mark.parametrize(
    ("ignore", "words"), [(["file_race"], "file-race"), (3, "list of kinds"), ("killed", "ignore")]
)
def test_what_cannot_be_ignored_is_refused(ignore, words):
    with pytest.raises(ValueError, match=words):
        run(print, ignore=ignore)
