"""Estimates beside measurements that others have published. docs/figures.md names the source."""

import contextlib

import torch

import ddp_notebook as dn

MIB = 2**20
CUDA_ITSELF = 1343  # MiB, as the guide measured it before it loaded the model
SMALL = {"batch_size": 1, "accumulation": 2}  # the guide's 4 hold no more than 2
BERT = [
    (14949, {}),
    (8681, SMALL),
    (6775, SMALL | {"checkpoints": True}),
    (13939, {"fp16": True}),
    (12295, {"adafactor": True}),
]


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


def told(settings, published):
    result = dn.estimate(bert, kwargs=settings, nprocs=1, gpu="V100-16GB")
    result.assert_ok()
    return f"{result.reserved / MIB:,.0f} ({result.reserved / MIB / published - 1:+.1%})"


if __name__ == "__main__":
    for occupied, settings in BERT:
        published = occupied - CUDA_ITSELF
        today, then = (told(settings | {"old_softmax": old}, published) for old in (False, True))
        print(f"BERT-large {settings}: {published:,} MiB; reserved {today}; with the old softmax {then}", flush=True)
