"""The manual's links lead somewhere, and it lists the functions, magics, flags and commands that there are."""

import inspect
import re
from pathlib import Path

import pytest

import ddp_notebook as dn
from ddp_notebook import _cli, _magics  # noqa: F401 (it defines the magics)
from ddp_notebook._magics.base import Magics

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def prose(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(PAGES[page]))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in PAGES[ROOT / "README.md"]] == []


@pytest.mark.parametrize("name", [name for name in dn.__all__ if inspect.isfunction(getattr(dn, name))])
def test_a_function_is_shown_with_its_parameters_and_defaults(name):
    shown = re.search(rf"(?ms)^{name}\(.*?\)(?= ->|  #|$)", PAGES[ROOT / "docs/api.md"])[0]
    exec(f"def {shown}: pass", documented := {})

    def parameters(function):
        return {each.name: (each.kind, each.default) for each in inspect.signature(function).parameters.values()}

    assert parameters(documented[name]) == parameters(getattr(dn, name))


def test_every_magic_flag_and_command_is_listed():
    page = PAGES[ROOT / "docs/display.md"]
    for kind in Magics.__subclasses__():
        for name, magic in inspect.getmembers(kind, lambda member: hasattr(member, "magic_kind")):
            flags = re.findall(r"(?m)(?:^  |, )(--[a-z-]+)(?![\w-])", magic.__doc__.partition("usage:")[2])
            assert [word for word in (f"%{name.removesuffix('_cell')}", *flags) if word not in page] == []
    assert [command for command in _cli._COMMANDS if f"ddp-notebook {command}" not in page] == []
