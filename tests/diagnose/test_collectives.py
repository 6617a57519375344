import contextlib
import datetime
import queue
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from trials import assert_healthy, only, replica, run, sources


def test_the_odd_rank_and_both_sides_are_named_and_marked():
    def train(rank):
        dist.barrier()
        if rank == 1:
            dist.all_gather_object([None] * 3, "metrics")
        dist.barrier()

    trial = run(train, nprocs=3)
    finding = only(trial, "collective-mismatch")
    assert (trial.outcome, finding.ranks) == ("deadlocked", (1,))
    assert "collective 2 of the default group: rank 1 disagrees with ranks 0, 2" in finding.message
    assert sources(finding) == ['dist.all_gather_object([None] * 3, "metrics")', "dist.barrier()"]
    assert [(c.operation, c.parted) for c in trial.ranks[1].collectives][:2] == [
        ("barrier", False),
        ("all_gather_object", True),
    ]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: dist.all_reduce(torch.ones(3 + rank)), ["float32[3]", "float32[4]"]),
        (lambda rank: dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else None)), ["int32", "float32"]),
        (lambda rank: dist.all_reduce(torch.ones((2, 3) if rank else (3, 2))), ["[2, 3]", "[3, 2]"]),
        pytest.param(
            lambda rank: dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
            ["MAX", "SUM"],
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch may hide the reduction"),
        ),
        (lambda rank: dist.broadcast(torch.ones(1), src=rank), ["root 0", "root 1"]),
        (lambda rank: dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(5), 1), ["send", "recv", "[5]"]),
        (lambda rank: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2]), ["sends [1, 2]"]),
    ],
)
def test_ranks_that_disagree_on_the_terms_are_shown_side_by_side(call, words):
    message = only(run(call), "collective-mismatch").message
    assert all(word in message for word in words), message


def test_a_rank_that_leaves_early_is_blamed_though_it_exits_cleanly():
    def train(rank):
        model, optimizer = replica()
        for _ in range(3 - rank):
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()

    finding = only(run(train), "collective-mismatch")
    assert finding.ranks == (1,)
    assert "DDP averages gradients" in finding.message


def test_waits_across_two_groups_are_a_deadlock_even_inside_backward():
    def train(rank):
        model, _ = replica(process_group=dist.new_group([0, 1]))
        if rank == 0:
            dist.barrier()
        model(torch.randn(3, 4)).sum().backward()

    trial = run(train)
    assert trial.outcome == "deadlocked"
    assert "all_reduce" in only(trial, "collective-mismatch").message


def test_a_buffer_sync_that_waits_in_native_code_is_part_of_a_ring():
    def train(rank):
        model, _ = replica(nn.BatchNorm1d(4))
        model(torch.randn(3, 4)) if rank else dist.recv(torch.ones(1), 1)

    assert "DDP syncs buffers" in only(run(train), "collective-mismatch").message


def test_groups_made_in_a_different_order_are_a_deadlock():
    def train(rank):
        pairs = [[0, 1], [1, 2], [0, 2]]
        for pair in pairs[rank:] + pairs[:rank]:
            dist.new_group(pair)

    assert "new_group on every rank" in only(run(train, nprocs=3), "collective-mismatch").fix


def test_metrics_reduced_in_a_different_order_on_one_line_are_crossed():
    def train(rank):
        metrics = {name: torch.ones(()) for name in sorted(["loss", "count"], reverse=rank == 2)}
        for name in metrics:
            dist.all_reduce(metrics[name])

    finding = only(run(train, nprocs=3), "crossed-collectives")
    assert finding.ranks == (2,)
    assert "'loss'" in finding.message


def test_the_same_calls_swapped_in_two_branches_are_crossed():
    def train(rank):
        loss, count = torch.ones(()), torch.ones(())
        if rank == 0:
            dist.all_reduce(loss)
            dist.all_reduce(count)
        else:
            dist.all_reduce(count)
            dist.all_reduce(loss)

    assert only(run(train), "crossed-collectives").ranks == (0, 1)


def test_neither_a_harmless_line_nor_a_line_break_changes_a_verdict():
    def crossed(rank):
        metrics = {name: torch.ones(()) for name in sorted(["loss", "count"], reverse=rank == 1)}
        for name in metrics:
            print("reducing", name)
            value = metrics[name]
            dist.all_reduce(
                value,
            )

    only(run(crossed), "crossed-collectives")


