"""Trains a plain module for a few steps on one batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ddp_notebook._training import batches

STEPS = 3  # DDP reports an unused parameter only in the second step
Batch = tuple[tuple[Any, ...], Mapping[str, Any]]


@dataclass
class TrainingLog:
    """What a short training gave."""

    losses: list[float] = field(default_factory=list)
    logged: dict[str, Any] = field(default_factory=dict)


def loss_of(output: Any) -> torch.Tensor:
    """The output if it is a scalar, else its `loss`, else the mean of its floating-point tensors."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    chosen = named if isinstance(named, torch.Tensor) else output
    means = [
        _mean(tensor.float() if tensor.element_size() < 4 else tensor, is_a_loss=chosen is named)
        for tensor in batches.arrays(chosen)
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel()
    ]
    if not means:
        raise TypeError(
            f"The module returned {type(output).__name__}, which holds no floating-point tensor to train on. "
            "Return a loss, or try a function that runs your own training step."
        )
    return sum(means[1:], means[0]) / len(means)


def _mean(tensor: torch.Tensor, *, is_a_loss: bool) -> torch.Tensor:
    """The mean of a normalised output is constant. So the gradient, and not the value, gets a term that bends."""
    if is_a_loss or tensor.shape[1:].numel() == 1:
        return tensor.mean()
    bent = nn.functional.softplus(tensor).mean()
    return tensor.mean() + (bent - bent.detach())


def train(module: nn.Module, forward: Callable[..., Any], batch: Batch, count: int) -> TrainingLog:
    args, kwargs = batch
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.01) if trained else None

    def clip(*_: object) -> None:
        """Our learning rate knows nothing of the loss's scale, and must not be what makes it diverge."""
        nn.utils.clip_grad_norm_([p for p in trained if p.grad is not None and not p.grad.is_sparse], 1.0)

    if optimizer:
        optimizer.register_step_pre_hook(clip)  # after the global hooks, so that a comparison sees the gradients' size
    metrics = TrainingLog()
    for _ in range(count):
        module.zero_grad()
        loss = loss_of(forward(*args, **kwargs))
        metrics.losses.append(loss.item())
        if loss.requires_grad:
            loss.backward()
        if optimizer:
            optimizer.step()
    return metrics
