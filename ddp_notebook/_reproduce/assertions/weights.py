"""Assertions against faults in the weights and their optimizer."""

import sys
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook, register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._reproduce.assertions.common import Check, before, is_same_on_ranks, on_ranks, parameters, whole


def replica_divergence(kind: str = "replica-divergence") -> Check:
    sums: list[list[float]] = []
    frozen: dict[Any, list[float]] = {}

    def note(module: Any, _: Any) -> None:
        if module not in frozen and torch.is_grad_enabled():
            frozen[module] = [p.sum().item() for p in module.parameters(recurse=False) if not p.requires_grad]

    def check() -> None:
        assert is_same_on_ranks([sums, *filter(None, frozen.values())]), f"{kind}: the ranks' weights differ"

    register_module_forward_pre_hook(note)
    register_optimizer_step_post_hook(lambda opt, *_: sums.append([whole(p).sum().item() for p in parameters(opt)]))
    return check


def separate_copies() -> Check:
    return replica_divergence("separate-copies")


def non_finite() -> Check:
    finite: list[bool] = []
    losses: list[bool] = []

    def note(optimizer: Any, *_: Any) -> None:
        finite.extend(bool(whole(parameter).isfinite().all()) for parameter in parameters(optimizer))

    def check() -> None:
        assert all(finite), "non-finite: a weight is NaN or infinite"
        assert 2 * sum(losses[-8:]) > len(losses[-8:]) or not losses, "non-finite: the last losses are NaN or infinite"

    before(torch.Tensor, "backward", lambda loss, *_, **__: losses.append(bool(loss.isfinite().all())))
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


def stale_gradient() -> Check:
    used: dict[Any, Any] = {}
    held: dict[Any, None] = {}
    stale: list[int] = []

    def after_step(optimizer: Any, *_: Any) -> None:
        """Other optimizers' gradients count too, since the pass that made them has had its step."""
        held.update(dict.fromkeys(parameters(optimizer)))
        used.update((p, whole(p.grad).clone()) for p in held if p.grad is not None)

    def before_backward(*_: Any, **__: Any) -> None:
        stale.append(sum(p.grad is not None and old.any() and whole(p.grad).equal(old) for p, old in used.items()))

    def check() -> None:
        assert not any(stale), "stale-gradient: a backward pass added to gradients from before a step"

    register_optimizer_step_post_hook(after_step)
    before(torch.autograd, "backward", before_backward)
    return check


def optimizer_divergence() -> Check:
    seen: list[object] = []

    def note(optimizer: Any, *_: Any) -> None:
        count = max((float(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)
        groups = [
            {name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups
        ]
        seen.append((count, groups))

    def check() -> None:
        assert is_same_on_ranks(seen), "optimizer-divergence: the ranks' optimizers or scalers differ"

    register_optimizer_step_post_hook(note)
    before(torch.amp.GradScaler, "step", lambda scaler, *_, **__: seen.append(scaler.get_scale()))
    return check


def broken_tie() -> Check:
    holders: dict[Any, list[tuple[Any, str]]] = {}

    def note(module: Any, name: str, parameter: Any) -> None:
        holders.setdefault(parameter, []).append((module, name))

    def check() -> None:
        for ends in holders.values():
            now = {id(getattr(module, name, None)) for module, name in ends}
            assert len(now) == 1, f"broken-tie: the {ends[0][1]} that {len(ends)} layers shared is no longer one"

    register_module_parameter_registration_hook(note)
    return check


def unreplicated_input() -> Check:
    from torch.distributed.tensor import DTensor

    from_local, alike = DTensor.from_local, []

    def checking(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        made = from_local(tensor, *args, **kwargs)
        first = from_local(
            tensor.detach().clone(),
            made.device_mesh,
            made.placements,
            run_check=True,
            shape=made.shape,
            stride=made.stride(),
        )
        alike.append(torch.allclose(first.to_local(), tensor, rtol=0.02, atol=1e-6))
        return made

    def check() -> None:
        assert all(on_ranks(all(alike))), "unreplicated-input: a tensor that is taken for replicated differs"

    DTensor.from_local = staticmethod(checking)  # type: ignore[method-assign,assignment]
    return check


def unloaded_state() -> Check:
    missed: set[Any] = set()
    emptied: set[Any] = set()
    states: list[bool] = []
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
        assert all(states), "unloaded-state: an optimizer was loaded with no state"

    before(torch.optim.Optimizer, "load_state_dict", lambda _, state_dict: states.append(bool(state_dict["state"])))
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
