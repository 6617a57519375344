"""The list of frameworks, held against the installed ones."""

import importlib
import subprocess
import sys

import pytest

from ddp_notebook._frameworks import FRAMEWORKS


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: type(framework).__name__)
def test_every_name_in_a_record_leads_somewhere(framework):
    for name in (*framework.trainers, *framework.launchers, *framework.settings):
        module, _, attribute = name.partition(":")
        assert module.partition(".")[0] in framework.packages
        if importlib.util.find_spec(module.partition(".")[0]):
            assert isinstance(getattr(importlib.import_module(module), attribute), type)


def test_the_lists_import_neither_torch_nor_a_framework():
    code = "import sys; from ddp_notebook import _check, _diagnose, _frameworks, _recording; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "lightning", "transformers", "accelerate"} & set(loaded)
