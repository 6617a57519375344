import contextlib
import json
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from trials import assert_healthy, only, replica, run, sources, values

pytestmark = pytest.mark.slow


def steps(model, optimizer, count=3, between=lambda step: None, **inputs):
    for step in range(count):
        optimizer.zero_grad()
        model(torch.randn(8, 4), **inputs).square().mean().backward()
        optimizer.step()
        between(step)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)
        self.spare = nn.Linear(4, 4)

    def forward(self, inputs, both=True):
        return self.spare(self.head(inputs)) if both else self.head(inputs)


def test_a_parameter_unused_on_one_rank_is_named_with_its_definition():
    finding = only(run(lambda rank: steps(*replica(Branching()), both=rank != 1), nprocs=3), "unused-parameter")
    assert finding.ranks == (1,)
    assert "spare.weight, spare.bias" in finding.message
    assert "self.spare = nn.Linear(4, 4)" in sources(finding)


def test_a_layer_frozen_after_wrapping_is_explained():
    def train():
        model, optimizer = replica(Branching())
        model.module.head.requires_grad_(False)
        steps(model, optimizer)

    assert "frozen after" in only(run(train), "unused-parameter").fix


def test_a_parameter_that_only_the_loss_uses_is_marked_ready_twice_when_ddp_looks_for_unused_ones():
    def train():
        module = nn.Linear(4, 1)
        module.scale = nn.Parameter(torch.ones(1))
        model, _ = replica(module, find_unused_parameters=True)
        (model(torch.randn(8, 4)) * module.scale).sum().backward()

    assert only(run(train), "marked-ready-twice").message.startswith("scale was marked ready as unused")


def test_a_change_late_in_training_is_found_at_its_step():
    def train(rank):
        model, optimizer = replica()
        for step in range(1, 30):
            if (rank, step) == (1, 23):
                model.module.head.bias.data += 1
            steps(model, optimizer, 1)

    message = only(run(train), "replica-divergence").message
    assert "step 23" in message
    assert "outside the optimizer" in message


def test_a_layer_that_was_replaced_after_wrapping_drifts():
    def train():
        model, _ = replica(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), find_unused_parameters=True)
        model.module[1] = nn.Linear(4, 1)
        steps(model, torch.optim.SGD(model.parameters(), lr=0.1))

    assert "DDP does not hold" in only(run(train), "replica-divergence").message


def test_an_error_from_a_signal_handler_is_not_swallowed_by_the_probe_that_it_interrupts():
    class Ringing(dict):
        def values(self):
            signal.raise_signal(signal.SIGALRM)

    def ring(*_):
        raise TimeoutError("the user's alarm")

    def train():
        signal.signal(signal.SIGALRM, ring)
        list(torch.utils.data.DataLoader([0], collate_fn=lambda _: Ringing()))

    assert "the user's alarm" in only(run(train), "exception").message


def test_a_second_backward_pass_is_marked_ready_twice():
    def train():
        model, _ = replica(Branching())
        loss = model(torch.randn(8, 4)).sum()
        checkpoint(model.module.head, torch.randn(8, 4, requires_grad=True), use_reentrant=True).sum().backward()
        loss.backward()

    assert "head." in only(run(train), "marked-ready-twice").message


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda rank: nn.Linear(4, 2 + (rank == 2)), "weight float32[3, 4]"),
        (lambda rank: nn.Linear(4, 2, bias=rank == 2), "not every rank has bias"),
        (lambda rank: nn.ModuleDict({n: nn.Linear(4, 4) for n in ("ba" if rank == 2 else "ab")}), "different order"),
    ],
)
def test_models_that_differ_are_compared_by_name_order_and_shape(build, words):
    finding = only(run(lambda rank: replica(build(rank)) and None, nprocs=3), "model-mismatch")
    assert finding.ranks == (2,)
    assert words in finding.message


def changed_on_one_rank(rank):
    model, optimizer = replica()
    steps(model, optimizer, between=lambda step: (rank, step) == (1, 1) and model.module.head.bias.data.zero_())


def a_few_rows_of_a_large_table(rank):
    model, optimizer = replica(nn.Sequential(nn.Linear(4, 100_000)))
    model.module[0].weight.data[1, 1] += rank == 1
    steps(model, optimizer)


def a_temperature_outside_the_model(rank):
    model, optimizer = replica()
    criterion = nn.PReLU()
    optimizer.add_param_group({"params": criterion.parameters()})
    steps(lambda inputs: criterion(model(inputs) - 5), optimizer)


