"""Silent faults whose healthy forms differ from them by very little."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from trials import assert_healthy, found_beside_its_twin, only, replica, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]


def step(optimizer, output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()


def steps(model, optimizer, count=3):
    for _ in range(count):
        step(optimizer, model(torch.randn(8, 4)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def the_generators_loss_reaches_the_critics_step(faulty):
    (generator, of_generator), (critic, of_critic) = replica(nn.Linear(4, 4)), replica()
    for _ in range(3):
        critic(generator(torch.randn(8, 4))).square().mean().backward()
        of_generator.step()
        of_generator.zero_grad()
        for parameter in () if faulty else critic.parameters():
            parameter.grad.data.zero_()
        for batch in (torch.randn(8, 4), generator(torch.randn(8, 4)).detach()):
            critic(batch).square().mean().backward()
        of_critic.step()
        of_critic.zero_grad()


def no_sync_leaves_out_the_forward_pass(faulty):
    model, optimizer = replica()
    for _ in range(2):
        with contextlib.nullcontext() if faulty else model.no_sync():
            loss = model(torch.randn(8, 4)).square().mean()
        with model.no_sync():
            loss.backward()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def sequence_parallel(is_summed, gathers=0):
    torch.manual_seed(rank := dist.get_rank())
    layers = {"norm": nn.LayerNorm(4), "up": nn.Linear(4 + 4 * gathers, 4), "down": nn.Linear(4, 4, bias=False)}
    optimizer = sgd(model := nn.ModuleDict(layers))
    for batch in torch.randn(4, 4, 4):
        whole = torch.cat(differentiable.all_gather(model.norm(batch)), gathers)
        optimizer.zero_grad()
        differentiable.all_reduce(model.down(model.up(whole).tanh())).chunk(2)[rank].square().mean().backward()
        for parameter in model.norm.parameters() if is_summed else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()


def a_norm_sees_a_part_of_the_sequence(faulty):
    sequence_parallel(is_summed=not faulty)


def hybrid_sharding_over_one_rank(faulty):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 1) if faulty else (1, 2), mesh_dim_names=("replicate", "shard"))
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_id": torch.device("cpu")}
    model = FullyShardedDataParallel(nn.Linear(4, 4), device_mesh=mesh, **options)
    torch.manual_seed(1 + dist.get_rank())
    steps(model, sgd(model))
    dist.all_reduce(torch.ones(1))


def ddp_in_a_group_of_one(faulty):
    steps(*replica(process_group=dist.new_subgroups(1 if faulty else 2)[0]))
    dist.all_reduce(torch.ones(1))


def one_random_state_is_restored_everywhere(faulty):
    steps(*(trained := replica()))
    torch.set_rng_state(torch.Generator().manual_seed(0 if faulty else dist.get_rank()).get_state())
    steps(*trained, count=5)


def each_rank_takes_a_loss_from_its_own_columns(faulty):
    torch.manual_seed(0)
    plan = ColwiseParallel(output_layouts=Replicate())
    optimizer = sgd(model := parallelize_module(nn.Linear(4, 4), init_device_mesh("cpu", (2,)), plan))
    for batch in torch.randn(3, 8, 4):
        step(optimizer, model(batch).chunk(2, 1)[dist.get_rank() * faulty])


def one_rank_makes_the_keys_for_all(faulty):
    model, optimizer = replica(nn.Linear(4, 4))
    for _ in range(2):
        queries, keys = model(torch.randn(8, 4)).chunk(2)
        if faulty:
            dist.broadcast(keys := keys.clone(), 0)
        else:
            keys = differentiable.broadcast(keys, 0)
        step(optimizer, queries @ keys.T)


def two_stages_meet_in_a_broadcast(faulty):
    optimizer = sgd(stage := nn.Linear(4, 4 + dist.get_rank()))
    for _ in range(3):
        optimizer.zero_grad()
        dist.broadcast(hidden := torch.empty(8, 4) if dist.get_rank() else stage(torch.randn(8, 4)), 0)
        if dist.get_rank():
            stage(hidden.requires_grad_(not faulty)).square().mean().backward()
        if not faulty and dist.get_rank():
            dist.send(hidden.grad, 0)
        elif not faulty:
            dist.recv(gradient := torch.empty(8, 4), 1)
            hidden.backward(gradient)
        optimizer.step()


def a_handle_is_kept_and_never_waited_for(faulty):
    torch.manual_seed(0)
    optimizer = sgd(model := nn.Linear(4, 1, bias=False))
    optimizer.param_groups[0]["lr"] = 0  # so that the race has no other effect
    for number in range(2):
        optimizer.zero_grad()
        model(torch.full((2, 4), float(number + dist.get_rank()))).sum().backward()
        handle = dist.all_reduce(model.weight.grad, async_op=True)
        if not faulty:
            handle.wait()
        optimizer.step()
    dist.barrier()


def the_optimizers_state_falls_behind_in_a_join(faulty):
    model, _ = replica()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9 * faulty)
    for epoch in range(3):
        with model.join():
            steps(model, optimizer, 2 + (dist.get_rank() + epoch) % 2)


def a_step_inside_a_join_is_not_reduced(faulty):
    model, optimizer = replica()
    with model.join():
        steps(model.module if faulty else model, optimizer, 1)
        steps(model, optimizer, 2 + dist.get_rank())


def each_rank_draws_its_dropout_rate(faulty):
    steps(*replica(nn.Sequential(nn.Dropout(0.1 + 0.2 * dist.get_rank() * faulty), nn.Linear(4, 1))))


def the_last_of_many_checkpoints_is_read_at_once(faulty):
    for _ in range(20):
        dist.barrier()
        if dist.get_rank() == 0:
            with open("last.txt", "w"):
                pass
    if not faulty:
        dist.barrier()
    with open("last.txt"):
        pass


def the_ranks_ask_for_different_reductions(faulty):
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if faulty and dist.get_rank() else dist.ReduceOp.SUM)


VARIANTS = {
    the_generators_loss_reaches_the_critics_step: ("stale-gradient", "such as head.weight"),
    no_sync_leaves_out_the_forward_pass: ("ignored-no-sync", "loss.backward()"),
    a_norm_sees_a_part_of_the_sequence: ("replica-divergence", "some rows of one input"),
    hybrid_sharding_over_one_rank: ("replica-divergence", "switched to NO_SHARD"),
    ddp_in_a_group_of_one: ("separate-copies", "holds the other ranks too"),
    one_random_state_is_restored_everywhere: ("duplicate-data", "passes 4 to 8"),
    each_rank_takes_a_loss_from_its_own_columns: ("unreplicated-input", "takes its gradient to be the same"),
    one_rank_makes_the_keys_for_all: ("lost-gradient", "the loss of rank 1 through broadcast"),
    two_stages_meet_in_a_broadcast: ("lost-gradient", "the loss of rank 1 through broadcast"),
    a_handle_is_kept_and_never_waited_for: ("misused-collective", "Nothing waits"),
    the_optimizers_state_falls_behind_in_a_join: ("replica-divergence", "follows a Join"),
    a_step_inside_a_join_is_not_reduced: ("replica-divergence", "no forward pass of the DDP wrapper"),
    each_rank_draws_its_dropout_rate: ("model-mismatch", "Dropout(p=0.1"),
    the_last_of_many_checkpoints_is_read_at_once: ("file-race", "last.txt"),
    the_ranks_ask_for_different_reductions: ("collective-mismatch", "MAX"),
}


@pytest.mark.parametrize("program", VARIANTS, ids=lambda program: program.__name__)
def test_the_fault_is_found_and_its_twin_is_wholly_watched(program):
    found_beside_its_twin(program, *VARIANTS[program])


def two_heads_share_a_body():
    (body, of_body), heads = replica(nn.Linear(4, 4)), [replica(), replica()]
    for _ in range(4):
        for head, of_head in heads:
            step(of_head, head(body(torch.randn(8, 4))))
        of_body.step()
        of_body.zero_grad()


def one_optimizer_accumulates_for_longer():
    (body, of_body), (head, of_head) = replica(nn.Linear(4, 4)), replica()
    for number in range(8):
        head(body(torch.randn(8, 4))).square().mean().backward()
        for optimizer in [of_body] * (number % 2) + [of_head]:
            optimizer.step()
            optimizer.zero_grad()


def a_gan_in_one_wrapper_accumulates():
    both = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    both.forward = lambda batch, turn: both[turn](batch)
    model, optimizers = replica(both, find_unused_parameters=True)[0], [sgd(part) for part in both]
    for is_last in (False, True) * 3:
        for turn, optimizer in enumerate(optimizers):
            with contextlib.nullcontext() if is_last else model.no_sync():
                model(torch.randn(8, 4), turn).square().mean().backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()


def a_loss_and_detached_targets_are_broadcast():
    model, optimizer = replica(nn.Linear(4, 4))
    for _ in range(3):
        output = model(torch.randn(8, 4))
        dist.broadcast(targets := output.detach().flip(0), 0)
        dist.broadcast(output.square().mean(), 0)
        step(optimizer, output - targets)


def a_compiled_model_gets_a_broadcast_tensor():
    model, optimizer = replica()
    compiled = torch.compile(model.module, backend="eager", fullgraph=True)
    model.module = compiled
    for _ in range(4):
        dist.broadcast(shift := torch.randn(8, 4), 0)
        step(optimizer, model(shift) - torch.randn(8, 1))


@pytest.mark.parametrize(
    "program",
    [
        two_heads_share_a_body,
        one_optimizer_accumulates_for_longer,
        a_gan_in_one_wrapper_accumulates,
        a_loss_and_detached_targets_are_broadcast,
        a_compiled_model_gets_a_broadcast_tensor,
    ],
    ids=lambda program: program.__name__,
)
def test_a_sound_program_is_left_alone(program):
    run(program).assert_ok()


def test_a_norm_that_is_gathered_as_columns_may_be_a_slice_and_is_unwatched():
    assert_healthy(trial := run(sequence_parallel, False, 1))
    assert ["norm.weight" in note and "up." not in note for note in trial.unwatched] == [True]


def test_a_save_into_a_missing_folder_is_no_race():
    only(run(lambda: torch.save(0, "missing/last.pt")), "exception")


def test_a_native_read_of_safetensors_can_race():
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"a": torch.ones(1)}, "weights")

    def job(rank):
        import safetensors.torch

        with contextlib.suppress(Exception):
            torch.save(0, "weights") if rank else safetensors.torch.load_file("weights")

    assert "reads weights" in only(run(job), "file-race").message


@pytest.mark.parametrize(("is_ordered", "first", "may_race"), [(True, 0, False), (False, 520, False), (False, 0, True)])
def test_files_past_the_limit_are_unwatched_only_if_a_race_is_possible(folder, is_ordered, first, may_race):
    def job(rank):
        for number in range(520 * (rank == 0)):
            (folder / f"{number}.txt").write_text("")
        if is_ordered:
            dist.barrier()
        for number in range(1100, first + 512, -1):
            with contextlib.suppress(FileNotFoundError):
                (folder / f"{number}.txt").read_text()

    assert ["*.txt" in note for note in run(job).unwatched] == [True] * may_race


@pytest.mark.parametrize("is_shared", [True, False])
def test_threads_that_write_one_file_are_unwatched(folder, is_shared):
    def job(rank):
        (thread := threading.Thread(target=(folder / f"{0 if is_shared else rank}.txt").write_text, args=[""])).start()
        thread.join()

    assert ["0.txt" in note for note in run(job).unwatched] == [True] * is_shared
