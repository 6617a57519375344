import cloudpickle
import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_functions_sent_by_value(request, folder):
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)