def updated_by_hand_at_its_own_rate(rank):
    model, _ = replica()
    for _ in range(3):
        model.zero_grad()
        model(torch.randn(8, 4)).sum().backward()
        model.module.head.bias.data -= (0.1 + (rank == 1)) * model.module.head.bias.grad


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (changed_on_one_rank, ["head.bias differs on rank 1 at the start of step 3", "outside the optimizer"]),
        (a_few_rows_of_a_large_table, ["0.weight", "rank 1"]),
        (a_temperature_outside_the_model, ["criterion.weight", "DDP does not hold"]),
        (updated_by_hand_at_its_own_rate, ["head.bias differs on rank 1"]),
    ],
)
def test_drift_is_named_with_its_cause(program, words):
    message = only(run(program, nprocs=3), "replica-divergence").message
    assert all(word in message for word in words), message


def test_a_nan_in_one_ranks_batch_is_traced_to_its_step():
    def train(rank):
        model, optimizer = replica()
        for step in range(4):
            optimizer.zero_grad()
            model(torch.full((8, 4), float("nan") if (rank, step) == (1, 2) else 1.0)).sum().backward()
            optimizer.step()

    finding = only(run(train, nprocs=3), "non-finite")
    assert finding.ranks == (1,)
    assert "step 3" in finding.message
    assert "batch itself" in finding.fix


def skipping_bad_steps(rank):
    model, optimizer = replica()
    for step in range(3):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)).sum() / ((rank, step) != (1, 1))).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()


def uneven_accumulation(rank):
    model, optimizer = replica()
    for _ in range(3):
        for remaining in reversed(range(2 + rank)):
            with model.no_sync() if remaining else contextlib.nullcontext():
                model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def averaging_by_hand(rank):
    model, optimizer = replica()

    def average(step):
        for parameter in model.parameters() if step % 2 else ():
            dist.all_reduce(parameter.data.div_(2))

    with model.no_sync():
        steps(model, optimizer, 5, average)


def an_adversarial_pair(rank):
    (generator, generating), (critic, criticising) = replica(nn.Linear(4, 4)), replica()
    for _ in range(3):
        fake = generator(torch.randn(8, 4))
        critic(fake.detach()).sum().backward()
        critic(torch.randn(8, 4)).sum().backward()
        criticising.step()
        critic.module(fake).sum().backward()
        generating.step()
        critic.zero_grad()
        generator.zero_grad()


def a_probe_trained_on_rank_zero(rank):
    model, optimizer = replica()
    probe = nn.Linear(4, 1)
    probing = torch.optim.Adam(probe.parameters())
    steps(model, optimizer, between=lambda step: rank == 0 and steps(probe, probing, 1))
    if rank == 0:
        model.module.head.reset_parameters()


def a_static_graph_with_shared_checkpoints(rank):
    class Twice(Branching):
        def forward(self, inputs):
            hidden = self.head(inputs)
            return checkpoint(self.spare, checkpoint(self.spare, hidden, use_reentrant=True), use_reentrant=True)

    steps(*replica(Twice(), static_graph=True))


def odd_parameters(rank):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.frozen = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4).requires_grad_(False)
            self.mask = nn.Parameter(torch.tensor([0, float("-inf"), 0, 0]))
            self.low = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))

        def forward(self, inputs):
            return (self.frozen(inputs) + self.table(torch.tensor([rank])) + self.mask).softmax(1) * self.low

    steps(*replica(Odd(), gradient_as_bucket_view=True))


def a_closure_optimizer(rank):
    model, _ = replica()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(8, 4) * rank).square().mean()
        loss.backward()
        dist.all_reduce(loss := loss.detach())
        return loss

    optimizer.step(closure)


