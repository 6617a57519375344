"""Generated programs end alike on pretend GPUs and on CUDA's."""

import random

import pytest
import torch
from gpus import two_gpus
from trials import run

pytestmark = [pytest.mark.gpu, two_gpus]

MAKERS = ["torch.ones(2, 2, device={})", "torch.tensor(2.0, device={})", "torch.eye(2).to({})"]
STEPS = [
    *(
        "{0} + {1}",
        "{0} * {1}",
        "torch.stack([{0}, {0}]).sum(0) - {1}",
        "torch.cat([{0}.view(-1), {1}.view(-1)]).sum()",
    ),
    *("{0}.to({1})", "{0}.type_as({1})", "{0}.cpu()", "{0}.cuda()", "{0}.cuda(1)", "{0}.detach().clone()"),
    *("torch.zeros_like({0})", "{0}.new_ones(2, 2)", "torch.as_tensor({0})", "torch.tensor({0}.numpy())"),
]


def program(chance):
    places = ["'cpu'", "'cuda'", "'cuda:0'", "'cuda:1'", "1"]
    lines = [f"{name} = {chance.choice(MAKERS).format(chance.choice(places))}" for name in "ab"]
    return "\n".join([*lines, *(f"{name} = {chance.choice(STEPS).format(*chance.sample('ab', 2))}" for name in "aba")])


def endings(programs):
    for text in programs:
        try:
            exec(text, names := {"torch": torch})
            yield str(names["a"].device), names["a"].tolist()
        except (RuntimeError, TypeError) as error:
            yield type(error).__name__


def test_results_land_on_the_same_device_or_raise_the_same_error():
    programs = [program(random.Random(seed)) for seed in range(400)]
    pretend, real = (
        run(lambda: list(endings(programs)), device=device, watch=False).ranks[0].value
        for device in ("pretend", "cuda")
    )
    assert {ending if isinstance(ending, str) else ending[0] for ending in real} >= {"cpu", "cuda:1", "RuntimeError"}
    assert [(text, a, b) for text, a, b in zip(programs, pretend, real, strict=True) if a != b] == []
