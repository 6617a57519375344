import dataclasses
import os
import resource
import subprocess
import sys

import pytest
import torch
from markdown_it import MarkdownIt

import ddp_notebook
from ddp_notebook._environment import facts, hazards
from ddp_notebook._results import saved


@pytest.fixture(autouse=True)
def _no_distributed_variables(monkeypatch):
    for name in filter(facts.DISTRIBUTED_VARIABLE.fullmatch, list(os.environ)):
        monkeypatch.delenv(name)


@pytest.fixture
def calm():
    """This machine, with whatever it might be warned of put right."""
    changes = {"gpus": (), "shared_memory": None, "descriptors": None, "imported": frozenset(), "start_method": "fork"}
    return dataclasses.replace(facts.gather(), cuda_initialised=False, interfaces=("lo", "eth0"), **changes)


def test_table_has_versions_limits_and_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    result = ddp_notebook.environment()
    rows = dict(result.rows)
    assert (rows["torch"], rows["NCCL_DEBUG"]) == (torch.__version__, "INFO")
    assert rows["Descriptor limit"].startswith(str(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    assert {"Python", "CUDA", "NCCL", "GPUs", "lightning", "Start method", "Sharing strategy", "/dev/shm"} <= set(rows)
    assert saved.read(result.save(tmp_path / "env.json")) == result


def test_markdown_keeps_values_as_text_and_hides_what_is_private(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "a|b <img src=x> *c* _d_\n[e](f)")
    monkeypatch.setenv("NCCL_DEBUG_FILE", os.path.expanduser("~/nccl.log"))
    monkeypatch.setenv("TORCH_HUB_TOKEN", "do-not-show")
    html = MarkdownIt().enable("table").render(ddp_notebook.environment().markdown())
    assert "<td>a|b &lt;img src=x&gt; *c* _d_ [e](f)</td>" in html
    assert "<td>~/nccl.log</td>" in html
    assert "do-not-show" not in html


def test_gpus_are_read_from_nvidia_smi_and_the_process_is_left_as_it_was(tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'Tesla T4, 15360 MiB, 550.54.15'\n")
    tool.chmod(0o755)
    program = (
        "import multiprocessing, torch, ddp_notebook\n"
        "print(dict(ddp_notebook.environment().rows)['GPUs'])\n"
        "assert not torch.cuda.is_initialized()\n"
        "multiprocessing.set_start_method('spawn')"
    )
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == "0: Tesla T4, 15360 MiB (driver 550.54.15)"


T4 = (facts.Gpu("Tesla T4", "15360 MiB", "535.1"),)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shared_memory": (2**26, 2**26)}, "64 MiB"),
        ({"descriptors": (256, 4096), "sharing_strategy": "file_descriptor"}, "limit is 256"),
        ({"cuda_initialised": True}, "re-initialize"),
        ({"gpus": T4, "cuda": ""}, "without CUDA"),
        ({"gpus": T4, "cuda": "13.0"}, "needs 580"),
        ({"gpus": T4, "cuda": "12.8", "variables": {"CUDA_VISIBLE_DEVICES": ""}}, "hides every GPU"),
        ({"variables": {"CUDA_VISIBLE_DEVICES": "0,0"}}, "twice"),
        ({"variables": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, "torch": "2.13.0"}, "DETAIL"),
        ({"variables": {"WORLD_SIZE": "2"}}, "WORLD_SIZE"),
        ({"variables": {"MASTER_PORT": "http"}}, "not a port"),
        ({"variables": {"GLOO_SOCKET_IFNAME": "eth"}}, "lo, eth0"),
        ({"variables": {"NCCL_SOCKET_IFNAME": "ib"}}, "no network interface"),
        ({"variables": {"OMP_NUM_THREADS": "9999"}}, "more threads"),
        ({"imported": frozenset({"lightning.pytorch", "pytorch_lightning"})}, "Both"),
    ],
)
def test_setting_known_to_break_gets_one_warning(calm, changes, words):
    (finding,) = hazards.find(dataclasses.replace(calm, **changes))
    assert finding.severity == "warning"
    assert words in finding.message + finding.fix


@pytest.mark.parametrize(
    "variables",
    [{}, {"NCCL_SOCKET_IFNAME": "eth"}, {"NCCL_SOCKET_IFNAME": "^docker"}, {"RANK": "0", "TORCHELASTIC_RUN_ID": "a"}],
)
def test_sound_settings_get_no_warning(calm, variables):
    assert list(hazards.find(dataclasses.replace(calm, variables=variables))) == []
