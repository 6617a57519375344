"""Classes and functions that travel by name, from the cells of a real kernel."""

import pytest
from live_kernel import Kernel

pytestmark = pytest.mark.kernel
START = """
import importlib, multiprocessing, sys, threading, types
import ddp_notebook as dn

def verdict(obj, transport="spawn"):
    return [(f.kind, f.paths[0], [str(at) for at in f.locations]) for f in dn.check(obj, transport=transport).findings]

def spawns(obj):
    child = multiprocessing.get_context("spawn").Process(target=id, args=(obj,))
    child.start()
    child.join()
    return child.exitcode == 0
"""


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(START)
        yield kernel


def test_a_class_from_a_cell_fails_under_spawn_alone_and_hides_nothing(kernel):
    kernel.run("\nclass Model:\n    pass\nmodel = Model()")
    assert kernel.value("verdict(model), spawns(model)") == ([("cell-definition", "obj", ["In[2], line 1"])], False)
    assert kernel.value("verdict(model, ['pickle', 'cloudpickle', 'deepcopy'])") == []
    assert "will work from a module, or as it is in a trial" in kernel.run("print(dn.check(model))").text
    kernel.run("model.guard = threading.Lock()")
    assert {path for _, path, _ in kernel.value("verdict(model)")} == {"obj", "obj.guard"}


def test_a_rerun_cell_leaves_old_objects_behind(kernel):
    kernel.run("class Model:\n    pass\nmodel = Model()")
    kernel.run("class Model:\n    pass")
    assert kernel.value("verdict([model], 'pickle')") == [("redefined", "obj[0]", ["In[2], line 1"])]


def test_a_module_is_judged_by_what_a_new_process_would_import(kernel, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/layers.py").write_text("class Layer:\n    pass\n")
    kernel.run("sys.path.append('hub')\nimport layers\nlayer = layers.Layer()")
    assert kernel.value("verdict(layer), spawns(layer)") == ([], True)
    kernel.run("sys.path.remove('hub')")
    assert kernel.value("verdict(layer)[0][0], spawns(layer)") == ("not-importable", False)
    kernel.run("sys.path.append('hub')")
    (tmp_path / "hub/layers.py").write_text("class Renamed:\n    pass\n")
    assert kernel.value("verdict(layer)[0][0], spawns(layer)") == ("not-importable", False)
