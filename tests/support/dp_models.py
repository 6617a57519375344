"""Models that DataParallel breaks and models that it suits, for the rehearsal and for real GPUs alike."""

import collections
import dataclasses
import functools
import traceback
import types
import typing

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import ddp_notebook as dn
from ddp_notebook._rank.step_limit import StepLimit
from ddp_notebook._rank.strategies import run_one_process

TABLE = torch.ones(5)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    features: torch.Tensor


class Model(nn.Module):
    """One layer, with `step(self, x, ...)` as its forward pass and whatever `setup(self)` adds."""

    def __init__(self, step, setup=None):
        super().__init__()
        self.layer = nn.Linear(5, 5)
        self.step = step
        if setup:
            setup(self)

    def forward(self, x, extra=None):
        return self.step(self, x) if extra is None else self.step(self, x, extra)

    def project(self, x):
        return self.layer(x)


class Case(typing.NamedTuple):
    step: typing.Callable
    setup: typing.Callable | None = None
    extra: object = None

    def build(self):
        torch.manual_seed(0)
        return Model(self.step, self.setup), (torch.randn(6, 5), *(() if self.extra is None else (self.extra,)))


def has(**makers):
    def setup(model):
        for name, make in makers.items():
            setattr(model, name, make(model))

    return setup


def buffer(model):
    model.register_buffer("mean", torch.zeros(5))


def masked(self, x):
    mask = torch.ones(5)
    return self.layer(x) * mask


def accumulate(self, x):
    total = torch.tensor(0.0)
    total += self.layer(x).sum()
    return total


def count_calls(self, x):
    self.calls += 1
    return self.layer(x)


def rebind_buffer(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
    return self.layer(x)


def update_buffer(self, x):
    self.mean.add_(x.mean(0))
    return self.layer(x)


def remember(self, x):
    self.history.append(x.mean())
    return self.layer(x)


def cached(self, x):
    if "ones" not in self.cache:
        self.cache["ones"] = torch.ones(5, device=x.device)
    return self.layer(x) * self.cache["ones"]


def packed(self, x, lengths):
    sequences = rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False)
    return self.gru(sequences)[1][0]


