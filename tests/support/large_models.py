"""Training programs for estimates, as their users would write them for real GPUs."""

import contextlib
import functools
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn

LLAMAS = {  # width, hidden width, layers, heads, heads of keys
    "tiny": (1024, 2816, 4, 8, 8),
    "7b": (4096, 11008, 32, 32, 32),
    "70b": (8192, 28672, 80, 64, 8),
}


def llama(size="tiny", **settings):
    import transformers

    width, hidden, layers, heads, key_heads = LLAMAS[size]
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        use_cache=False,
        **settings,
    )
    return transformers.LlamaForCausalLM(config)


def sharded_llama(size, tokens=4096, checkpoints=False):
    """FSDP2, with bf16 for computing and float32 for the weights and AdamW."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with torch.device("meta"):
        model = llama(size)
    if checkpoints:
        model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        batch = torch.randint(32000, (1, tokens), device="cuda")
        model(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.checkpoints = False

    def forward(self, x):
        if self.checkpoints:
            return torch.utils.checkpoint.checkpoint(self.mix, x, use_reentrant=False)
        return self.mix(x)

    def mix(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def weights_of(width, layers):
    """The bytes of a `stack` in float32."""
    return 4 * layers * (8 * width * width + 7 * width)


def stack(width, layers):
    return nn.Sequential(*(Block(width) for _ in range(layers)))


def train(
    wrapper="ddp",
    width=2048,
    layers=8,
    batch_size=8,
    *,
    device="cuda",
    optimizer="AdamW",
    kernels="fused",
    checkpoints=False,
    autocast=False,
    dtype=torch.float32,
    accumulation=1,
    bucket_view=False,
    steps=None,
    each_step=lambda model, loss: None,
    afterwards=lambda model: None,
):
    model = stack(width, layers).to(dtype)
    for block in model:
        block.checkpoints = checkpoints
    model = _wrapped(model, wrapper, device, bucket_view)
    options = {"fused": True} if kernels == "fused" else {"foreach": kernels == "foreach"}
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=1e-4, **options)
    for _ in itertools.count() if steps is None else range(steps):
        for _ in range(accumulation):
            with torch.autocast(device, torch.bfloat16) if autocast else contextlib.nullcontext():
                loss = model(torch.randn(batch_size, width, device=device, dtype=dtype)).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(model, loss)
    afterwards(model)


def _wrapped(model, wrapper, device, bucket_view):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=bucket_view)
    if wrapper == "fsdp1":
        policy = functools.partial(fsdp.wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block})
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=int(os.environ["LOCAL_RANK"]))
    if wrapper == "fsdp1 as one":
        return fsdp.FullyShardedDataParallel(model, device_id=int(os.environ["LOCAL_RANK"]))
    if wrapper == "none":
        return model.to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    if wrapper == "tensor":
        from torch.distributed.tensor import parallel

        for block in model.to(device):
            parallel.parallelize_module(
                block, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            )
        return model
    if wrapper == "fsdp2 as one":
        return fsdp.fully_shard(model, mesh=mesh)
    for part in (*(model.to(device) if wrapper == "whole, then fsdp2" else model), model):
        fsdp.fully_shard(part, mesh=mesh)
    return model