def test_a_monitored_barrier_that_times_out_and_is_handled_is_no_deadlock():
    def train(rank):
        if not rank:
            with contextlib.suppress(RuntimeError):
                dist.monitored_barrier(timeout=datetime.timedelta(seconds=0.2))
        time.sleep(1 if rank else 2.5)

    assert_healthy(run(train))


def test_weights_broadcast_in_a_different_order_are_crossed():
    def train(rank):
        weights = {name: torch.ones(2) for name in sorted(["a", "b"], reverse=rank == 1)}
        for name in weights:
            dist.broadcast(weights[name], 0)

    assert "'a'" in only(run(train), "crossed-collectives").message


def test_two_models_whose_backward_passes_are_swapped_are_crossed():
    def train(rank):
        pairs = [replica(), replica()]
        for loss in [model(torch.randn(8, 4)).sum() for model, _ in pairs][:: 1 - 2 * rank]:
            loss.backward()
        for _, optimizer in pairs:
            optimizer.step()

    assert "DDP model 2" in only(run(train), "crossed-collectives").message


def test_ranks_that_each_make_only_their_own_group_are_a_mismatch():
    trial = run(lambda rank: dist.new_group([[0, 1], [2, 3]][rank // 2]) and None, nprocs=4)
    assert "of ranks 2-3" in only(trial, "collective-mismatch").message


def swapping_through_broadcasts(rank):
    mine, theirs = torch.ones(1), torch.ones(1)
    steps = [
        lambda: dist.broadcast(mine, rank),
        lambda: dist.broadcast(theirs, 1 - rank),
    ]
    for step in steps[:: 1 - 2 * rank]:
        step()


def taking_turns(rank):
    for step in range(4):
        if step % 2 == rank:
            dist.all_reduce(torch.ones(2))
            dist.broadcast(torch.ones(2), step % 2)
        else:
            dist.all_reduce(torch.zeros(2))
            dist.broadcast(torch.empty(2), step % 2)


def async_calls_in_opposite_orders(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    first = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)
    time.sleep(1.2)
    dist.all_reduce(torch.ones(1), group=groups[1 - rank])
    first.wait()


def a_late_thread_that_frees_the_others(rank):
    def answer():
        time.sleep(1.5)
        dist.send(torch.ones(1), 1)

    threading.Thread(target=answer).start() if rank == 0 else dist.recv(torch.ones(1), 0)
    dist.barrier()


def receiving_from_anyone(rank):
    dist.recv(torch.ones(1)) if rank == 0 else dist.send(torch.ones(1), 0)
    dist.recv(torch.ones(2), 1) if rank == 0 else dist.send(torch.ones(2), 0)


def a_scalar_against_one_element(rank):
    dist.all_reduce(torch.ones((1,) * rank))
    dist.monitored_barrier()


def a_collective_in_a_handler(rank):
    try:
        raise MemoryError
    except MemoryError:
        dist.barrier()


@pytest.mark.parametrize(
    "program",
    [
        taking_turns,
        swapping_through_broadcasts,
        async_calls_in_opposite_orders,
        a_late_thread_that_frees_the_others,
        receiving_from_anyone,
        a_scalar_against_one_element,
        a_collective_in_a_handler,
    ],
)
def test_an_unusual_but_sound_program_gets_no_finding(program):
    assert_healthy(run(program))


def test_a_stall_is_followed_into_a_dataloader_worker():
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            time.sleep(1000)

    def train(rank):
        if rank == 1:
            next(iter(DataLoader(Slow(), num_workers=1)))
        dist.barrier()

    trial = run(train, timeout=2)
    finding = only(trial, "stall")
    assert (finding.ranks, sources(finding)[0]) == ((1,), "time.sleep(1000)")
    assert trial.ranks[0].activity.startswith("waiting for rank 1 at ")


def test_a_stall_is_traced_along_a_chain_of_waits_to_a_dead_thread():
    def train(rank):
        if rank == 2:
            threading.Thread(target=lambda: int("corrupt")).start()
            queue.Queue().get()
        dist.recv(torch.ones(1), rank + 1)

    finding = only(run(train, nprocs=3, timeout=1.5), "stall")
    assert finding.ranks == (2,)
    assert "'corrupt'" in finding.message


def test_without_probes_a_stall_is_read_from_the_stacks():
    trial = run(lambda rank: time.sleep(1000) if rank else dist.barrier(), timeout=1, watch=False)
    assert only(trial, "stall").ranks == (1,)
    assert not trial.ranks[0].collectives
