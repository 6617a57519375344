"""Assertions against faults in the weights and their optimizer."""

import sys
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._reproduce.assertions.common import Check, before, is_same_on_ranks, on_ranks, parameters, whole


def replica_divergence(kind: str = "replica-divergence") -> Check:
    sums = []
    register_optimizer_step_post_hook(lambda opt, *_: sums.append([whole(p).sum().item() for p in parameters(opt)]))

    def check() -> None:
        assert is_same_on_ranks(sums), f"{kind}: the ranks' weights differ"

    return check


def separate_copies() -> Check:
    return replica_divergence("separate-copies")


def non_finite() -> Check:
    finite: list[bool] = []

    def note(optimizer: Any, *_: Any) -> None:
        finite.extend(bool(whole(parameter).isfinite().all()) for parameter in parameters(optimizer))

    def check() -> None:
        assert all(finite), "non-finite: a weight is NaN or infinite"

    register_optimizer_step_post_hook(note)
    return check


def nothing_ran() -> Check:
    steps = []
    register_optimizer_step_post_hook(lambda *_: steps.append(1))

    def check() -> None:
        assert steps, "nothing-ran: no optimizer took a step"

    return check


def stale_optimizer() -> Check:
    used: set[Any] = set()
    with_gradient: set[Any] = set()
    stepped: set[Any] = set()

    def note(optimizer: Any, *_: Any) -> None:
        stepped.update(parameters(optimizer))
        with_gradient.update(p for module in used for p in module.parameters(recurse=False) if p.grad is not None)

    def check() -> None:
        left = with_gradient - stepped
        assert not left, f"stale-optimizer: {len(left)} parameters get gradients, and are in no optimizer"

    register_module_forward_pre_hook(lambda module, _: used.add(module))
    register_optimizer_step_pre_hook(note)
    return check


def unloaded_state() -> Check:
    missed: set[Any] = set()
    emptied: set[Any] = set()
    to_empty = torch.nn.Module.to_empty

    def own(module: Any) -> list[Any]:
        held = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        return [tensor.detach() for tensor in held if tensor.is_floating_point()]

    def note_load(module: Any, /, state_dict: Any, *_: Any, **__: Any) -> None:
        if module.state_dict().keys() & state_dict.keys():
            missed.difference_update([each for each in missed if module in each.modules() or each in module.modules()])
        elif state_dict:
            missed.add(module)

    def to_nan(model: Any, **where: Any) -> Any:
        for module in to_empty(model, **where).modules():
            emptied.add(module)
            for tensor in own(module):
                tensor.fill_(float("nan"))
        return model

    def look(module: Any, _: Any) -> None:
        is_empty = module in emptied and any(whole(tensor).isnan().any() for tensor in own(module))
        assert not is_empty, f"unloaded-state: nothing filled a {type(module).__name__} after to_empty"
        emptied.discard(module)

    def check() -> None:
        assert not missed, "unloaded-state: load_state_dict matched no key"

    before(torch.nn.Module, "load_state_dict", note_load)
    torch.nn.Module.to_empty = to_nan  # type: ignore[assignment]
    register_module_forward_pre_hook(look)
    return check


def unsynced_metric() -> Check:
    """Notes the numbers by which a schedule, a checkpoint or an early stop is decided."""
    deciders = {"step": "metrics", "check_monitor_top_k": "current", "_evaluate_stopping_criteria": "current"}
    values: list[float] = []

    def note(frame: Any, event: str, _: Any) -> None:
        argument = deciders.get(frame.f_code.co_name) if event == "call" else None
        if argument and (value := frame.f_locals.get(argument)) is not None:
            values.append(float(value))

    def check() -> None:
        sys.setprofile(None)
        assert is_same_on_ranks(values), f"unsynced-metric: the ranks decided by {[v[:3] for v in on_ranks(values)]}"

    sys.setprofile(note)
    return check
