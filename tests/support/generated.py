"""The events of a job of any size, in which one rank goes to a barrier while the rest reduce gradients."""

from ddp_notebook._diagnose import Diagnosis
from ddp_notebook._diagnose.faults import divergence, model_mismatch
from ddp_notebook._findings import Location
from ddp_notebook._protocol import events
from ddp_notebook._protocol.channels import Channel


def job(size, odd, steps=20):
    channel = Channel("group", ((0, size - 1),), generation=1)
    model = Channel("model", channel.runs, generation=1), 1
    for rank in range(size):
        yield rank, events.Started("cpu")
        yield rank, events.Site(1, (Location("train.py", 20, "loss.backward()"),))
        yield rank, events.Site(2, (Location("train.py", 31, "dist.barrier()"),))
        yield rank, model_mismatch.Wrapped(model, (model_mismatch.Slot("weight", "float32[4]", "parameter"),), 1)
        yield rank, divergence.Tracked(model, "step", ("weight",))
    for step in range(1, steps + 2):
        for rank in range(size):
            if step > steps and rank == odd:
                yield rank, events.Called(channel, step, "barrier", "barrier", 2)
            else:
                yield (
                    rank,
                    events.Called(channel, step, "all_reduce", "all_reduce", 1, "float32[4]", origin="gradients"),
                )
            if step <= steps:
                yield rank, divergence.Weights(model, "step", step, step, "step", (step,), whole=True)
                yield rank, events.Stepped(0.1, 0.2, 0.0)
    for rank in list(range(size)) * 3:
        yield rank, events.Beat(2 if rank == odd else 1, blocked=(channel, steps + 1))


def replay(size, stream):
    diagnosis = Diagnosis(size)
    for rank, event in stream:
        diagnosis.add(rank, event)
    return diagnosis
