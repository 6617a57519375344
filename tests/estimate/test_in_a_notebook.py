"""The magic, in a real kernel."""

import pytest
from live_kernel import Kernel

pytestmark = pytest.mark.slow
CELL = """%%ddp_estimate -n 1 --gpu 1 --largest {}
layer = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(layer.parameters())
layer({}).sum().backward()
optimizer.step()"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("estimates")) as kernel:
        kernel.run("%load_ext ddp_notebook\nimport torch\nrows = 8")
        kernel.run("def batch():\n    return torch.randn(rows, 1024, device='cuda')")
        yield kernel


@pytest.mark.parametrize("batch", ["torch.randn(rows, 1024, device='cuda')", "batch()"])
def test_the_largest_value_of_a_variable_that_the_cell_or_its_functions_read(kernel, batch):
    kernel.run(CELL.format("rows", batch), timeout=300)
    room = 2**30 * 15 / 16
    assert 0.85 * room < kernel.value("_.largest") * 2 * 4 * 1024 < room  # the batch and the output
    assert kernel.value("rows") == 8


def test_a_variable_that_the_cell_does_not_read_is_refused(kernel):
    assert (
        "must be a variable that the cell reads" in kernel.run(CELL.format("columns", "batch()"), may_raise=True).text
    )
