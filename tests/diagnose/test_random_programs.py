"""Random collective programs. Plain gloo, with the probes off, says which of them really go wrong."""

import random

import pytest
import torch
import torch.distributed as dist
from trials import assert_healthy, run

pytestmark = pytest.mark.slow

KINDS = ["all_reduce", "broadcast", "all_gather", "reduce", "barrier", "message", "async"]


def generate(seed):
    chance = random.Random(seed)
    size = chance.randint(2, 4)
    groups = [list(range(size)), *(sorted(chance.sample(range(size), 2)) for _ in range(2))]
    programs = [[] for _ in range(size)]
    for _ in range(chance.randint(6, 14)):
        group = chance.randrange(len(groups))
        kind, (root, peer) = chance.choice(KINDS), chance.sample(groups[group], 2)
        step = kind, group, root, peer, chance.randint(1, 5)
        for rank in (root, peer) if kind == "message" else groups[group]:
            programs[rank].append(step)
    for program in programs:
        program.append(("all_reduce", 0, 0, 0, 7))
    return chance, groups, programs


def plant(chance, programs):
    program = chance.choice(programs)
    at = chance.randrange(len(program))
    fault = chance.choice(["skip", "repeat", "leave"])
    program[at:] = {"skip": program[at + 1 :], "repeat": [program[at], *program[at:]], "leave": []}[fault]


def execute(groups, programs, rank):
    handles, pending = [None, *(dist.new_group(ranks) for ranks in groups[1:])], []
    for kind, index, root, peer, length in programs[rank]:
        group, tensor = handles[index], torch.ones(length)
        if kind == "message":
            dist.send(tensor, peer, group) if rank == root else dist.recv(tensor, root, group)
        elif kind == "async":
            pending.append(dist.all_reduce(tensor, group=group, async_op=True))
        elif kind == "all_gather":
            dist.all_gather([torch.ones(length) for _ in groups[index]], tensor, group)
        elif kind in ("broadcast", "reduce"):
            getattr(dist, kind)(tensor, root, group=group)
        else:
            dist.barrier(group) if kind == "barrier" else dist.all_reduce(tensor, group=group)
    for work in pending:
        work.wait()


@pytest.mark.parametrize("seed", range(12))
def test_a_sound_program_raises_no_alarm(seed):
    _, groups, programs = generate(seed)
    assert_healthy(run(execute, groups, programs, nprocs=len(programs)))


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_planted_fault_is_proven_without_waiting_for_the_time_limit(seed):
    chance, groups, programs = generate(seed)
    plant(chance, programs)
    assert not run(execute, groups, programs, nprocs=len(programs), watch=False, timeout=1.5).ok
    trial = run(execute, groups, programs, nprocs=len(programs))
    assert trial.outcome != "timed-out"
    assert [finding.kind for finding in trial.findings] == ["collective-mismatch"], str(trial)
