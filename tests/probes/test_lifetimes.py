"""What the user's code lets go of is freed at once, as it is unwatched. On a GPU, anything later costs memory."""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
from trials import replica, run, values


def step(model, optimizer, batch):
    model(batch).sum().backward()
    optimizer.step()


def a_variable_beside_a_collective():
    def reduce(activations):
        dist.barrier()
        return weakref.ref(activations)

    return reduce(torch.ones(3))()


def a_variable_beside_a_loop_over_metrics():
    activations, metrics = torch.ones(3), {"loss": torch.ones(1)}
    reference = weakref.ref(activations)
    for name in metrics:
        dist.all_reduce(metrics[name])
    del activations
    return reference()


def a_model_beside_an_optimizer_of_other_parameters():
    model, _ = replica()
    reference = weakref.ref(model.module.head.weight)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    del model, _
    return reference()


def a_variable_beside_a_long_wait():
    def wait(activations):
        time.sleep(0.5 * dist.get_rank())
        dist.barrier()
        return weakref.ref(activations)

    return wait(torch.ones(3))()


def a_trained_model():
    model, optimizer = replica()
    reference = weakref.ref(model.module.head.weight)
    step(model, optimizer, torch.ones(4))
    del model, optimizer
    return reference()


def a_batch_after_its_step():
    model, optimizer = replica()
    batch = torch.ones(4)
    reference = weakref.ref(batch)
    step(model, optimizer, batch)
    del batch
    return reference()


def a_data_set():
    model, optimizer = replica()
    whole = TensorDataset(torch.randn(16, 4))
    reference, part = weakref.ref(whole), Subset(whole, range(12))
    for (batch,) in DataLoader(part, 2, sampler=DistributedSampler(part)):
        step(model, optimizer, batch)
    del whole, part
    return reference()


@pytest.mark.parametrize(
    "what_is_left_of",
    [
        a_variable_beside_a_collective,
        a_variable_beside_a_loop_over_metrics,
        a_model_beside_an_optimizer_of_other_parameters,
        a_variable_beside_a_long_wait,
        a_trained_model,
        a_batch_after_its_step,
        a_data_set,
    ],
)
def test_watching_keeps_nothing_alive(what_is_left_of):
    def train():
        gc.disable()
        return what_is_left_of() is None

    assert values(run(train)) == [True, True]


def test_the_users_own_locals_stay_whole():
    def train():
        metrics = {"loss": torch.ones(1)}
        settings = locals()
        for name in metrics:
            dist.all_reduce(metrics[name])
        return "metrics" in settings

    assert values(run(train)) == [True, True]


def test_a_module_can_swap_its_parameters_once_its_wrapper_is_gone():
    def train():
        torch.__future__.set_swap_module_params_on_conversion(True)
        model, optimizer = replica()
        step(model, optimizer, torch.ones(4))
        module = model.module
        del model
        return module.double().head.weight.dtype

    assert values(run(train)) == [torch.float64] * 2