def compressed_gradients(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    model, optimizer = replica()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    steps(model, optimizer)


def compiled(rank):
    model, optimizer = replica(Branching())
    steps(torch.compile(model, backend="aot_eager"), optimizer)


def a_group_method_in_a_custom_backward(rank):
    class Shared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            return inputs.clone()

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.clone()
            dist.group.WORLD.allreduce([gradient]).wait()
            return gradient

    module = Branching()
    module.head.register_forward_hook(lambda layer, inputs, output: Shared.apply(output))
    steps(*replica(module))


@pytest.mark.parametrize(
    "program",
    [
        skipping_bad_steps,
        uneven_accumulation,
        averaging_by_hand,
        an_adversarial_pair,
        a_probe_trained_on_rank_zero,
        a_static_graph_with_shared_checkpoints,
        odd_parameters,
        a_closure_optimizer,
        compressed_gradients,
        compiled,
        a_group_method_in_a_custom_backward,
    ],
)
def test_unusual_but_sound_training_gets_no_finding(program):
    assert_healthy(run(program))


def test_a_compiled_step_is_watched_without_compiling_the_probes():
    def train(rank):
        model, optimizer = replica()
        graphs = []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
        def learn(inputs):
            model(inputs).square().mean().backward()

        for step in range(3):
            optimizer.zero_grad()
            learn(torch.full((8, 4), float("nan") if (rank, step) == (1, 2) else 1.0))
            optimizer.step()
        return graphs

    trial = run(train)
    assert only(trial, "non-finite").ranks == (1,)
    assert trial.ranks[0].value
    assert not [code for code in trial.ranks[0].value if "sum" in code]  # which only the probes call


def test_each_backward_pass_is_placed_at_its_own_line():
    def train():
        model, _ = replica()
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            model(torch.ones(4)).mean().backward()

    reductions = [each for each in run(train).ranks[0].collectives if each.operation == "all_reduce"]
    assert ["mean" in each.location.source for each in reductions] == [False, True, False, True]


def test_the_older_fsdp_is_watched_on_gpus():
    def train(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel

        torch.cuda.set_device(rank)
        model = FullyShardedDataParallel(nn.Linear(4, 4).cuda())
        optimizer = torch.optim.Adam(model.parameters())
        for batch in torch.randn(3, 8, 4, device="cuda"):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    trial = run(train, device="pretend")
    assert_healthy(trial)
    assert not any("FSDP" in note for note in trial.unwatched)


def python_reducer(rank):
    torch._dynamo.config.optimize_ddp = "python_reducer"
    model, optimizer = replica()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        steps(torch.compile(model, backend="eager", fullgraph=True), optimizer)


class Descent(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad


def compiled_optimizer(rank, fullgraph=True, lr=0.1):
    model, _ = replica()
    optimizer = Descent(model.parameters(), {"lr": lr})
    optimizer.step = torch.compile(optimizer.step, backend="eager", fullgraph=fullgraph)
    steps(model, optimizer)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_drift_is_found_under_a_compiled_optimizer(fullgraph):
    finding = only(run(lambda rank: compiled_optimizer(rank, fullgraph, 0.1 + rank)), "replica-divergence")
    assert ("lr" in finding.message) != fullgraph


@pytest.mark.parametrize(
    ("program", "word"),
    [(python_reducer, "reducer"), (compiled_optimizer, "fullgraph")],
)
def test_a_probe_that_does_not_apply_stands_down_and_says_so(program, word):
    trial = run(program)
    assert_healthy(trial)
    assert any(word in note and "checked" in note for note in trial.notes), trial.notes


def test_watching_changes_no_bit_and_adds_no_collective():
    def train(rank):
        torch.manual_seed(rank)
        model, optimizer = replica(nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1)))
        for batch in torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True):
            optimizer.zero_grad()
            model(batch).tanh().square().mean().backward()
            optimizer.step()
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        return [tensor.tolist() for tensor in model.state_dict().values()], torch.rand(1).item(), collectives

    assert values(run(train, watch=True)) == values(run(train, watch=False))


def test_the_users_own_profile_holds_no_operation_of_the_probes():
    def train():
        model, optimizer = replica()
        steps(model, optimizer)
        with torch.profiler.profile() as profile:
            steps(model, optimizer)
        return {event.key: event.count for event in profile.key_averages() if event.key.startswith("aten::")}

    assert values(run(train, watch=True)) == values(run(train, watch=False))


def test_step_times_show_the_straggler():
    def train(rank):
        import time

        steps(*replica(), 4, lambda step: time.sleep(0.2 * rank))

    waiter, straggler = (rank.steps[-1] for rank in run(train).ranks)
    assert waiter.step == 4
    assert waiter.waiting > waiter.compute
    assert straggler.compute > straggler.waiting


def test_a_profile_gives_a_table_and_a_trace_for_each_rank(tmp_path):
    trial = run(lambda: steps(*replica()), profile=True)
    assert all("aten::addmm" in rank.profile or "gloo" in rank.profile for rank in trial.ranks)
    assert "aten::cumsum" not in trial.ranks[0].trace  # which only the probes call
    events = json.loads(trial.save_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["name"] == "DistributedDataParallel.forward"} == {0, 1}
