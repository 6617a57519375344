"""Functions that wrap their own model, and what one run reports as a whole."""

import logging

import torch
from dp_models import Case, Model, has, masked
from gpus import no_gpu
from torch import nn

from ddp_notebook import _data_parallel


def fit(model, device):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        output = model(torch.ones(6, 5).to(device))
        nn.functional.mse_loss(output, torch.zeros(6, 5).to(device)).backward()
        optimizer.step()
    return output


def tutorial(step, setup=None):
    torch.manual_seed(0)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    model = Model(step, setup)
    if torch.cuda.device_count() > 1:
        model = nn.DataParallel(model)
    return fit(model.to(device), device)


def test_rehearsed_training_gives_what_one_device_gives(run):
    rehearsed, single = (run(tutorial, (Model.project,), strategy=name) for name in ("dp", "single"))
    assert (rehearsed.findings, rehearsed.notes) == ([], ())
    torch.testing.assert_close(rehearsed.value, single.value)


def test_fault_behind_a_device_count_guard_is_reported_once_for_all_steps(run):
    (finding,) = run(tutorial, (masked,)).findings
    assert finding.ranks == (0, 1)
    assert [at.source for at in finding.locations] == ["mask = torch.ones(5)", "return self.layer(x) * mask"]


def test_alias_is_seen_when_the_function_moves_the_model(run):
    (finding,) = run(tutorial, (Model.project, has(alias=lambda m: m.layer.weight.data))).findings
    assert (finding.kind, finding.paths) == ("data-alias", ("model.alias",))


def test_function_that_never_wraps_is_told_the_truth_and_noted(run):
    result = run(lambda: torch.cuda.is_available())
    assert result.value is False
    assert (result.findings, result.notes) == ([], (_data_parallel.UNUSED,))


def test_other_batch_dimension_and_device_ids_are_honoured(run):
    def train():
        model = nn.DataParallel(Model(lambda s, x: s.layer(x) + len(x[0])), device_ids=[1, 2, 3], dim=1).cuda(1)
        with torch.no_grad():
            output = model(torch.zeros(2, 6, 5))
            return str(output.device), (output - model.module.layer.bias).round().unique().tolist()

    result = run(train, replicas=4)
    assert (result.findings, result.value) == ([], ("cuda:1", [2.0]))


def test_subclass_that_gathers_for_itself_is_not_blamed(run):
    class Listing(nn.DataParallel):
        def gather(self, outputs, output_device):
            return outputs

    result = run(lambda: Listing(Model(lambda s, x: len(x)))(torch.ones(5, 5)))
    assert (result.findings, result.value) == ([], [3, 2])


def test_functional_form_is_rehearsed(run):
    (finding,) = run(lambda: nn.parallel.data_parallel(Model(masked), torch.ones(4, 5))).findings
    assert finding.kind == "wrong-device"


def test_compiled_module_is_bound_to_the_original(run):
    (finding,) = run(torch.compile(nn.Linear(5, 5), backend="eager"), (torch.ones(4, 5),)).findings
    assert finding.kind == "bound-to-original"
    assert "Compile after wrapping" in finding.fix


def test_one_run_reports_every_fault(run):
    def step(self, x, names):
        self.seen = x
        device = next(self.parameters()).device
        y = self.run(x) * self.scale + torch.ones(5) + torch.ones(5, device=device)
        return {"y": y, "count": len(x), "tag": names[0]}

    setup = has(run=lambda m: m.project, scale=lambda m: torch.ones(5), alias=lambda m: m.layer.bias.data)
    findings = run(*Case(step, setup, list("abcdef")).build()).findings
    assert sorted(finding.kind for finding in findings) == [
        "bound-to-original",
        "data-alias",
        "gather",
        "gather",
        "lost-write",
        "not-replicated",
        "not-split",
        "replica-parameters",
        "wrong-device",
    ]


def test_error_that_one_device_raises_too_is_left_as_it_is(run):
    findings = run(*Case(lambda s, x, names: 1 / 0, None, list("abcdef")).build()).findings
    assert [finding.raised for finding in findings if finding.severity == "error"] == ["ZeroDivisionError"]


def test_call_that_needs_real_cuda_is_undecided(run):
    (finding,) = run(*Case(lambda s, x: torch.cuda.CUDAGraph()).build()).findings
    assert finding.kind == "undecided"


def test_each_replica_has_its_own_log(run):
    def step(self, x):
        print("on", x.device)
        logging.getLogger().warning("rows %d", len(x))
        return self.layer(x)

    def train():
        logging.basicConfig(format="%(message)s")
        fit(nn.DataParallel(Model(step)), "cpu")

    logs = run(train).logs
    assert logs == {0: "on cuda:0\nrows 3\n" * 3, 1: "on cuda:1\nrows 3\n" * 3}


def test_code_that_chose_the_cpu_in_the_notebook_may_mix_it_with_the_replicas_outputs(run):
    def train():
        output = nn.DataParallel(nn.Linear(5, 5))(torch.ones(4, 5))
        return (output - torch.ones(5)).detach().numpy().shape

    assert (run(train).findings, run(train).value) == ([], (4, 5))


def test_a_script_for_gpus_runs_its_own_data_parallel_on_pretend_ones(run):
    def train():
        output = nn.DataParallel(nn.Linear(5, 5).cuda())(torch.ones(4, 5))
        output.sum().backward()
        return str(output.device)

    assert run(train, strategy="ddp", device="pretend").value == "cuda:0"


@no_gpu
def test_a_script_that_asks_is_rehearsed_on_the_pretend_gpus_of_its_other_trials(run, folder):
    (folder / "asks.py").write_text("import torch\nprint(torch.cuda.device_count())")
    assert [run("asks.py", device=device).logs[0] for device in ("auto", "cpu")] == ["2\n", "0\n"]


def test_first_replica_keeps_its_batch_norm_statistics(run):
    batch = torch.tensor([[1.0], [1.0], [9.0], [9.0]])
    weights = run(nn.BatchNorm1d(1, momentum=1.0), (batch,)).value["state_dict"]
    assert weights["running_mean"].item() == 1.0


def test_an_error_after_a_gather_fault_is_not_lost(run):
    class GivesNumber(nn.Linear):
        def forward(self, inputs):
            inputs.numpy(
                force=True,
            )
            return super().forward(inputs), 1.5

    findings = run(lambda: (nn.DataParallel(GivesNumber(4, 2))(torch.ones(4, 4)), {}["later"])).findings
    assert [finding.kind for finding in findings] == ["gather", "exception"]
    assert "KeyError: 'later'" in findings[1].message
