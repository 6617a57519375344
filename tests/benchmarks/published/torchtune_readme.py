"""The one row of torchtune's table of optimizations that has samples of a known length and is not compiled.

It needs `pip install torchtune==0.6.1 torchao==0.9.0`.
"""

import torch
from table import Figure, show

BATCH, LENGTH, SAMPLE = 2, 4096, 128


def packed():
    from torchtune import training
    from torchtune.models.llama3_2 import llama3_2_3b
    from torchtune.modules.attention_utils import packed_block_causal_mask

    with training.set_default_dtype(torch.bfloat16), torch.device("cuda"):
        net = llama3_2_3b()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    tokens = torch.zeros(BATCH, LENGTH, dtype=torch.long, device="cuda")
    places = torch.arange(LENGTH, device="cuda").expand(BATCH, -1) % SAMPLE
    mask = packed_block_causal_mask([torch.full([LENGTH // SAMPLE], SAMPLE)] * BATCH)
    while True:
        loss = torch.nn.functional.cross_entropy(
            net(tokens, mask=mask, input_pos=places).flatten(0, 1), tokens.flatten()
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    show(packed, [Figure("Llama 3.2 3B, packed", 60.0, "GiB", "peak", 1, {})], "A100-80GB")
