import inspect
import random
import sys
import types

import pytest

from ddp_notebook._internals import lookup, patching
from ddp_notebook._internals.lookup import MissingName, Name


def adding(letter):
    return lambda original, *args: original(*args) + letter


@pytest.fixture
def complaints(monkeypatch):
    monkeypatch.setattr(lookup, "_complain", (heard := []).append)
    return heard


@pytest.mark.parametrize("seed", range(20))
def test_patches_come_and_go_in_any_order_behind_one_wrapper(seed):
    dice, original = random.Random(seed), lambda text: text
    module, expected, patches, wrappers = types.ModuleType("theirs"), [], {}, set()
    module.say = original
    for letter in "abcdef":
        patches[letter] = patching.wrap((module, "say"), adding(letter), below=(below := dice.random() < 0.5))
        expected.insert(0 if below else len(expected), letter)
        wrappers.add(module.say)
    assert len(wrappers) == 1
    assert list(inspect.signature(module.say).parameters) == ["text"]
    for letter in dice.sample(expected, len(expected)):
        assert module.say("") == "".join(expected)
        assert patching.standing().count("theirs.say") == len(expected)
        patches[letter].close()
        expected.remove(letter)
    assert module.say is original


def test_a_wrapper_that_someone_else_put_on_top_stays():
    module = types.ModuleType("theirs")
    module.say = lambda: ""
    first = patching.wrap((module, "say"), adding("a"))
    module.say = lambda ours=module.say: ours() + "!"
    with patching.wrap((module, "say"), adding("b")):
        assert module.say() == "a!b"
        first.close()
    assert module.say() == "!"


def test_an_inherited_or_static_method_is_left_as_it_was():
    parent = type("Parent", (), {"say": lambda self: "", "tell": staticmethod(lambda: "")})
    child = type("Child", (parent,), {})
    with patching.wrap((child, "say"), adding("a")), patching.wrap((parent, "tell"), adding("b")):
        assert (child().say(), parent().say(), child().tell()) == ("a", "", "b")
    assert "say" not in vars(child)
    assert child().tell() == ""


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_module_is_patched_whenever_it_is_imported_and_in_its_package_too(tmp_path, monkeypatch, is_imported_first):
    (package := tmp_path / f"theirs{is_imported_first}").mkdir()
    (package / "__init__.py").write_text("from .inner import say")
    (package / "inner.py").write_text("def say(): return ''")
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported_first:
        __import__(package.name)
    with patching.wrap(f"{package.name}.inner:say", adding("a")):
        assert (package.name in sys.modules) == is_imported_first
        assert __import__(package.name).say() == "a"
    assert __import__(package.name).say() == ""


def test_a_missing_name_is_reported_and_not_patched(complaints):
    patching.wrap(Name("json:_gone", "reading"), adding("a"))
    patching.replace(Name("json:_gone_in_some_versions", optional=True), None)
    assert complaints == ["This version of json has no json._gone, which ddp_notebook needs for reading."]
    assert not hasattr(sys.modules["json"], "_gone")


def test_a_missing_name_raises_unless_it_has_a_spare(complaints):
    with pytest.raises(MissingName, match=r"no_such_module\.A\._b"):
        Name("no_such_module:A._b").read()
    assert Name("json:JSONDecoder._gone", spare=7, on_instances=True).of(object()) == 7
    assert len(complaints) == 1
