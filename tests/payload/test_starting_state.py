"""Ranks start from the user's seeds and settings."""

import json
import logging
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from trials import only, replica, run, values

pytestmark = pytest.mark.slow


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_seeded_libraries_go_on_from_the_callers_state_and_the_seed_repeats_it():
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(3)
    draw()
    trial = run(draw, seed=None)
    assert values(trial) == [draw()] * 2
    assert values(run(draw, seed=trial.seed)) == values(trial)


def test_only_what_the_caller_seeded_is_alike():
    code = """if True:
        import json, random, numpy, torch, ddp_notebook as dn
        def alike():
            first, second = dn.trial(lambda: (torch.rand(()).item(), numpy.random.rand(), random.random())).ranks
            return [one == other for one, other in zip(first.value, second.value)]
        found = [alike()]
        torch.manual_seed(0)
        print(json.dumps([*found, alike()]))
    """
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert json.loads(output.splitlines()[-1]) == [[False, False, False], [True, False, False]]


def test_a_number_seeds_every_library_as_the_user_would():
    trial = run(draw, seed=7)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(7)
    assert (values(trial), trial.seed) == ([draw()] * 2, 7)


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "seven", "r00000000-0123456789"])
def test_a_seed_that_cannot_be_used_is_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        run(draw, seed=seed)


def test_a_finding_that_follows_from_the_callers_seed_says_so():
    rows = torch.randn(32, 4)

    def job():
        model, optimizer = replica()
        for batch in DataLoader(rows, 4, shuffle=True):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(11)
    assert "seeded with 11" in only(run(job, seed=None), "duplicate-data").message


@pytest.mark.parametrize(("hash_seed", "is_alike"), [(None, False), ("5", True)])
def test_ranks_order_a_set_as_under_torchrun(monkeypatch, hash_seed, is_alike):
    monkeypatch.setenv("PYTHONHASHSEED", hash_seed) if hash_seed else monkeypatch.delenv("PYTHONHASHSEED", False)
    first, second = values(run(lambda: list({f"metric {number}" for number in range(40)})))
    assert (first == second) == is_alike


def test_logging_levels_and_warning_filters_reach_the_ranks(caplog):
    caplog.set_level(logging.DEBUG, "my.project")

    def job():
        assert logging.getLogger("my.project").isEnabledFor(logging.DEBUG)
        warnings.warn("noise", stacklevel=1)
        warnings.warn("a real problem", stacklevel=1)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "noise")
        warnings.filterwarnings("error", "a real")
        trial = run(job)
    assert "UserWarning: a real problem" in only(trial, "exception").message
    assert "UserWarning: noise" not in trial.ranks[0].log


def test_torchs_settings_reach_the_ranks(monkeypatch):
    def settings():
        return torch.is_anomaly_enabled(), torch.backends.cudnn.benchmark, torch._dynamo.config.cache_size_limit

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with torch.autograd.set_detect_anomaly(True), torch._dynamo.config.patch(cache_size_limit=77):
        assert values(run(settings)) == [(True, True, 77)] * 2
    assert not values(run(settings))[0][0]
