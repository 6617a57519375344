"""Assertions against faults in what the ranks exchange, through collectives or files."""

import functools
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddp_notebook._reproduce.assertions.common import Check, before, on_ranks, tensors_in

GATHERS = [
    name for name in dir(torch.distributed) if re.match(r"all_gather(?!_object)|all_to_all|reduce_scatter", name)
]
GATHERS_TO_ONE = [name for name in dir(torch.distributed) if re.match(r"gather(?!_object)", name)]


def before_collectives(note: Callable[[], object]) -> None:
    """A backward pass counts, since DDP reduces in it."""
    objects = ("all_gather_object", "broadcast_object_list", "gather_object")
    for name in ("all_reduce", "barrier", "broadcast", "reduce", "scatter", *objects, *GATHERS, *GATHERS_TO_ONE):
        before(torch.distributed, name, lambda *args, **kwargs: note())
    before(torch.autograd, "backward", lambda *args, **kwargs: note())


def crossed_collectives() -> Check:
    """Tells calls apart by the lines that led to them, and by the texts in those lines' variables."""
    calls: list[set[str]] = []

    def note() -> None:
        frames = list(traceback.walk_stack(None))
        texts = {
            f"{k}={v}" for frame, _ in frames for k, v in frame.f_locals.items() if type(v) is str and k[:1] != "_"
        }
        calls.append(texts | {f"{frame.f_code.co_filename}:{line}" for frame, line in frames})

    def check() -> None:
        made = on_ranks(calls[:1000])
        common = set.intersection(*(set().union(*each) for each in made))
        for number, together in enumerate(zip(*made, strict=False), 1):
            apart = sorted((set.union(*together) - set.intersection(*together)) & common)
            assert not apart, f"crossed-collectives: the ranks made different calls as their number {number}: {apart}"

    before_collectives(note)
    return check


def lost_gradient() -> Check:
    waiting: set[object] = set()

    def note(*args: Any, **kwargs: Any) -> None:
        for tensor in tensors_in([args, kwargs]):
            if tensor.grad_fn is not None:
                waiting.add(mark := object())
                tensor.register_hook(functools.partial(arrive, mark))

    def arrive(mark: object, gradient: Any) -> None:
        if gradient is not None:
            waiting.discard(mark)

    def check() -> None:
        assert not waiting, f"lost-gradient: no gradient came back to {len(waiting)} gathered tensors"

    for name in ("broadcast", "scatter", *GATHERS, *GATHERS_TO_ONE):
        before(torch.distributed, name, note)
    return check


def ignored_no_sync() -> Check:
    syncing: dict[Any, bool] = {}  # whether each model's latest forward pass ran outside no_sync

    def note(model: Any, *args: Any, **kwargs: Any) -> None:
        syncing[model] = model.require_backward_grad_sync and torch.is_grad_enabled()

    def check(*args: Any, **kwargs: Any) -> None:
        is_late = any(syncs and not model.require_backward_grad_sync for model, syncs in syncing.items())
        assert not is_late, "ignored-no-sync: the forward pass ran outside no_sync(), and the backward pass inside"

    before(torch.nn.parallel.DistributedDataParallel, "forward", note)
    before(torch.autograd, "backward", check)
    return syncing.clear


def misused_collective() -> Check:
    unheeded: list[None] = []

    def note(first: Any = None, *args: Any, **kwargs: Any) -> None:
        unheeded[:] = [None] if kwargs.get("async_op") else []
        tensors = [tensor for tensor in tensors_in(first) if tensor.layout is torch.strided and tensor.numel()]
        assert len({t.data_ptr() for t in tensors}) == len(tensors), "misused-collective: the outputs are one tensor"
        for tensor in tensors if torch.is_tensor(first) else ():
            in_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
            assert in_order.is_contiguous(), "misused-collective: the tensor is not contiguous"

    def check(*args: Any) -> None:
        assert not unheeded, "misused-collective: nothing waited for an asynchronous call"

    for name in ("all_reduce", "broadcast", "reduce", *GATHERS):
        before(torch.distributed, name, note)
    before(torch.distributed, "gather", lambda tensor, gather_list=None, *args, **kwargs: note(gather_list))
    for name in ("wait", "get_future", "is_completed"):
        before(torch.distributed.Work, name, lambda *args, **kwargs: unheeded.clear())
    register_optimizer_step_pre_hook(check)
    return check


def unsaved_state() -> Check:
    from torch.distributed.checkpoint import DefaultSavePlanner

    sums: dict[str, float] = {}

    def note(planner: Any) -> None:
        plain = {k: v for k, v in planner.state_dict.items() if type(v) is torch.Tensor and ".running_" not in k}
        sums.update({key: value.double().sum().item() for key, value in plain.items() if value.numel() > 1})

    def check() -> None:
        every = on_ranks(sums)
        lost = sorted({key for each in every for key in each.keys() & sums.keys() if each[key] != sums[key]})
        assert not lost, f"unsaved-state: the checkpoint keeps only one rank's {lost}"

    before(DefaultSavePlanner, "create_local_plan", note)
    return check


def file_race() -> Check:
    collectives: list[None] = []
    opened: dict[tuple[str, int], bool] = {}  # by file and number of collectives before, whether it was overwritten

    def note(file: Any, writes: bool) -> None:
        path = os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, os.PathLike)) else os.devnull
        if not path.startswith("/dev/") and "__pycache__" not in path:
            key = path, len(collectives)
            opened[key] = writes or opened.get(key, False)

    def check() -> None:
        mine, *others = on_ranks(dict(opened))
        raced = sorted({key[0] for other in others for key in mine.keys() & other.keys() if mine[key] or other[key]})
        assert not raced, f"file-race: a rank overwrote {raced} while another could have it open"

    before_collectives(lambda: collectives.append(None))
    before(torch, "save", lambda obj, f, *args, **kwargs: note(f, True))
    sys.addaudithook(lambda event, args: note(args[0], bool(args[2] & os.O_TRUNC)) if event == "open" else None)
    return check
