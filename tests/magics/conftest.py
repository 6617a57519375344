import pytest
from live_kernel import Kernel


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("magics")) as kernel:
        kernel.run("%load_ext ddp_notebook")
        kernel.loaded_at_once = kernel.value("sorted(__import__('sys').modules)")
        kernel.run("import threading, time, types\nimport torch\nimport torch.distributed as dist\nimport ddp_notebook")
        yield kernel
