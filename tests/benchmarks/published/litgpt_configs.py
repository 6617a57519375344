"""LitGPT's models and loss, in the loop of its fine-tuning recipes, on the longest samples that its configs allow.

It needs `pip install litgpt==0.5.0`.
"""

import lightning
import torch
from lightning.fabric.strategies import FSDPStrategy
from litgpt import lora, model, utils
from table import Figure, show

LENGTH = 512
ADAPTERS = {"lora_r": 32, "lora_alpha": 16, "lora_dropout": 0.05, "lora_query": True, "lora_value": True}


def with_adapters(name):
    fabric = lightning.Fabric(accelerator="cuda", devices=1, precision="bf16-true")
    with fabric.init_module():
        net = lora.GPT(lora.Config.from_name(name, **ADAPTERS))
    lora.mark_only_lora_as_trainable(net)
    net = fabric.setup_module(net)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(net.parameters()))
    net.max_seq_length = LENGTH
    tokens = torch.zeros(1, LENGTH, dtype=torch.long, device=fabric.device)
    while True:
        for _ in range(2):  # their 8 hold no more than 2
            pieces = net(tokens, lm_head_chunk_size=128)
            pieces[-1] = pieces[-1][:, :-1]
            fabric.backward(utils.chunked_cross_entropy(pieces, tokens[:, 1:]))
        optimizer.step()
        optimizer.zero_grad()
        validate(net, tokens)


def in_full(name):
    strategy = FSDPStrategy(auto_wrap_policy={model.Block}, activation_checkpointing_policy={model.Block})
    fabric = lightning.Fabric(accelerator="cuda", devices=2, strategy=strategy, precision="bf16-true")
    fabric.launch()
    with fabric.init_module(empty_init=True):
        net = model.GPT.from_name(name)
    net = fabric.setup(net)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(net.parameters()))
    net.max_seq_length = LENGTH
    tokens = torch.zeros(4, LENGTH, dtype=torch.long, device=fabric.device)
    while True:
        scores = net(tokens)
        fabric.backward(utils.chunked_cross_entropy(scores[:, :-1], tokens[:, 1:]))
        optimizer.step()
        optimizer.zero_grad()
        validate(net, tokens)


@torch.no_grad()
def validate(net, tokens):
    """The recipes read the peak after their evaluations, during which the last scores of training are still held."""
    net.eval()
    for _ in range(2):
        scores = net(tokens)
        utils.chunked_cross_entropy(scores[:, :-1], tokens[:, 1:], chunk_size=0)
    net.train()


ADAPTED = [
    Figure(f"LoRA, {name}", size, "GB", "peak", 1, {"name": name})
    for name, size in {"Llama-3.2-1B": 4.49, "Llama-3.1-8B": 19.73}.items()
]

if __name__ == "__main__":
    show(with_adapters, ADAPTED, "A10G")
    show(in_full, [Figure("Phi-2, FSDP1 with checkpointing", 14.44, "GB", "peak", 2, {"name": "phi-2"})], "A10G")
