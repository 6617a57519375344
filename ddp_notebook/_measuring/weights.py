"""Names what an optimizer trains, and folds it into a few numbers for each tensor."""

import array
import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ddp_notebook._internals import torch_cuda, torch_modules, torch_sharding
from ddp_notebook._measuring import flattened
from ddp_notebook._measuring.folding import fold
from ddp_notebook._measuring.log import StepLog
from ddp_notebook._taps import definitions


class Trained:
    def __init__(self, log: StepLog, optimizer: torch.optim.Optimizer) -> None:
        self._log = log
        self._places = {id(parameter): place for place, parameter in enumerate(parameters(optimizer))}
        holders: dict[int, nn.Module] = {}
        for root in definitions.roots():
            if places := [self._places[id(p)] for p in root.parameters() if id(p) in self._places]:
                holders.setdefault(min(places), root)
        roots = [root for _, root in sorted(holders.items())]
        prefixes = [f"{_kind(root)}." if len(roots) > 1 else "" for root in roots]
        counts = collections.Counter(prefixes)
        prefixes = [f"{prefix[:-1]} {n}." if counts[prefix] > 1 else prefix for n, prefix in enumerate(prefixes, 1)]
        self._roots = [(prefix, weakref.ref(root)) for prefix, root in zip(prefixes, roots, strict=True)]
        self._flattened = {key: each for root in roots for key, each in flattened.shards(root).items()}
        self._names, self.layers = dict[int, str](), dict[int, str]()
        for prefix, root in zip(prefixes, roots, strict=True):
            self._names |= {id(p): prefix + definitions.bare(name) for name, p in root.named_parameters()}
            self.layers |= {id(m): (prefix + definitions.bare(name)).rstrip(".") for name, m in root.named_modules()}

    def is_current(self, optimizer: torch.optim.Optimizer) -> bool:
        return len(parameters(optimizer)) == len(self._places)

    def gradients(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._fold_parameters(optimizer, lambda parameter: parameter.grad)

    def weights(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._fold_parameters(optimizer, lambda parameter: parameter)

    def buffers(self) -> dict[str, Any]:
        return self._fold(
            (prefix + definitions.bare(f"{path}.{name}".lstrip(".")), buffer)
            for prefix, reference in self._roots
            if (root := reference()) is not None
            for path, module in root.named_modules()
            for name, buffer in torch_modules.saved_buffers(module).items()
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer)
            if id(module) not in self._log.divided_layers
        )

    def _fold_parameters(
        self, optimizer: torch.optim.Optimizer, take: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> dict[str, Any]:
        named, parts = self._named(optimizer), self._log.parts
        folded = self._fold((name, self._joined(each, take(each))) for name, each in named if id(each) not in parts)
        with torch_cuda.without_modes():
            for _, parameter in named:
                for part in parts.get(id(parameter), ()):
                    tensor, index = take(parameter), part.index if self._log.measure.ranks else ()
                    folded[part.label] = array.array("f", fold(tensor if tensor is None else tensor[index]).tolist())
        return folded

    def _named(self, optimizer: torch.optim.Optimizer) -> list[tuple[str, torch.Tensor]]:
        trained = [(place, p) for place, p in enumerate(parameters(optimizer)) if p.requires_grad]
        return [(self._names.get(id(parameter), f"parameter {place}"), parameter) for place, parameter in trained]

    def _joined(self, parameter: torch.Tensor, part: torch.Tensor | None) -> torch.Tensor | None:
        if (shard := self._flattened.get(id(parameter))) is None:
            return part
        self._log.remark("disturbed", "gathering the shards")
        return shard.whole(part)

    def _fold(self, tensors: Iterable[tuple[str, torch.Tensor | None]]) -> dict[str, Any]:
        folded = {}
        for name, tensor in tensors:
            whole = gathered(self._log, tensor)
            if not self._log.rank:
                with torch_cuda.without_modes():
                    folded[name] = fold(whole)
        with torch_cuda.without_modes():
            return {name: array.array("f", each.tolist()) for name, each in folded.items()}


def gathered(log: StepLog, tensor: Any) -> Any:
    if not torch_sharding.is_distributed(tensor):
        return tensor
    log.remark("disturbed", "gathering the shards")
    return tensor.detach().full_tensor()


def _kind(root: nn.Module) -> str:
    inner = root.module if isinstance(root, nn.parallel.DistributedDataParallel) else root
    return type(inner).__name__.removeprefix("FSDP")


def parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
