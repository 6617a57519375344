import sys
import threading

import cloudpickle
import lightning
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ddp_notebook

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


class Net(nn.Module):
    def __init__(self, loss, *layers):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.loss = nn.Sequential(nn.Linear(3, 4), *layers, nn.Linear(4, 2)), loss

    def forward(self, x):
        return self.loss(self.body(x), x)


def mean(y, x):
    return y.square().mean()


def rows(count):
    return (torch.randn(count, 3, generator=torch.Generator().manual_seed(1)),)


def compare(target, args=()):
    return ddp_notebook.compare(target, args, device="cpu", timeout=60)


def verdicts(comparison):
    return [row.verdict for row in comparison.rows[:3]]


def test_healthy_module_is_the_same_everywhere_and_is_left_unchanged(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    before = model[0].weight.clone()
    result = compare(model, rows(8))
    assert (result.ok, result.findings, list(result.trials)) == (True, (), ["single", "dp", "ddp"])
    assert [(row.verdict, row.gradients) for row in result.rows[1:3]] == [("passed", "the same")] * 2
    assert "works on one device, under DP, under DDP and under spawn" in str(result)
    assert torch.equal(model[0].weight, before)
    assert model[0].weight.grad is None
    trained = [rank.value["state_dict"] for trial in result.trials.values() for rank in trial.ranks if rank.value]
    for weights in trained[1:]:
        torch.testing.assert_close(weights, trained[0])
    assert not torch.equal(trained[0]["0.weight"], before)
    assert ddp_notebook.load(result.save(tmp_path / "c.json")) == result


@pytest.mark.parametrize(
    ("model", "count", "cause"),
    [
        (Net(mean, nn.BatchNorm1d(4)), 8, "BatchNorm"),
        (Net(mean, nn.Dropout(0.5)), 8, "dropout"),
        (Net(lambda y, x: y.square().sum(), nn.Dropout(0.5)), 8, "dropout and a summed loss"),
        (Net(lambda y, x: 1e3 * y.square().sum()), 8, "a summed loss"),
        (Net(mean), 7, "uneven shards"),
        (Net(lambda y, x: y[x[:, 0] > x.new_tensor(-0.6)].square().mean()), 8, "uneven shards"),
        (Net(lambda y, x: (y + torch.randn_like(y)).square().mean()), 8, "random numbers"),
    ],
)
def test_expected_cause_is_named(model, count, cause):
    result = compare(model, rows(count))
    assert verdicts(result) == ["passed", "differs", "differs"]
    assert result.rows[2].reason == f"expected from {cause}"
    assert {finding.severity for finding in result.findings if not finding.transports} == {"warning"}


def test_batch_norm_does_not_excuse_a_loss_that_mixes_rows():
    result = compare(Net(lambda y, x: (y @ y.T).logsumexp(1).mean(), nn.BatchNorm1d(4)), rows(8))
    assert verdicts(result) == ["passed", "failed", "failed"]
    finding = result.findings[0]
    assert finding.kind == "unexplained-difference"
    assert "body.2.weight" in finding.message
    assert "BatchNorm switched off" in finding.message
    assert "model.get_parameter('body.2.weight')" in finding.paths


class Centred(nn.Module):
    def forward(self, rows):
        return rows - rows.mean(0)


def test_layer_that_mixes_rows_is_named_as_in_a_loop():
    result = compare(Net(mean, Centred()), rows(8))
    assert verdicts(result) == ["passed", "failed", "failed"]
    assert (result.findings[0].kind, result.first_difference.quantity) == ("explained-difference", "loss")
    assert result.findings[0].message.startswith("Under DP and under DDP: ")
    assert "body.1 (Centred)" in result.findings[0].message


def test_module_with_nothing_to_train_is_compared_by_its_loss():
    result = compare(Net(lambda y, x: y.square().sum()).requires_grad_(False), rows(8))
    assert result.rows[1].reason.endswith("expected from a summed loss")
    assert result.rows[0].loss == pytest.approx(2 * result.rows[1].loss)


def test_difference_whose_cause_cannot_be_measured_is_undecided():
    def loss(y, x):
        assert len(x) == 8 or dist.is_initialized(), "half a batch, on one device"
        return y.square().sum()

    result = compare(Net(loss), rows(8))
    assert (verdicts(result)[2], result.ok) == ("undecided", False)


def test_loss_that_is_zero_but_for_rounding_is_no_difference():
    result = compare(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), rows(8))
    assert (verdicts(result), result.first_difference) == (["passed"] * 3, None)


def test_dp_fault_and_spawn_fault_each_get_their_row():
    result = compare(Net(lambda y, x: y.mean() + torch.ones(1)), rows(8))
    assert [row.verdict for row in result.rows] == ["passed", "failed", "passed", "failed"]
    assert result.findings[0].message.startswith("Under DP: ")
    assert result.summary == "Net works on one device and under DDP; it fails under DP and under spawn (3 steps)"


def test_fault_that_shows_everywhere_is_one_finding():
    result = compare(nn.Linear(5, 1), rows(4))
    (finding,) = result.findings
    assert finding.message.startswith("On one device, under DP and under DDP: ")


def test_what_cannot_be_shipped_is_named():
    model = nn.Linear(3, 1)
    model.lock = threading.Lock()
    result = compare(model, rows(4))
    assert not result.ok
    assert result.findings[0].paths[0].endswith(".lock")


def for_ddp(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
    model(torch.randn(2, 3)).sum().backward()
    return model.module.weight.tolist()


def for_two_ranks(rank):
    dist.broadcast(torch.ones(1), src=1)


def for_dp():
    nn.DataParallel(nn.Linear(3, 1))(torch.randn(4, 3)).sum().backward()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (for_two_ranks, ["skipped", "skipped", "passed"]),
        (for_dp, ["passed", "passed", "skipped"]),
    ],
)
def test_strategy_that_a_function_was_not_written_for_is_no_alarm(function, expected):
    result = compare(function)
    assert verdicts(result) == expected
    assert [finding for finding in result.findings if not finding.transports] == []


def test_function_starts_from_the_same_seed():
    result = compare(for_ddp)
    assert verdicts(result) == ["passed", "skipped", "passed"]
    assert result.trials["single"].ranks[0].value == result.trials["ddp"].ranks[1].value


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning_module_has_the_same_gradients_everywhere():
    result = compare(Lit(), rows(8))
    assert [row.gradients for row in result.rows[1:3]] == ["the same"] * 2
    assert "train_loss" in result.trials["ddp"].ranks[1].value["metrics"]


def test_trainers_fit_passes_everywhere():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    result = compare(lightning.Trainer(max_epochs=1, **quiet).fit, (Lit(), DataLoader(rows(8)[0], batch_size=4)))
    assert verdicts(result) == ["passed"] * 3


def test_one_process_is_refused():
    with pytest.raises(ValueError, match="2 or more"):
        ddp_notebook.compare(for_dp, nprocs=1)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (nn.BatchNorm1d(4), "expected-difference"),
        (nn.BatchNorm1d(4, track_running_stats=False), "expected-difference"),
        (nn.Sequential(nn.Linear(4, 4), Centred()), "explained-difference"),
    ],
)
def test_a_last_layer_that_makes_the_mean_constant_is_not_passed_as_the_same(model, kind):
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    comparison = compare(model, (batch,))
    assert {finding.kind for finding in comparison.findings if not finding.transports} == {kind}, str(comparison)
