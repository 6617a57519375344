"""The baseline of DeepSpeed's example `bf16_master_weight`, rebuilt from torch's layers. It needs deepspeed."""

import torch
from table import Figure, show
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, LENGTH, WIDTH = 50257, 512, 4096
SETTINGS = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 50_000_000,
        "stage3_param_persistence_threshold": 0,
    },
}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0, "activation": "gelu", "batch_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, **options) for _ in range(32))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        states = self.words(tokens) + self.places(torch.arange(LENGTH, device=tokens.device))
        for block in self.blocks:
            states = checkpoint(block, states, use_reentrant=False)
        return self.head(states)


def zero_3():
    import deepspeed

    net = Encoder()
    engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=SETTINGS)
    tokens = torch.zeros(1, LENGTH, dtype=torch.long, device=engine.device)
    while True:
        scores = engine(tokens)
        engine.backward(nn.functional.cross_entropy(scores[0], tokens[0]))
        engine.step()


if __name__ == "__main__":
    show(zero_3, [Figure("6.9B, ZeRO-3 with checkpointing", 31.38, "GiB", "peak", 4, {})], "H100")
