"""Sebastian Raschka's ViT-L under Fabric, and MMClassification's ResNet-50 under DDP. It needs torchvision."""

import lightning
import torch
import torchvision
from table import Figure, show
from torch import nn


def images(count):
    return torch.rand(count, 3, 224, 224).cuda(), torch.zeros(count, dtype=torch.long).cuda()


def vit(precision, old_attention):
    # FlashAttention 1 laid out its result batch first, so the layer kept a copy too. The efficient kernel still does.
    torch.backends.cuda.enable_flash_sdp(not old_attention)
    fabric = lightning.Fabric(accelerator="cuda", devices=1, precision=precision)
    net = torchvision.models.vit_l_16(num_classes=10)
    net, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    while True:
        pixels, labels = images(64)
        loss = nn.functional.cross_entropy(net(pixels), labels)
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()


def resnet():
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank())
    net = nn.parallel.DistributedDataParallel(torchvision.models.resnet50().cuda(), broadcast_buffers=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=1e-4, foreach=False)
    while True:
        pixels, labels = images(32)
        loss = nn.functional.cross_entropy(net(pixels), labels)
        optimizer.zero_grad(set_to_none=False)  # as torch did in 2021
        loss.backward()
        optimizer.step()


VIT = [
    Figure(
        f"ViT-L, {precision}{', old attention' * old}",
        size,
        "GB",
        "reserved",
        1,
        {"precision": precision, "old_attention": old},
    )
    for precision, size in {"32-true": 26.84, "16-mixed": 18.21, "bf16-true": 13.82}.items()
    for old in {False, precision != "32-true"}
]

if __name__ == "__main__":
    show(vit, VIT, "A100-40GB")
    show(resnet, [Figure("ResNet-50, DDP on 8", 3086, "MiB", "peak", 8, {})], "V100-32GB")
