"""Code that every rank runs alike, and that silently gives wrong numbers, each beside its sound forms."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from trials import assert_healthy, only, replica, run

pytestmark = pytest.mark.slow

VIEWS = {"column": lambda table: table[:, 0], "row": lambda table: table[0], "transposed": lambda table: table.T}
CALLS = {
    "all_reduce": dist.all_reduce,
    "broadcast": lambda tensor: dist.broadcast(tensor, 0),
    "reduce": lambda tensor: dist.reduce(tensor, 0),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_blamed_exactly_when_gloo_gets_it_wrong(view, call):
    def is_right():
        tensor = VIEWS[view](torch.arange(12.0).view(4, 3) + 100 * dist.get_rank())
        copy = tensor.clone(memory_format=torch.contiguous_format)
        CALLS[call](tensor)
        CALLS[call](copy)
        return torch.equal(tensor, copy) or (call == "reduce" and dist.get_rank() != 0)

    trial = run(is_right)
    is_sound = all(rank.value for rank in trial.ranks)
    assert [finding.kind for finding in trial.findings] == ([] if is_sound else ["misused-collective"])


def reduced_by_hand(heed):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.full((2, 4), float(step + dist.get_rank()))).sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        kept = heed(dist.all_reduce(torch.ones(2), async_op=True))
        optimizer.step()
        if kept:
            kept.wait()
    dist.barrier()


def test_a_handle_that_is_dropped_before_the_step_gets_a_warning():
    finding = only(run(reduced_by_hand, lambda work: None), "misused-collective")
    assert finding.severity == "warning"
    assert "async_op=True" in finding.locations[0].source


def polled(work):
    while not work.is_completed():
        pass


@pytest.mark.parametrize(
    "heed",
    [lambda work: work.wait() and None, lambda work: work, lambda work: work.get_future(), polled],
    ids=["waited for", "kept past the step", "as a future", "polled"],
)
def test_a_handle_that_is_heeded_is_fine(heed):
    assert_healthy(run(reduced_by_hand, heed))


def two_heads(choose):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])
    heads = nn.Module()
    heads.both, heads.forward = model, lambda batch, head: model[head](batch)
    optimizer = torch.optim.SGD(fully_shard(heads, mesh=init_device_mesh("cpu", (2,))).parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        heads(torch.full((2, 4), float(step + dist.get_rank())), choose(step)).square().mean().backward()
        optimizer.step()


def test_fsdp_must_reduce_the_same_parameters_on_every_rank_even_if_their_sizes_agree():
    assert (
        "which of them got a gradient" in only(run(two_heads, lambda step: dist.get_rank()), "collective-mismatch").fix
    )
    assert_healthy(run(two_heads, lambda step: step % 2))


def saved(folder, extra):
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(dist.get_rank())
    model, optimizer = replica(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    (loss := model(torch.randn(8, 4)).exp().mean()).backward()
    optimizer.step()
    dcp.save({"model": model.state_dict(), "loss": loss.detach(), **extra()}, checkpoint_id=folder)


def test_random_states_under_one_key_are_lost_and_statistics_and_single_numbers_are_left_alone(tmp_path):
    lost = only(run(saved, tmp_path / "one", lambda: {"random": torch.get_rng_state()}), "unsaved-state")
    assert "as 'random' at" in lost.message
    assert_healthy(run(saved, tmp_path / "two", lambda: {f"random{dist.get_rank()}": torch.get_rng_state()}))


def test_a_gather_that_cannot_be_followed_under_compile_is_unwatched():
    def contrast():
        model, optimizer = replica()
        keys = torch.compile(model, backend="eager")(torch.randn(8, 4))
        dist.all_gather(parts := [torch.empty_like(keys) for _ in range(2)], keys)
        (keys @ torch.cat(parts).T).mean().backward()
        optimizer.step()

    assert any("all_gather loses a gradient" in note for note in run(contrast).unwatched)


def test_a_model_that_is_cast_after_wrapping_is_not_said_to_average_its_gradients():
    def cast():
        model, optimizer = replica()
        model.double()(torch.randn(8, 4).double()).square().mean().backward()
        optimizer.step()

    assert "moved or cast" in only(run(cast), "replica-divergence").message
