"""Estimates beside two published runs of one experiment with BERT-large. docs/figures.md names the sources."""

import contextlib

import torch

import ddp_notebook as dn

MIB = 2**20
SMALL = {"batch_size": 1, "accumulation": 2}  # more passes hold no more than 2
# The GPU, what nvidia-smi showed for CUDA alone, and what it showed after each run. Another process shared the GPU
# with the Adafactor runs on torch 2.0, so they have no figure.
PUBLISHED = {
    ("torch 2.0", "RTX-3090", 1276): [
        (12852, {}),
        (11224, {"fp16": True}),
        (8590, SMALL),
        (7078, SMALL | {"checkpoints": True}),
        (7574, SMALL | {"checkpoints": True, "fp16": True}),
        (20314, {"batch_size": 8, "accumulation": 2}),
        (8030, {"batch_size": 8, "accumulation": 2, "checkpoints": True}),
        (24600, {"batch_size": 120, "checkpoints": True}),
    ],
    ("torch 1.10", "V100-16GB", 1343): [
        (14949, {}),
        (13939, {"fp16": True}),
        (12295, {"adafactor": True}),
        (8681, SMALL),
        (6775, SMALL | {"checkpoints": True}),
    ],
}


class KeepingInput(torch.autograd.Function):
    """torch 1.10 kept softmax's input until the backward pass, and today's torch does not."""

    @staticmethod
    def forward(context, tensor):
        context.save_for_backward(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient


def bert(batch_size=4, accumulation=1, checkpoints=False, fp16=False, adafactor=False, is_old=False):
    """What transformers 4 did: eager attention that always adds a float32 mask, and an AdamW with no foreach."""
    import transformers

    if is_old:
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
            mask = torch.zeros(batch_size, 1, 1, 512, device="cuda")
            with torch.autocast("cuda") if fp16 else contextlib.nullcontext():
                loss = model(tokens, mask, labels=tokens[:, 0] * 0).loss
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=not is_old)  # the default of each version


if __name__ == "__main__":
    for (version, gpu, cuda_alone), runs in PUBLISHED.items():
        for used, settings in runs:
            result = dn.estimate(bert, kwargs=settings | {"is_old": version == "torch 1.10"}, nprocs=1, gpu=gpu)
            result.assert_ok()
            theirs, ours = used - cuda_alone, result.reserved / MIB
            print(f"{version}, {settings}: {theirs:,} MiB, estimated {ours:,.0f} ({ours / theirs - 1:+.1%})")
