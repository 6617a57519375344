"""Rules of the source that no linter holds."""

import ast
import collections
import re
from pathlib import Path

import grimp
import pytest

import ddp_notebook

ROOT = Path(ddp_notebook.__file__).parent
# Reproductions carry this folder as plain torch, so it can use nothing of ours.
TREES = {
    str(file.relative_to(ROOT)): ast.parse(file.read_text())
    for file in ROOT.rglob("*.py")
    if file.parent.name != "assertions"
}


def test_no_class_name_is_used_twice():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(name.lstrip("_") for name in names).items() if count > 1] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("ddp_notebook", exclude_type_checking_imports=True, cache_dir=None)
    graph.remove_module("ddp_notebook")  # it loads its names on first use
    assert [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ] == []


def test_private_names_of_torch_are_reached_only_through_the_table():
    private = re.compile(r"\b(torch|dist|nn)(\.\w+)*\._(?!C$|_)\w+")
    uses = (
        (file, ast.unparse(node))
        for file, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, (ast.Attribute, ast.Import, ast.ImportFrom))
    )
    assert [(file, text) for file, text in uses if private.search(text)] == []


@pytest.mark.parametrize(
    "means", ["post_import_hook", r"mock\.patch(\.object|\.multiple)?\(", r"register_optimizer_step"]
)
def test_one_piece_patches_and_one_hooks_optimizers(means):
    users = {file for file, tree in TREES.items() if re.search(means, ast.unparse(tree))}
    assert users <= {"_internals/patching.py", "_taps/steps.py"}


def test_probes_patch_nothing():
    patches = re.compile(r"\b(patching|listeners)\.(wrap|replace)")
    listening = (file for file in TREES if file.startswith("_probes"))
    assert [file for file in listening if patches.search(ast.unparse(TREES[file]))] == []
