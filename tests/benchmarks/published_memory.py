"""Estimates beside measurements that others have published. docs/figures.md names the sources.

python tests/benchmarks/published_memory.py [bert] [torchtune]       # the second needs torchtune 0.6.1
"""

import contextlib
import sys

import torch

import ddp_notebook as dn

MIB, GIB = 2**20, 2**30
CUDA_ITSELF = 1343  # MiB, as the guide measured it before it loaded the model
SMALL = {"batch_size": 1, "accumulation": 2}  # the guide's 4 hold no more than 2
BERT = [
    (14949, {}),
    (8681, SMALL),
    (6775, SMALL | {"checkpoints": True}),
    (13939, {"fp16": True}),
    (7275, SMALL | {"checkpoints": True, "fp16": True}),
    (12295, {"adafactor": True}),
    (4847, SMALL | {"checkpoints": True, "fp16": True, "adafactor": True}),
]
TORCHTUNE = [(60.0, {}), (42.9, {"chunked": True}), (24.9, {"chunked": True, "checkpoints": True})]


class KeepingInput(torch.autograd.Function):
    """torch 1.10 kept softmax's input until the backward pass, and today's torch does not."""

    @staticmethod
    def forward(context, tensor):
        context.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient


def bert(batch_size=4, accumulation=1, checkpoints=False, fp16=False, adafactor=False, old_softmax=False):
    """What transformers' Trainer did in early 2022: eager attention, a plain AdamW, and gradients that are zeroed."""
    import transformers

    if old_softmax:
        softmax = torch.nn.functional.softmax
        torch.nn.functional.softmax = lambda scores, **options: softmax(KeepingInput.apply(scores), **options)
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    config = transformers.BertConfig(**sizes, attn_implementation="eager")
    model = transformers.BertForSequenceClassification(config).cuda()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if adafactor:
        optimizer = transformers.Adafactor(model.parameters(), 5e-5, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    scaler = torch.amp.GradScaler(enabled=fp16)
    while True:
        for _ in range(accumulation):
            tokens = torch.randint(100, 30000, (batch_size, 512), device="cuda")
            with torch.autocast("cuda") if fp16 else contextlib.nullcontext():
                loss = model(tokens, labels=tokens[:, 0] * 0).loss
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)


def torchtune(chunked=False, checkpoints=False):
    """The step of its recipe full_finetune_single_device, on its own model, with two packs of 4,096 tokens."""
    from torchtune import modules, training
    from torchtune.models.llama3_2 import llama3_2_3b
    from torchtune.modules.attention_utils import packed_block_causal_mask

    with training.set_default_dtype(torch.bfloat16), torch.device("cuda"):
        model = llama3_2_3b()
    if checkpoints:
        training.set_activation_checkpointing(model, {modules.TransformerSelfAttentionLayer})
    criterion = modules.loss.CEWithChunkedOutputLoss() if chunked else torch.nn.CrossEntropyLoss()
    model.set_num_output_chunks(criterion.num_output_chunks if chunked else 0)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        tokens = torch.randint(128000, (2, 4096), device="cuda")
        mask = packed_block_causal_mask([torch.tensor([2048, 2048])] * 2)
        logits = model(tokens, mask=mask, input_pos=torch.arange(4096, device="cuda").expand(2, -1) % 2048)
        loss = criterion(logits, tokens) if chunked else criterion(logits.flatten(0, 1), tokens.flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def told(target, settings, gpu, figure, published):
    result = dn.estimate(target, kwargs=settings, nprocs=1, gpu=gpu)
    result.assert_ok()
    return f"{figure(result):,.1f} ({figure(result) / published - 1:+.1%})"


def main(names):
    for occupied, settings in BERT if "bert" in names else ():
        published = occupied - CUDA_ITSELF
        today, then = (
            told(bert, settings | {"old_softmax": old}, "V100-16GB", lambda result: result.reserved / MIB, published)
            for old in (False, True)
        )
        print(f"BERT-large {settings}: {published:,} MiB; reserved {today}; with the old softmax {then}", flush=True)
    for published, settings in TORCHTUNE if "torchtune" in names else ():
        peak = told(torchtune, settings, "A100-80GB", lambda result: result.peak / GIB, published)
        print(f"Llama-3.2-3B {settings}: {published} GiB; peak {peak}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["bert", "torchtune"])
