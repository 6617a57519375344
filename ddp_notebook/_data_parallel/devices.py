"""The steps of DataParallel that need GPUs: on real ones, or rehearsed on pretend ones."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._pretend_gpus.gpus import Gpus
from ddp_notebook._pretend_gpus.pretend import PretendGpus, copy

_parallel_apply = nn.DataParallel.parallel_apply
_init = nn.DataParallel.__init__
ON_THE_CPU = "Gather function not implemented for CPU tensors"
_WRAPPERS = frozenset({"DataParallel", "data_parallel"})


class Devices:
    def __init__(self, count: int) -> None:
        self.gpus = Gpus(count)

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return self.gpus.in_use()

    def build(self, parallel: Any, module: nn.Module, device_ids: Any, output_device: Any, dim: int) -> None:
        """`DataParallel.__init__`, on these GPUs."""
        _init(parallel, module, range(self.gpus.count) if device_ids is None else device_ids, output_device, dim)

    def prepare(self, parallel: Any) -> None:
        """Called before each forward pass."""

    def apply(self, parallel: Any, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        return _parallel_apply(parallel, replicas, inputs, kwargs)


class Rehearsal(Devices):
    gpus: PretendGpus

    def __init__(self, count: int, real: torch.device) -> None:
        self.gpus = PretendGpus(count, real, self._is_about_to_wrap)
        self._seeds = random.Random(torch.initial_seed())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with private.copy_primitives(self._scatter, self._gather, self._broadcast), self.gpus.in_use():
            yield

    def build(self, parallel: Any, module: nn.Module, device_ids: Any, output_device: Any, dim: int) -> None:
        nn.Module.__init__(parallel)
        parallel.module, parallel.dim = module, dim
        parallel.device_ids = [self.gpus.resolve(device) or 0 for device in device_ids or range(self.gpus.count)]
        parallel.output_device = parallel.device_ids[0] if output_device is None else self.gpus.resolve(output_device)

    def prepare(self, parallel: Any) -> None:
        if not parallel.device_ids:  # it was built in a notebook that has no GPU
            parallel.device_ids, parallel.output_device, parallel.dim = list(range(self.gpus.count)), 0, 0
        parallel.src_device_obj = self.gpus.real

    def apply(self, parallel: Any, replicas: Sequence[Callable[..., Any]], inputs: Any, kwargs: Any) -> list[Any]:
        """One replica after another, so that every run finds the same."""
        outputs, outside = list[Any](), self.gpus.current
        self.gpus.tells_libraries = True
        try:
            for self.gpus.current, replica, args, named in zip(
                parallel.device_ids, replicas, inputs, kwargs, strict=False
            ):
                with self._own_random_numbers() if outputs else contextlib.nullcontext():
                    outputs.append(replica(*(args if isinstance(args, (list, tuple)) else (args,)), **named))
        finally:
            self.gpus.current, self.gpus.tells_libraries = outside, False
        return outputs

    @contextlib.contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Each GPU has a generator. With one for all, the replicas would draw the very masks that one device draws."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seeds.getrandbits(32))
            yield

    def _scatter(self, gpus: Sequence[int], sizes: Any, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        chunks = tensor.chunk(len(gpus), dim) if sizes is None else tensor.split(sizes, dim)
        return tuple(self.gpus.put(chunk, gpu) for chunk, gpu in zip(chunks, gpus, strict=False))

    def _gather(self, gpu: Any, dim: int, *tensors: torch.Tensor) -> torch.Tensor:
        if any(self.gpus.place(tensor) is None for tensor in tensors):
            raise AssertionError(ON_THE_CPU)
        place = None if gpu is None else self.gpus.resolve(gpu)
        scalars = dim == 0 and not any(tensor.dim() for tensor in tensors)
        moved = [self.gpus.put(tensor, place) for tensor in tensors]
        return torch.stack(moved) if scalars else torch.cat(moved, dim)

    def _broadcast(
        self, tensors: Sequence[torch.Tensor], gpus: Sequence[int], detach: bool
    ) -> list[list[torch.Tensor]]:
        """As in torch, the first replica shares the original's memory, so its writes in place stay."""
        if not tensors:
            return []
        first = [tensor if detach else copy(tensor, None) for tensor in tensors]
        sources = [tensor.detach() if detach else tensor for tensor in tensors]
        return [first, *([self.gpus.tag(copy(t, self.gpus.real), gpu) for t in sources] for gpu in gpus[1:])]

    def _is_about_to_wrap(self) -> bool:
        # `if torch.cuda.device_count() > 1: model = DataParallel(model)` should wrap, while code that picks
        # NCCL or a Lightning accelerator by the same question must not be sent to GPUs that are not there.
        return self.gpus.tells_libraries or any(
            frames.runs_users_code(frame) and _WRAPPERS & set(frame.f_code.co_names) for frame in frames.callers()
        )
