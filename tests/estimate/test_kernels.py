"""What CUDA would choose, by the rules in torch's sources."""

import contextlib

import pytest
import torch
from torch.nn import attention

import ddp_notebook as dn
from ddp_notebook._sizing import allocator

CUDNN, FLASH, EFFICIENT = "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"  # the members do not pickle


def kernel(allowed=(), *, masked=False, key_heads=8, keys=1024, **options):
    query = torch.randn(1, 8, 1024, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    key = torch.randn(1, key_heads, keys, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(1024, keys, dtype=torch.bool, device="cuda") if masked else None
    allowed = [getattr(attention.SDPBackend, name) for name in allowed]
    with attention.sdpa_kernel(allowed, set_priority=True) if allowed else contextlib.nullcontext():
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True, **options)
    mixed.sum().backward()
    torch.optim.SGD([query]).step()
    return next((name for name in ("Flash", "Cudnn", "Efficient") if name in mixed.grad_fn.name()), "math")


def on_ampere():
    assert kernel() == "Flash"
    assert kernel(masked=True) == kernel(is_causal=True, keys=512) == "Efficient"
    assert kernel(masked=True, key_heads=2) == ("Efficient" if torch.__version__ >= "2.14" else "math")


def when_told():
    assert [kernel([each]) for each in (CUDNN, EFFICIENT, "MATH")] == ["Cudnn", "Efficient", "math"]
    assert kernel([CUDNN, FLASH]) == "Cudnn"
    assert kernel([FLASH, CUDNN]) == "Flash"


def on_hopper():
    is_preferred = torch.__version__ >= "2.11"
    assert kernel(masked=True, key_heads=2) == ("Cudnn" if is_preferred else "math")
    assert kernel() == ("Cudnn" if is_preferred else "Flash")
    assert kernel(dropout_p=0.1) == "Flash"


@pytest.mark.slow
@pytest.mark.parametrize(("program", "gpu"), [(on_ampere, "A100-80GB"), (when_told, "A100-80GB"), (on_hopper, "H100")])
def test_attention_takes_the_kernel_that_cuda_would(program, gpu):
    result = dn.estimate(program, nprocs=1, gpu=gpu)
    assert not result.findings, result


@pytest.mark.parametrize(
    ("settings", "reserved"), [("", 300), ("garbage_collection_threshold:0.6, max_split_size_mb:128", 600)]
)
def test_a_block_past_max_split_size_serves_only_a_request_of_about_its_size(settings, reserved, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    cache = allocator.chosen()(None)
    for size in (300, 290, 100, 200):
        cache.free(cache.allocate(size * allocator.MIB, stream=0))
    assert cache.reserved == reserved * allocator.MIB


@pytest.mark.parametrize(("version", "is_heeded"), [("2.9.1", False), ("2.10.0", True)])
def test_the_newer_name_of_the_allocators_settings_counts_only_where_torch_reads_it(version, is_heeded, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert (allocator.chosen() is allocator.ExpandableAllocator) == is_heeded
