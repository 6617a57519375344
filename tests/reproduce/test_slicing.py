"""Each history marks the lines that `model` does not depend on."""

import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from ddp_notebook._reproduce import history, slicing

START = "import torch\nfrom torch import nn\nmodel = nn.Sequential(nn.Linear(2, 2))\n"
HISTORIES = {
    "looks and strangers": """
        import json  # no
        print(model)  # no
        size = sum(p.numel() for p in model.parameters())  # no
        other = nn.Linear(3, 3)  # no
        other.eval()  # no
        torch.ones(3).sum()  # no
        model  # no
    """,
    "stores and methods": """
        import threading
        model.lock = threading.Lock()
        model.eval()
        setattr(model, "name", "a")
    """,
    "aliases and loops": """
        first = model[0]
        first.note = 1
        second = model[0]  # no
        for layer in model.children(): layer.seen = True
        for layer in [nn.ReLU()]: layer.seen = True  # no
    """,
    "part that changes after it was handed over": """
        hooks = []
        model.hooks = hooks
        hooks.append(lambda: scale)
        scale = 2
    """,
    "training": """
        x = torch.ones(1, 2)
        mean = x.mean()  # no
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
    """,
    "functions that change their argument or a global": """
        def tag(module): module.tag = 1
        def name(module): return type(module).__name__  # no
        def freeze(): model.requires_grad_(False)
        tag(model)
        name(model)  # no
        freeze()
        wrapped = nn.utils.spectral_norm(model[0])
    """,
    "rebinding": """
        width = 1  # no
        width = 2
        rate = 0.1
        if width > 5: rate = 0.2
        model.sizes = (width, rate)
        width = 3  # no
    """,
    "class that was redefined": """
        class Head: pass
        model.head = Head()
        class Head: size = 2
    """,
    "settings of the process": """
        import os
        torch.manual_seed(0)
        os.environ["NCCL_UNUSED"] = "1"
        os.environ["UNRELATED_TOKEN"] = "x"  # no
        os.environ["WIDTH"] = "2"
        model.width = os.environ["WIDTH"]
    """,
    "shared settings": """
        sizes = {"out_features": 2}
        model.extra = nn.Linear(2, sizes["out_features"])
        other = nn.Linear(2, **sizes)  # no
        other.eval()  # no
    """,
    "copies": """
        import copy  # no
        twin = copy.deepcopy(model)  # no
        twin.eval()  # no
    """,
}


def sliced(cells, code="model"):
    namespace = {"__name__": "__main__", "get_ipython": mock.Mock()}
    transform = TransformerManager().transform_cell
    parsed = ["", *map(transform, cells)]
    with mock.patch.dict("os.environ"):
        for cell in parsed:
            exec(cell, namespace)
    shell = SimpleNamespace(history_manager=SimpleNamespace(input_hist_parsed=parsed), transform_cell=transform)
    return slicing.depends_on(code, history.statements(shell, len(cells)), namespace)


def texts(found):
    return [statement.text for statement in found.statements]


@pytest.mark.parametrize("name", HISTORIES)
def test_only_what_the_object_depends_on_is_kept(name):
    lines = (START + textwrap.dedent(HISTORIES[name]).strip()).splitlines()
    needed = [line for line in lines if not line.endswith("# no")]
    assert texts(sliced(lines)) == [line for line in needed if line != "import torch" or "torch." in "".join(needed)]


def test_function_gets_the_globals_that_it_will_see():
    found = sliced(
        ["rate = 1", "@staticmethod\ndef train(x):\n    # why\n    return x * rate", "x = 5; rate = 2"], "train"
    )
    assert texts(found) == ["@staticmethod\ndef train(x):\n    # why\n    return x * rate", "rate = 2"]


def test_import_keeps_only_the_names_in_use():
    found = sliced(["import json, os.path, sys as system", "from math import *", "a = system.maxsize + pi"], "a")
    assert texts(found) == ["import sys as system", "from math import *", "a = system.maxsize + pi"]


@pytest.mark.skipif(
    "getoutput" not in TransformerManager().transform_cell("names = !ls"),
    reason="IPython 7 cannot assign a shell escape from Python 3.12 on",
)
def test_timed_code_is_unwrapped_and_shell_escapes_are_taken_out():
    found = sliced(["!touch nothing", "names = !ls", "model = names"])
    assert texts(found) == ["names = None", "model = names"]
    assert found.statements[0].dropped == ("!ls",)
    assert texts(sliced(["%%time\nsize = 2", "%time model = size"])) == ["size = 2", "model = size"]


def test_name_that_no_statement_defines_is_missing():
    assert sliced(["globals()['size'] = 2", "model = [size]"]).missing == {"size"}
