"""A small transformer with dropout, trained with AdamW, clipping and accumulation in each framework's way."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

WORDS, LENGTH, ROWS = 23, 6, 4


class Transformer(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True) for _ in "ab"))

    def forward(self, tokens):
        scores = self.head(self.blocks(self.embed(tokens)))
        return nn.functional.cross_entropy(scores.flatten(0, 1), tokens.roll(1, 1).flatten())


def sentences(count=320):
    return torch.randint(WORDS, (count, LENGTH), generator=torch.Generator().manual_seed(1))


def scale(is_planted):
    return 1 / dist.get_world_size() if is_planted and dist.is_initialized() else 1


def plain(is_planted=False, wrap=nn.parallel.DistributedDataParallel):
    model, data = wrap(Transformer()), sentences()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    loader = DataLoader(data, ROWS, sampler=DistributedSampler(data))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for number, tokens in enumerate(loader, 1):
            (model(tokens) * scale(is_planted) / 2).backward()
            if number % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()


def sharded(is_planted=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return [fully_shard(part, mesh=mesh) for part in (*model.blocks, model)][-1]

    plain(is_planted, wrap)


def lightning(is_planted=False, dropout=0.1, count=320):
    """What to give to `compare`."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Transformer(dropout)

        def training_step(self, tokens):
            return self.net(tokens) * scale(is_planted)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        max_epochs=9, accumulate_grad_batches=2, gradient_clip_val=1.0, accelerator="cpu", **quiet
    )
    return trainer.fit, (Model(), DataLoader(sentences(count), ROWS, shuffle=True))


def hugging_face(folder, is_planted=False, **settings):
    import transformers

    class Model(Transformer):
        def forward(self, tokens):
            return {"loss": super().forward(tokens) * scale(is_planted)}

    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=60,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        **settings,
    )
    return transformers.Trainer(Model(), arguments, train_dataset=[{"tokens": row} for row in sentences()]).train, ()
