import inspect
import os
import re
import sys

import cloudpickle
import pytest
import trials


@pytest.fixture(autouse=True)
def _ship_test_functions_by_value(request):
    """A rank cannot import a test module, so its functions travel the way a cell's do."""
    is_trial_test = getattr(request.module, "run", None) is trials.run and request.module.__name__ in sys.modules
    if is_trial_test:
        cloudpickle.register_pickle_by_value(request.module)
    yield
    if is_trial_test:
        cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(autouse=True, scope="session")
def _keep_trials_files_out_of_the_home_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if marks & {"kernel", "browser"} and "gate" not in marks:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if torch.__version__ < "2.7" and re.search(
        r"fsdp|hybrid|fully_shard", item.name + inspect.getsource(item.function)
    ):
        pytest.skip("this torch runs FSDP2 only on GPUs")
    if not hasattr(torch.jit, "trace") and re.search(r"\[(script\]|TorchScript)", item.name):
        pytest.skip("this torch has no TorchScript")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """For the tests whose names and sources do not show that they use FSDP2."""
    import torch

    try:
        return (yield)
    except AssertionError as error:
        if torch.__version__ < "2.7" and "'Stream' object has no attribute 'record_event'" in str(error):
            pytest.skip("this torch runs FSDP2 only on GPUs")
        raise
