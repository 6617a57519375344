import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TOKENS = torch.arange(32).view(4, 8)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Lit(lightning.LightningModule):
    def __init__(self, on_cpu=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.on_cpu = nn.Linear(3, 1), on_cpu

    def training_step(self, batch, batch_idx):
        inputs, labels = batch
        loss = nn.functional.mse_loss(self.layer(inputs), labels + torch.zeros(1, device=self.device))
        self.log("train_loss", loss)
        return {"loss": loss, "accuracy": torch.tensor(0.5, device=None if self.on_cpu else loss.device)}

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


def batch():
    return torch.arange(12.0).view(4, 3) / 12, torch.ones(4, 1)


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))


@pytest.mark.parametrize("build", [bert, gpt2])
def test_language_model_gets_no_finding(run, build):
    result = run(build(), kwargs={"input_ids": TOKENS, "attention_mask": TOKENS % 8 < 6, "labels": TOKENS})
    assert result.findings == []
    assert result.value["metrics"]["losses"][-1] < result.value["metrics"]["losses"][0] * 1.5


@pytest.mark.parametrize("args", [(batch(),), (batch(), 0), batch()])
def test_lightning_module_trains_as_on_one_device(run, args):
    rehearsed, single = (run(Lit(), args, strategy=name) for name in ("dp", "single"))
    assert rehearsed.findings == []
    torch.testing.assert_close(rehearsed.value["state_dict"], single.value["state_dict"])
    assert single.value["metrics"]["train_loss"] == pytest.approx(single.value["metrics"]["losses"][2])
    assert "train_loss" in rehearsed.value["metrics"]


def test_cpu_tensor_that_training_step_returns_is_named(run):
    (finding,) = run(Lit(on_cpu=True), (batch(),)).findings
    assert finding.paths == ("output['accuracy']",)
    assert finding.locations[0].function == "training_step"


def test_lightning_fit_is_rehearsed_on_its_first_batch(run):
    result = run(lightning.Trainer(**QUIET).fit, (Lit(on_cpu=True), DataLoader(TensorDataset(*batch()), batch_size=4)))
    assert [finding.kind for finding in result.findings] == ["gather"]
    assert "first batch" in result.notes[0]


def test_hugging_face_train_is_rehearsed_on_its_first_batch(run, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(
        bert(), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]
    )
    result = run(trainer.train)
    assert (result.findings, result.value["result"]["rows"]) == ([], 4)
