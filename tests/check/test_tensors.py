import os
import resource
import shutil
import threading
import warnings

import check_objects as c
import psutil
import pytest
import torch
from real_transports import arrives, check, first_paths
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow


def locked_parameter():
    layer = nn.Linear(2, 2)
    layer.weight.guard = threading.Lock()
    return layer


def quietly(function, *args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args)


PARTS = {
    "non-leaf": lambda: torch.ones(2, requires_grad=True) * 2,
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(2, device="meta"),
    "dtype": lambda: torch.float16,
    "generator": torch.Generator,
    "locked parameter": locked_parameter,
    "weight norm": lambda: quietly(nn.utils.weight_norm, nn.Linear(2, 2)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    **(
        {"traced": lambda: quietly(torch.jit.trace, nn.Linear(2, 2), torch.ones(2))}
        if hasattr(torch.jit, "trace")
        else {}
    ),
    "optimizer": lambda: torch.optim.Adam(nn.Linear(2, 2).parameters()),
}


@pytest.mark.parametrize("transport", ["pickle", "deepcopy", "yaml"])
@pytest.mark.parametrize("name", PARTS)
def test_the_verdict_is_the_real_transports(name, transport):
    holder = c.Box(part=PARTS[name]())
    report = check(holder, transport)
    assert report.ok == arrives(holder, transport), report
    assert len(report.findings) == (not report.ok), report


def test_spawn_refuses_what_is_blamed_and_takes_all_the_rest():
    parts = {name: build() for name, build in PARTS.items()}
    blamed = [name for name, part in parts.items() if not check(part).ok]
    assert {"non-leaf", "generator"} <= set(blamed)
    assert not [name for name in blamed if arrives(parts[name], "spawn")]
    assert arrives([part for name, part in parts.items() if name not in blamed], "spawn")


def test_a_loaders_generator_is_one_finding_and_its_fix_works():
    loader = DataLoader(range(4), shuffle=True, generator=torch.Generator())
    (finding,) = check(loader).findings
    assert (finding.kind, finding.paths[0]) == ("temporary-tensor", "obj.generator")
    strategy = torch.multiprocessing.get_sharing_strategy()
    try:
        exec(check(loader).fix_cell, {"obj": loader})
        assert check(loader).ok
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)


def test_paths_go_through_layers_and_not_their_registries():
    model = nn.ModuleDict({"encoder": nn.Sequential(nn.ReLU(), nn.Linear(2, 2))})
    model["encoder"][1].last = model["encoder"][1](torch.ones(2))
    assert first_paths(check(model, name="model")) == ["model['encoder'][1].last"]


def test_shared_tensors_are_counted_once():
    weight = torch.zeros(1000)
    assert check(c.Box(a=weight, b=weight, view=weight[:10])).trees[0].nodes[0].tensor_bytes == 4000


def test_more_storages_than_descriptors_are_blamed_where_most_are():
    data = c.Box(rows=[torch.ones(1) for _ in range(300)], views=list(torch.ones(300)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        report, views = check(data), check(data.views)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(finding.kind, finding.paths) for finding in report.findings] == [("descriptor-limit", ("obj.rows",))]
    assert views.ok


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_tensors_that_outgrow_shared_memory_are_blamed():
    share = shutil.disk_usage("/dev/shm").total // 16 + 1
    data = c.Box(rows=[torch.empty(share, dtype=torch.uint8) for _ in range(16)])  # never touched, so they cost nothing
    assert [(finding.kind, finding.paths) for finding in check(data).findings] == [
        ("shared-memory-limit", ("obj.rows",))
    ]


@pytest.mark.gpu
def test_a_model_on_the_gpu_is_no_finding():
    model = nn.Linear(2, 2).cuda()
    assert check(model, ["spawn", "pickle", "deepcopy"]).ok
    assert {finding.kind for finding in check(model, "fork").findings} >= {"cuda-initialised", "cuda-tensor"}
