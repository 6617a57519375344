"""The examples of Lightning's guides to FSDP and to tensor parallelism, on random data of the same shape."""

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.demos import Transformer
from table import Figure, show
from torch import nn
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader, TensorDataset

WORDS, LENGTH = 33278, 35  # of WikiText-2, as Lightning cuts it up
WIDTH = 8192


class Writer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Transformer(WORDS, ninp=1024, nhead=64, nhid=4096, nlayers=32)

    def training_step(self, batch):
        return nn.functional.nll_loss(self.net(*batch), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def language_model(by_hand=False, old_adam=False, **sharding):
    if old_adam:  # until July 2023, Adam added epsilon into a second copy of its denominators
        update = torch._foreach_addcdiv_
        torch._foreach_addcdiv_ = lambda weights, above, below, rate: update(
            weights, above, torch._foreach_add(below, 0), rate
        )
    strategies = (lightning.fabric if by_hand else lightning.pytorch).strategies
    layers = {nn.TransformerEncoderLayer, nn.TransformerDecoderLayer}
    strategy = strategies.FSDPStrategy(auto_wrap_policy=layers, **sharding) if sharding else "ddp"
    batches = DataLoader(TensorDataset(*torch.randint(WORDS, (2, 20, LENGTH))))
    if not by_hand:
        lightning.Trainer(accelerator="cuda", devices=2, strategy=strategy, max_epochs=1).fit(Writer(), batches)
        return
    fabric = lightning.Fabric(accelerator="cuda", devices=2, strategy=strategy)
    fabric.launch()
    net = fabric.setup(Writer().net)
    optimizer = fabric.setup_optimizers(torch.optim.Adam(net.parameters()))
    for source, target in map(fabric.to_device, batches):
        fabric.backward(nn.functional.nll_loss(net(source, target), target.flatten()))
        optimizer.step()
        optimizer.zero_grad()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.down, self.up = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, features):
        return self.down(nn.functional.silu(self.gate(features)) * self.up(features))


def split(net, mesh):
    styles = {"gate": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel(), "up": parallel.ColwiseParallel()}
    return parallel.parallelize_module(net, mesh["tensor_parallel"], styles)


def tensor_parallel(devices):
    fabric = lightning.Fabric(accelerator="cuda", devices=devices, strategy=ModelParallelStrategy(split))
    fabric.launch()
    net = fabric.setup(Gated())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(net.parameters(), foreach=True))
    for features in fabric.setup_dataloaders(DataLoader(torch.randn(64, WIDTH), batch_size=8)):
        fabric.backward(net(features).sum())
        optimizer.step()
        optimizer.zero_grad()


WAYS = {  # with the MiB of the Trainer's guide, and of Fabric's
    "DDP": ({}, 23125, 26953),
    "FULL_SHARD": ({"sharding_strategy": "FULL_SHARD"}, 9627, 11578),
    "SHARD_GRAD_OP": ({"sharding_strategy": "SHARD_GRAD_OP"}, 11772, 11815),
    "CPU offload": ({"cpu_offload": True}, 2790, 2825),
}
SHARDED = [
    Figure(f"{guide}, {way}", published, "MiB", "peak", 2, sharding | {"by_hand": guide == "Fabric"})
    for way, (sharding, *both) in WAYS.items()
    for guide, published in zip(("Trainer", "Fabric"), both, strict=True)
]
SHARDED += [
    row._replace(title=f"{row.title}, old Adam", kwargs=row.kwargs | {"old_adam": True})
    for row in SHARDED
    if row.kwargs["by_hand"]
]
SPLIT = [
    Figure(f"Tensor parallel, {n} GPUs", size, "GB", "peak", n, {"devices": n}) for n, size in [(2, 2.03), (8, 0.6)]
]

if __name__ == "__main__":
    show(tensor_parallel, SPLIT, "A100-40GB")
    show(language_model, SHARDED, "A100-40GB")
