"""Each GPU draws from a generator of its own, so that dropout leaves the CPU's numbers alone, as it really does."""

import collections
import hashlib
import struct
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import patching
from ddp_notebook._pretend_gpus import answers, operations
from ddp_notebook._pretend_gpus.devices import CPU, named
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import standing_for

_STATE = struct.Struct("<QQ")  # CUDA's layout, which DTensor reads and writes
_STRIDE = 4  # CUDA's offsets are its multiples
_Generator = torch.Generator


class DefaultGenerator:
    """A seed and an offset, as on a real GPU. Each draw seeds the CPU's generator from the two."""

    def __init__(self) -> None:
        self._seed, self._offset = torch.initial_seed(), 0

    def manual_seed(self, seed: int) -> "DefaultGenerator":
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(_Generator().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset

    def get_state(self) -> torch.Tensor:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device=CPU)

    def set_state(self, state: torch.Tensor) -> None:
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()[-_STATE.size :]))

    def seed_the_cpu(self) -> None:
        """For one operation. The caller puts the CPU's state back."""
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=7).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))

    def draw(self, operation: Callable[[], Any]) -> Any:
        cpus, offset = torch.default_generator.get_state(), self._offset
        self.seed_the_cpu()
        seeded = torch.default_generator.get_state()
        try:
            return operation()
        finally:
            # Attention without dropout draws nothing, and DTensor moves the offset on by itself.
            if self._offset == offset and not torch.equal(seeded, torch.default_generator.get_state()):
                self._offset += _STRIDE
            torch.default_generator.set_state(cpus)


defaults: collections.defaultdict[int, DefaultGenerator] = collections.defaultdict(DefaultGenerator)


class _GpuGenerator(_Generator):
    device: Any = None

    def __reduce__(self) -> Any:
        return _restore, (self.device, self.get_state())


def _generator(device: Any = "cpu") -> torch.Generator:
    generator = _GpuGenerator() if named(device).type == "cuda" else _Generator(device)
    if isinstance(generator, _GpuGenerator):
        generator.device = named(device)
    return generator


def _restore(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return _generator(device).set_state(state)


def install(mode: Pretence) -> None:
    devices = mode.devices

    def of(device: Any = None) -> DefaultGenerator:
        return defaults[devices.index_of(device)]

    def every() -> list[DefaultGenerator]:
        return [defaults[index] for index in range(devices.count())]

    def each(action: Callable[[DefaultGenerator], object]) -> None:
        for generator in every():
            action(generator)

    def set_states(states: Any) -> None:
        for generator, state in zip(every(), states, strict=False):
            generator.set_state(state)

    patching.replace_in(
        answers.modules(),
        default_generators=tuple(every()),
        manual_seed=lambda seed: of().manual_seed(seed) and None,
        manual_seed_all=lambda seed: each(lambda generator: generator.manual_seed(seed)),
        seed=lambda: of().seed() and None,
        seed_all=lambda: each(DefaultGenerator.seed),
        initial_seed=lambda: of().initial_seed(),
        get_rng_state=lambda device="cuda": of(device).get_state(),
        set_rng_state=lambda new_state, device="cuda": of(device).set_state(new_state),
        get_rng_state_all=lambda: [generator.get_state() for generator in every()],
        set_rng_state_all=set_states,
    )
    patching.replace_in((torch,), Generator=standing_for(_Generator, _generator))

    def drawing(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if (generator := kwargs.get("generator")) is not None:
            if gpu is not None and mode.is_strict and not isinstance(generator, _GpuGenerator):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        elif gpu or (gpu == 0 and mode.is_strict):
            return defaults[gpu].draw(lambda: run(func, gpu, args, kwargs))
        return run(func, gpu, args, kwargs)

    mode.variants.append(lambda name: drawing if operations.draws(name) else None)
