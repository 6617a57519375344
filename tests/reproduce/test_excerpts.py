"""A reproduction shares and trains as the trial did, since it carries the same code."""

import collections
import types

import torch
from trials import run, values

from ddp_notebook._reproduce import excerpts

Pair = collections.namedtuple("Pair", "rows scale")


class Scaled(torch.nn.Linear):
    def forward(self, pair, names):
        assert len(names) == len(pair.rows)
        return types.SimpleNamespace(loss=(super().forward(pair.rows) * pair.scale).square().mean())


def test_it_needs_nothing_of_ours_and_gives_the_trials_weights():
    source, model, batch = (
        excerpts.training(),
        Scaled(4, 1),
        (Pair(torch.randn(5, 4), torch.full((1,), 50.0)), list("abcde")),
    )

    def reproduction(rank, world_size):
        exec(source, code := {"__name__": "builtins"})
        share = code["for_rank"]((batch, {}), rank, world_size)
        code["train"](model, torch.nn.parallel.DistributedDataParallel(model), code["to_device"](share, "cpu"), 3)
        return model.weight.tolist()

    assert "ddp_notebook" not in source
    assert values(run(reproduction))[0] == values(run(model, *batch))[0]["state_dict"]["weight"].tolist()