def unpadded(self, x, lengths, total=None):
    sequences = rnn.pack_padded_sequence(x[..., None], lengths.cpu(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.gru(sequences)[0], batch_first=True, total_length=total)[0]


def device_with_fallback(self, x):
    try:
        device = next(self.parameters()).device
    except StopIteration:
        device = x.device
    return self.layer(x) + torch.ones(5, device=device)


def guarded_move(self, x):
    noise = torch.ones(5)
    if x.is_cuda:
        noise = noise.cuda(x.get_device())
    return self.layer(x) + noise


def assign_from_cpu(self, x):
    out = self.layer(x).clone()
    out[0] = torch.ones(5)
    return out[torch.arange(len(x))] * torch.tensor(2.0)


def hook_on_original(model):
    model.other = nn.Linear(5, 5)
    model.layer.register_forward_hook(lambda module, args, output: model.other(output))


def untied(model):
    model.other = nn.Linear(5, 5)
    model.other.weight.data = model.layer.weight.data


def tied(model):
    model.other = nn.Linear(5, 5)
    model.other.weight = model.layer.weight


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.device = x.device
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -torch.ones(5, device=ctx.device)


def doubled(x):
    return x * 2


LENGTHS = torch.tensor([5, 4, 3, 2, 2, 1])
GRU = has(gru=lambda m: nn.GRU(1, 3, batch_first=True))
ALIAS = has(alias=lambda m: m.layer.weight.data)

# Each with the kind of finding, and words that it must hold. Real DataParallel raises on all of these.
RAISING = {
    "cpu output": (
        Case(lambda s, x: {"y": s.layer(x), "score": torch.tensor(1.0)}),
        "gather",
        "output['score'] is a CPU",
    ),
    "output moved to cpu": (Case(lambda s, x: Pair(s.layer(x), x.cpu())), "gather", "output.right is a CPU"),
    "int output": (Case(lambda s, x: (s.layer(x), len(x))), "gather", "output[1] is a Python int"),
    "list of floats": (Case(lambda s, x: (s.layer(x), x[0].tolist())), "gather", "list of Python float"),
    "numpy output": (Case(lambda s, x: (s.layer(x), x.cpu().numpy())), "gather", "numpy.ndarray"),
    "dataclass output": (Case(lambda s, x: Record(s.layer(x))), "gather", "Record"),
    "defaultdict output": (Case(lambda s, x: collections.defaultdict(list, y=s.layer(x))), "gather", "defaultdict"),
    "ragged output": (Case(unpadded, GRU, LENGTHS), "gather", "total_length"),
    "plain tensor": (
        Case(lambda s, x: s.layer(x) * s.scale, has(scale=lambda m: torch.ones(5))),
        "not-replicated",
        "model.scale",
    ),
    "derived from a plain tensor": (
        Case(lambda s, x: s.layer(x) * s.table[:5].exp(), has(table=lambda m: torch.ones(9))),
        "not-replicated",
        "model.table",
    ),
    "tensor in a dict": (
        Case(lambda s, x: s.layer(x) * s.by["a"], has(by=lambda m: {"a": torch.ones(5)})),
        "not-replicated",
        "model.by['a']",
    ),
    "layers in a list": (
        Case(lambda s, x: s.blocks[0](s.layer(x)), has(blocks=lambda m: [nn.Linear(5, 5)])),
        "not-replicated",
        "nn.ModuleList",
    ),
    "parameters in a list": (
        Case(lambda s, x: s.layer(x) * s.gains[0], has(gains=lambda m: [nn.Parameter(torch.ones(5))])),
        "not-replicated",
        "ParameterList",
    ),
    "global tensor": (Case(lambda s, x: s.layer(x) * TABLE), "not-replicated", "TABLE"),
    "made on the cpu": (Case(masked), "wrong-device", "mask is made on the CPU"),
    "legacy constructor": (Case(lambda s, x: s.layer(x) + torch.FloatTensor(5).zero_()), "wrong-device", "FloatTensor"),
    "from numpy": (
        Case(lambda s, x: s.layer(x) + torch.from_numpy(numpy.ones(5, "float32"))),
        "wrong-device",
        "from_numpy",
    ),
    "cast to a cpu type": (Case(lambda s, x: s.layer(x.type(torch.FloatTensor))), "wrong-device", "sent to the CPU"),
    "fixed gpu": (Case(lambda s, x: s.layer(x) + torch.ones(5).to("cuda:0")), "wrong-device", "cuda:0"),
    "stored device": (
        Case(lambda s, x: s.layer(x.to(s.device)), has(device=lambda m: torch.device("cuda", 0))),
        "wrong-device",
        "s.device",
    ),
    "cpu accumulator": (Case(accumulate), "wrong-device", "total is made on the CPU"),
    "layer made in forward": (Case(lambda s, x: nn.Linear(5, 5)(s.layer(x))), "wrong-device", "nn.Linear(5, 5)"),
    "lengths on the gpu": (Case(packed, GRU, LENGTHS), "wrong-device", "lengths.cpu()"),
    "next parameter": (
        Case(lambda s, x: s.layer(x.to(next(s.parameters()).dtype))),
        "replica-parameters",
        "StopIteration",
    ),
    "indexed parameters": (Case(lambda s, x: x @ list(s.layer.parameters())[0]), "replica-parameters", "IndexError"),  # noqa: RUF015
    "bound method": (
        Case(lambda s, x: s.run(x), has(run=lambda m: m.project)),
        "bound-to-original",
        "model.run (project)",
    ),
    "closure": (Case(lambda s, x: s.run(x), has(run=lambda m: lambda x: m.layer(x))), "bound-to-original", "closure"),
    "partial": (
        Case(lambda s, x: s.run(x), has(run=lambda m: functools.partial(functional.linear, weight=m.layer.weight))),
        "bound-to-original",
        "model.run",
    ),
    "table of methods": (
        Case(lambda s, x: s.ops["a"](x), has(ops=lambda m: {"a": m.project}, unused=lambda m: m.project)),
        "bound-to-original",
        "model.ops['a']",
    ),
    "list of registered layers": (
        Case(lambda s, x: s.order[0](x), has(order=lambda m: [m.layer])),
        "bound-to-original",
        "model.order",
    ),
    "hook": (Case(lambda s, x: s.layer(x), hook_on_original), "bound-to-original", "hook <lambda> on model.layer"),
    "dataclass argument": (
        Case(lambda s, x, r: s.layer(r.features), None, Record(torch.ones(6, 5))),
        "not-split",
        "extra.features",
    ),
    "shared matrix": (Case(lambda s, x, m: s.layer(x) @ m, None, torch.eye(5)), "not-split", "extra has shape [5, 5]"),
    "scalar argument": (
        Case(lambda s, x, t: s.layer(x) / t, None, torch.tensor(2.0)),
        "not-split",
        "no batch dimension",
    ),
    "list as long as the batch": (
        Case(lambda s, x, w: s.layer(x) * x.new_tensor(w)[:, None], None, [1.0] * 6),
        "not-split",
        "extra (list)",
    ),
    "stored batch size": (Case(lambda s, x: s.layer(x.view(6, 5))), "exception", "whole batch"),
    "alias of data": (
        Case(lambda s, x: s.layer(x) @ s.alias, ALIAS),
        "data-alias",
        "model.alias is an alias of model.layer.weight",
    ),
}

# Real DataParallel runs these, and may give a wrong result.
SILENT = {
    "string output": (Case(lambda s, x: {"y": s.layer(x), "mode": "train"}), "gather", "output['mode'] is a str"),
    "list of strings": (Case(lambda s, x: (s.layer(x), ["cat"] * len(x))), "gather", "list of Python str"),
    "list of rows": (Case(lambda s, x: list(s.layer(x))), "gather", "one item for each row"),
    "batch-second output": (Case(lambda s, x: s.gru(x[..., None])[1], GRU), "gather", "dimension 1"),
    "penalty over parameters": (
        Case(lambda s, x: s.layer(x) + sum(p.norm() for p in s.parameters())),
        "replica-parameters",
        "silently",
    ),
    "counter": (Case(count_calls, has(calls=lambda m: 0)), "lost-write", "model.calls"),
    "rebound buffer": (Case(rebind_buffer, buffer), "lost-write", "self.mean.copy_"),
    "buffer in place": (Case(update_buffer, buffer), "lost-write", "only the first replica's"),
    "shared list": (Case(remember, has(history=lambda m: [])), "shared-write", "model.history"),
    "shared cache": (Case(cached, has(cache=lambda m: {})), "not-replicated", "model.cache"),
    "layer moved in forward": (
        Case(lambda s, x: s.blocks[0].to(x.device)(s.layer(x)), has(blocks=lambda m: [nn.Linear(5, 5)])),
        "not-replicated",
        "moves it",
    ),
    "names": (Case(lambda s, x, names: s.layer(x) * len(names[0]), None, list("abcdef")), "not-split", "all 6 items"),
    "numpy argument": (Case(lambda s, x, w: s.layer(x) * w[0], None, numpy.ones(6)), "not-split", "extra (ndarray)"),
    "one-row argument": (Case(lambda s, x, b: s.layer(x) + b, None, torch.ones(1, 5)), "not-split", "dropped"),
    "stale alias": (Case(lambda s, x: s.layer(x) @ s.alias.to(x.device), ALIAS), "data-alias", "model.alias"),
    "weights tied by data": (Case(lambda s, x: s.other(s.layer(x)), untied), "data-alias", "model.other.weight"),
}

HEALTHY = {
    "buffer": Case(lambda s, x: s.layer(x) + s.mean, buffer),
    "device of the input": Case(lambda s, x: s.layer(x) + torch.ones(5, device=x.device) + x.new_ones(5)),
    "device of a weight": Case(lambda s, x: s.layer(x) + torch.ones(5).to(s.layer.weight.device)),
    "current gpu": Case(lambda s, x: s.layer(x) + torch.ones(5).cuda() + torch.ones(5, device="cuda")),
    "like the input": Case(
        lambda s, x: s.layer(x) + torch.ones(5).type_as(x) + torch.ones(5).to(x) + torch.ones(5).type(x.type())
    ),
    "keywords": Case(lambda s, x: s.layer(x) + torch.ones(5).to(dtype=x.dtype, device=x.device)),
    "as_tensor": Case(
        lambda s, x: s.layer(x) + torch.as_tensor(TABLE, device=x.device) + torch.tensor([1.0], device=x.device)
    ),
    "guarded move": Case(guarded_move),
    "plain tensor moved": Case(lambda s, x: s.layer(x) * s.scale.to(x.device), has(scale=lambda m: torch.ones(5))),
    "plain scalar": Case(lambda s, x: s.layer(x) * s.scale, has(scale=lambda m: torch.tensor(2.0))),
    "cpu indices and copies": Case(assign_from_cpu),
    "round trip": Case(lambda s, x: s.layer(torch.from_numpy(x.cpu().numpy()).to(x.device))),
    "forced numpy": Case(lambda s, x: s.layer(x) * float(x.numpy(force=True).sum())),
    "parameters with a fallback": Case(device_with_fallback),
    "method without weights": Case(lambda s, x: s.layer(x) * len(s.describe()), has(describe=lambda m: m.extra_repr)),
    "tied weights": Case(lambda s, x: s.other(s.layer(x)), tied),
    "nested outputs": Case(lambda s, x: {"a": [s.layer(x), None], "b": Pair(x.sum(), x), "c": ()}),
    "options": Case(lambda s, x, o: s.layer(x) * o["scale"], None, {"scale": 2, "name": "run", "sizes": (1, 2)}),
    "padded to a total": Case(functools.partial(unpadded, total=5), GRU, LENGTHS),
    "checkpoint": Case(
        lambda s, x: (
            checkpoint(s.layer, x, use_reentrant=False)
            + checkpoint(masked_on, s.layer(x), x.device, use_reentrant=True)
        )
    ),
    "custom function": Case(lambda s, x: Reverse.apply(s.layer(x))),
    "vmap": Case(lambda s, x: s.layer(torch.vmap(doubled)(x))),
    "script": Case(lambda s, x: s.layer(torch.jit.script(doubled)(x))),
    "distribution": Case(lambda s, x: torch.distributions.Normal(s.layer(x), 1.0).rsample()),
    "generator": Case(lambda s, x: s.layer(x) + torch.randn(5, device=x.device, generator=torch.Generator(x.device))),
    "gradient penalty": Case(
        lambda s, x: torch.autograd.grad(s.layer(x.requires_grad_()).square().sum(), x, create_graph=True)[0] * x
    ),
    "sparse matrix": Case(
        lambda s, x: torch.sparse.mm(s.graph, s.layer(x).T).T,
        lambda m: m.register_buffer("graph", torch.eye(5).to_sparse()),
    ),
    "sparse embedding": Case(
        lambda s, x: s.layer(s.embed(x.argmax(1))), has(embed=lambda m: nn.Embedding(5, 5, sparse=True, max_norm=1))
    ),
    "parameter list": Case(
        lambda s, x: s.layer(x) * s.gains[0], has(gains=lambda m: nn.ParameterList([torch.ones(5)]))
    ),
    "batch norm": Case(lambda s, x: s.norm(s.layer(x)), has(norm=lambda m: nn.BatchNorm1d(5))),
    "lstm": Case(
        lambda s, x: s.lstm(x[..., None])[0], has(lstm=lambda m: nn.LSTM(1, 3, 2, batch_first=True, bidirectional=True))
    ),
    "transformer": Case(
        lambda s, x: s.net(
            y := x[..., None].expand(-1, -1, 4), y, tgt_mask=s.net.generate_square_subsequent_mask(5, x.device)
        ),
        has(net=lambda m: nn.Transformer(4, 2, 1, 1, 8, batch_first=True)),
    ),
    "spectral norm": Case(Model.project, lambda m: nn.utils.spectral_norm(m.layer)),
    "parametrized spectral norm": Case(Model.project, lambda m: nn.utils.parametrizations.spectral_norm(m.layer)),
    "weight norm": Case(Model.project, lambda m: nn.utils.parametrizations.weight_norm(m.layer)),
    "frozen layer": Case(lambda s, x: s.other(s.layer(x)), has(other=lambda m: nn.Linear(5, 5).requires_grad_(False))),
}


def masked_on(x, device):
    return x * torch.ones(5, device=device)


CASES = {name: entry[0] for name, entry in (RAISING | SILENT).items()} | HEALTHY


def rehearse_all(device, skipped=()):
    """Every case in one trial, which costs far less than a trial for each."""
    names = [name for name in CASES if name not in skipped]
    trial = dn.trial(_rehearse, (names, torch.device(device)), strategy="dp", nprocs=2, device=device, timeout=300)
    assert trial.ranks[0].value, str(trial)
    return trial.ranks[0].value


def _rehearse(names, device):
    results = {name: types.SimpleNamespace(findings=[], losses=[], error="") for name in names}
    for name, result in results.items():
        host = types.SimpleNamespace(found=result.findings.append, note=str, write=lambda *_: None)
        options = {"strategy": "dp", "replicas": 2, "device": device, "host": host}
        try:
            value = run_one_process(*CASES[name].build(), {}, StepLimit(), **options)
            result.losses = value and value["metrics"]["losses"]
        except Exception:
            result.error = traceback.format_exc()
    return results
