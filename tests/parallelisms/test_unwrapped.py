"""Loops that no wrapper holds: faults that evidence proves, and sound programs that look like them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from trials import assert_healthy, found_beside_its_twin, only, run


def seeded(build=lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), seed=0):
    """A model from one seed, after which each rank draws its own numbers."""
    torch.manual_seed(seed)
    model = build()
    torch.manual_seed(100 + dist.get_rank())
    return model


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)


def average_gradients(model):
    average(parameter.grad for parameter in model.parameters())


def average_end_to_end(model):
    flat = nn.utils.parameters_to_vector(parameter.grad for parameter in model.parameters())
    average([flat])
    for parameter, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()]), strict=True):
        parameter.grad.copy_(part.view_as(parameter))


def broadcast(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)


def train(model, reduce=average_gradients, count=5, after=lambda step: None, lr=0.1, loss=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for step in range(1, count + 1):
        optimizer.zero_grad()
        (loss(step) if loss else model(torch.randn(8, 4)).square().mean()).backward()
        reduce(model)
        optimizer.step()
        after(step)


def began_apart(faulty):
    train(seeded(seed=dist.get_rank() * faulty), average_end_to_end)


def broadcast_and_never_averaged(faulty):
    broadcast(model := seeded(seed=dist.get_rank()))
    train(model, average_gradients if faulty is False else lambda _: None)


def biases_left_out(faulty):
    train(seeded(), lambda model: average(p.grad for p in model.parameters() if p.dim() > 1 or not faulty))


def one_rank_clips(faulty):
    def reduce(model):
        average_end_to_end(model)
        if dist.get_rank() == 0 or not faulty:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(seeded(), reduce)


def rates_differ(faulty):
    train(seeded(), lr=0.1 + 0.1 * faulty * dist.get_rank())


def changed_late(faulty):
    model = seeded()
    train(model, count=70, after=lambda step: step == 66 and model[0].bias.data.add_(faulty * dist.get_rank()))


def stages(tie_is_reduced):
    """Each rank builds the whole model and runs one end of its tie."""
    model = seeded(lambda: nn.ModuleDict({"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)}))
    model["head"].weight = model["embed"].weight
    stage = model["head" if dist.get_rank() else "embed"]
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            dist.send((hidden := stage(torch.arange(6))).detach(), 1)
            dist.recv(back := torch.empty(6, 4), 1)
            hidden.backward(back)
        else:
            dist.recv(hidden := torch.empty(6, 4), 0)
            stage(hidden.requires_grad_()).square().mean().backward()
            dist.send(hidden.grad, 0)
        if tie_is_reduced:
            dist.all_reduce(stage.weight.grad)
        optimizer.step()


def a_tie_across_stages(faulty):
    stages(not faulty)


def a_frozen_teacher_is_copied_too_early(faulty):
    net = seeded(seed=dist.get_rank())
    early, model = copy.deepcopy(net), DistributedDataParallel(net)
    teacher = (early if faulty else copy.deepcopy(net)).requires_grad_(False)
    train(
        model, lambda _: None, loss=lambda _: (model(batch := torch.randn(8, 4)) - 2 * teacher(batch)).square().mean()
    )


FAULTS = {
    began_apart: ("error", "began apart"),
    broadcast_and_never_averaged: ("error", "Nothing averaged its gradient"),
    biases_left_out: ("error", "model.0.bias, model.2.bias differ"),
    one_rank_clips: ("error", "clipping"),
    rates_differ: ("error", "lr = 0.2"),
    changed_late: ("error", "0.bias"),
    a_tie_across_stages: ("error", "one tied tensor"),
    a_frozen_teacher_is_copied_too_early: ("warning", "not trained"),
}


@pytest.mark.parametrize("program", FAULTS, ids=lambda program: program.__name__)
def test_a_drift_is_found_and_its_twin_is_wholly_watched(program):
    severity, words = FAULTS[program]
    assert found_beside_its_twin(program, "replica-divergence", words).severity == severity


def local_sgd(period=4, count=10):
    broadcast(model := seeded())
    train(model, lambda _: None, count, lambda step: step % period or average(p.data for p in model.parameters()))


def local_sgd_from_one_seed_with_a_long_period():
    model = seeded()
    train(model, lambda _: None, 90, lambda step: step % 75 or average(p.data for p in model.parameters()), lr=0.01)


def local_sgd_after_a_warm_up():
    model, taken = seeded(), []

    def after(step):
        taken.append(step)
        if step % 6 == 0:
            average(parameter.data for parameter in model.parameters())

    train(model, lambda _: len(taken) < 2 and average_gradients(model), 8, after)


def diloco_under_no_sync():
    model = DistributedDataParallel(seeded())
    with model.no_sync():
        train(model, lambda _: None, 8, lambda step: step % 4 or average(p.data for p in model.parameters()))


def gossip():
    broadcast(model := seeded())

    def mix(step):
        for parameter in model.parameters():
            sent = dist.isend(parameter.detach().clone(), 1 - dist.get_rank())
            dist.recv(other := torch.empty_like(parameter), 1 - dist.get_rank())
            sent.wait()
            parameter.data.lerp_(other, 0.2)

    train(model, lambda _: None, after=mix)


def a_head_for_each_rank():
    trunk, head = seeded(lambda: nn.Linear(4, 4)), seeded(lambda: nn.Linear(4, 2))
    both = nn.ParameterList([*trunk.parameters(), *head.parameters()])
    optimizer = torch.optim.Adam(list(both))
    del both
    for batch in torch.randn(4, 8, 4):
        optimizer.zero_grad()
        head(trunk(batch)).square().mean().backward()
        average_gradients(trunk)
        optimizer.step()


def an_adversarial_pair():
    maker, critic = seeded(lambda: nn.Linear(4, 4)), seeded(lambda: nn.Linear(4, 1), 1)
    making, judging = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
    for real in torch.randn(5, 8, 4):
        critic.zero_grad()
        critic(real).sigmoid().mean().backward()
        (-critic((fake := maker(torch.randn(8, 4))).detach()).sigmoid().mean()).backward()
        average_gradients(critic)
        judging.step()
        maker.zero_grad()
        critic(fake).sigmoid().mean().backward()
        average_gradients(maker)
        making.step()


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        dist.all_reduce(tensor := tensor.clone())
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def columns_and_rows_under_a_plain_sum():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    torch.manual_seed(0)
    train(model, lambda _: None, loss=lambda _: Summed.apply(model(torch.randn(8, 4))).sum())


def each_rank_steps_its_part_and_passes_it_on():
    model = seeded()
    owners = {parameter: number % 2 for number, parameter in enumerate(model.parameters())}
    optimizer = torch.optim.Adam(p for p, owner in owners.items() if owner == dist.get_rank())
    for batch in torch.randn(4, 8, 4):
        model.zero_grad()
        model(batch).square().mean().backward()
        average_gradients(model)
        optimizer.step()
        for parameter, owner in owners.items():
            dist.broadcast(parameter.data, owner)


def each_rank_steps_a_slice():
    whole = seeded(lambda: torch.randn(8, 4, requires_grad=True))
    part = whole.detach().chunk(2)[dist.get_rank()].requires_grad_()
    optimizer = torch.optim.SGD([part], lr=0.1)
    for batch in torch.randn(4, 4, 3):
        whole.grad = None
        (whole @ batch).square().mean().backward()
        dist.all_reduce(whole.grad)
        part.grad = whole.grad.chunk(2)[dist.get_rank()]
        optimizer.step()
        dist.all_gather_into_tensor(whole.data, part.detach().clone())


def a_learner_and_an_actor():
    model = seeded()
    if dist.get_rank() == 0:
        train(model, lambda _: None, 3, lambda _: dist.all_reduce(torch.ones(())))
    for _ in range(3 * dist.get_rank()):
        dist.all_reduce(torch.ones(()))


MEET_LATER = [local_sgd, local_sgd_from_one_seed_with_a_long_period, local_sgd_after_a_warm_up, diloco_under_no_sync]
SOUND = [
    gossip,
    a_head_for_each_rank,
    an_adversarial_pair,
    columns_and_rows_under_a_plain_sum,
    each_rank_steps_its_part_and_passes_it_on,
    each_rank_steps_a_slice,
    a_learner_and_an_actor,
]


@pytest.mark.parametrize("program", MEET_LATER + SOUND, ids=lambda program: program.__name__)
def test_what_differs_on_purpose_gets_no_finding(program):
    assert_healthy(run(program))


@pytest.mark.parametrize("program", MEET_LATER, ids=lambda program: program.__name__)
def test_replicas_that_have_not_met_yet_get_a_warning_at_most(program):
    trial = run(program, steps=3)
    assert trial.ok, str(trial)
    assert "run enough steps" in trial.findings[0].fix


def test_weights_that_are_mixed_or_updated_by_hand_are_said_to_be_unwatched():
    def with_no_optimizer():
        model = seeded()
        for batch in torch.randn(3, 8, 4):
            model(batch).sum().backward()
            model[0].bias.data -= model[0].bias.grad

    assert "local SGD" in run(gossip).unwatched[0]
    assert "nor an optimizer" in run(with_no_optimizer).unwatched[0]


@pytest.mark.parametrize("logged", [(), (3,), (40, 2)])
def test_a_reduced_metric_is_no_wrapper(logged):
    only(
        run(lambda: train(seeded(), lambda _: None, after=lambda _: dist.all_reduce(torch.ones(logged)))),
        "separate-copies",
    )


@pytest.mark.parametrize("at", [2, 30])
def test_a_nan_is_traced_to_its_rank_early_and_late(at):
    def job(rank):
        model = seeded()
        train(model, count=32, loss=lambda step: model(torch.randn(8, 4)).square().mean() / ((rank, step) != (1, at)))

    finding = only(run(job), "non-finite")
    assert f"on rank 1 in step {at}" in finding.message


def test_a_nan_is_found_on_one_rank_alone():
    def job():
        model = seeded()
        train(model, lambda _: None, loss=lambda _: model(torch.randn(8, 4).log()).mean())

    only(run(job, nprocs=1), "non-finite")


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_nan_in_a_pipeline_is_put_down_to_its_stage(culprit):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    class Rooted(nn.Linear):
        def forward(self, batch):
            return super().forward(batch).sqrt() if dist.get_rank() == culprit else super().forward(batch)

    def job(rank):
        part = seeded(lambda: Rooted(4, 4))
        optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
        schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
        for batch in torch.randn(2, 8, 4):
            optimizer.zero_grad()
            schedule.step(target=batch) if rank else schedule.step(batch)
            optimizer.step()

    assert only(run(job), "non-finite").ranks == (culprit,)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its 1F1B schedule hangs on gloo")
def test_the_stages_of_a_pipeline_may_read_the_same_batches():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def job(rank):
        part = seeded(lambda: nn.Linear(4, 4))
        optimizer, rows = torch.optim.SGD(part.parameters(), lr=0.1), torch.arange(128.0).view(32, 4).sin()
        schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
        for batch in DataLoader(rows, 8, sampler=DistributedSampler(rows, 1, 0)):
            optimizer.zero_grad()
            schedule.step(target=batch) if rank else schedule.step(batch)
            optimizer.step()

    assert_healthy(trial := run(job))
    assert trial.unwatched == ()
