"""Holds a second run against a first. They share the folder that `NOTES` names."""

import os
import pickle
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_notebook._reproduce.assertions.common import parameters, whole


def notes(name: str) -> Path:
    return Path(os.environ["NOTES"], name)


def joined(parts: list[Any]) -> Any:
    """One batch from the ranks' batches."""
    first = parts[0]
    if torch.is_tensor(first):
        return torch.cat(parts) if first.dim() else first
    if hasattr(first, "keys"):
        return type(first)({key: joined([part[key] for part in parts]) for key in first})
    if isinstance(first, (list, tuple)) and not isinstance(first[0], str):
        return [joined(list(column)) for column in zip(*parts, strict=True)]
    return [text for part in parts for text in part] if isinstance(first, (list, tuple)) else first


def share_batches(ranks: int) -> None:
    """The ranks save what their loaders give. One process gets those batches, joined. Dropout is off in both."""
    iterate, passes = torch.utils.data.DataLoader.__iter__, []

    def batches(loader: Any) -> Iterator[Any]:
        passes.append(loader)
        name = f"pass-{len(passes)}"
        if torch.distributed.get_world_size() == ranks:
            for number, batch in enumerate(iterate(loader)):
                notes(f"{name}-{number}-{os.environ['RANK']}").write_bytes(pickle.dumps(batch))
                yield batch
            return
        for number in range(len(list(notes("").glob(f"{name}-*-0")))):
            yield joined([pickle.loads(file.read_bytes()) for file in sorted(notes("").glob(f"{name}-{number}-*"))])

    torch.utils.data.DataLoader.__iter__ = batches  # type: ignore[assignment]
    torch.nn.functional.dropout = lambda tensor, *args, **kwargs: tensor


def hand_over_files(step: int, *, is_first: bool) -> None:
    """The first run works in a copy of this folder. The second starts on that, as it was when this step was taken."""
    stepped: list[Any] = []

    def copy(name: str) -> None:
        notes(f"{name}-{os.environ['RANK']}").touch()
        while len(list(notes("").glob(f"{name}-*"))) < int(os.environ["WORLD_SIZE"]):
            time.sleep(0.01)
        if os.environ["RANK"] == "0":
            shutil.copytree(".", notes("partial"), symlinks=True).rename(notes(name))
        while not notes(name).exists():
            time.sleep(0.01)

    def count(optimizer: Any, *_: Any) -> None:
        stepped.append(optimizer)
        if optimizer is stepped[0] and stepped.count(optimizer) == step:
            copy("second")

    if is_first:
        copy("first")
        register_optimizer_step_post_hook(count)
    os.chdir(notes("first" if is_first else "second"))


def hold_against_first(kind: str, *, is_first: bool, first_step: int = 1) -> None:
    """The first run saves each step's numbers, and the second asserts that its own are close."""
    stepped: list[Any] = []

    def hold(what: str, tensors: list[Any]) -> None:
        step = first_step + len(stepped) - 1
        ours = torch.cat([whole(tensor).flatten()[:4096].double().cpu() for tensor in tensors] or [torch.zeros(1)])
        if os.environ["RANK"] == "0" and is_first:
            torch.save(ours, notes(f"{what}-{step}"))
        elif not is_first and notes(f"{what}-{step}").exists():
            theirs = torch.load(notes(f"{what}-{step}"))
            distance = (ours - theirs).norm() / theirs.norm().clamp(min=1e-30)
            tolerance = 0.01 if torch.cuda.is_available() else 0.001
            assert distance <= tolerance, f"{kind}: the runs' {what} differ by {distance:.2%} at step {step}"

    def before_step(optimizer: Any, *_: Any) -> None:
        stepped.append(weights := [whole(parameter).clone() for parameter in parameters(optimizer)])
        hold("weights", weights)
        hold("gradients", [parameter.grad for parameter in parameters(optimizer) if parameter.grad is not None])
        hold("learning rates", [torch.as_tensor(group["lr"]) for group in optimizer.param_groups])

    def after_step(optimizer: Any, *_: Any) -> None:
        weights, stepped[-1] = stepped[-1], None
        if is_first or first_step > 1:  # a checkpoint that lost the optimizer's state shows only here
            hold("updates", [whole(now) - then for now, then in zip(parameters(optimizer), weights, strict=True)])

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
