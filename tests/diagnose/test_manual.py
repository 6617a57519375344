"""Each example in docs/faults.md causes its fault, is told what the page quotes, and is mended by its fix."""

import re
from pathlib import Path

import pytest
from manual import ENTRIES, MANUAL, OPTIONS, QUOTES, example
from trials import assert_healthy, run

from ddp_notebook._diagnose.faults import IGNORABLE


def tried(kind, sign, **options):
    Path("example.py").write_text(example(kind, sign))
    return run("example.py", **options)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ENTRIES)
def test_the_example_causes_the_fault_and_the_fix_mends_it(kind):
    faulty = tried(kind, "-", **OPTIONS.get(kind, {}))
    assert [finding.kind for finding in faulty.findings] == [kind], str(faulty)
    said = f"**{faulty.findings[0].severity.title()}.** {faulty.findings[0].message}"
    assert all(part in said for part in QUOTES[kind].replace("\n> ", " ").split(" … ")), said
    assert_healthy(tried(kind, "+"))


@pytest.mark.parametrize("kind", ["duplicate-data", "file-race", "unloaded-state"])
def test_a_kind_can_be_ignored(kind):
    assert_healthy(tried(kind, "-", ignore=kind))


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
