"""Pretend GPUs for a rank. Unlike in a DataParallel rehearsal, libraries believe in them too.

One rule holds it together: code outside a tensor operation is told of the GPUs, and the operation sees the truth.
"""

from collections.abc import Callable

import torch

from ddp_notebook._internals import torch_cuda, wrapping
from ddp_notebook._pretend_gpus import scripts
from ddp_notebook._pretend_gpus.ranks import answers, generators, meshes, precision, sharing, storages, streams
from ddp_notebook._pretend_gpus.ranks.devices import Devices
from ddp_notebook._pretend_gpus.ranks.mode import Pretence
from ddp_notebook._pretend_gpus.ranks.nccl import Nccl

current: Pretence | None = None


def install(count: int, real: torch.device, note: Callable[[str], None]) -> Nccl:
    """For the rest of the process's life. `real` is where the tensors of all `count` GPUs are."""
    global current
    current = mode = Pretence(Devices(count, real))
    answers.choose_devices(mode)
    if real.type == "cuda":
        sharing.install(mode)
    else:
        for part in (answers, streams, generators, precision):
            part.install(mode)
    storages.install(mode)
    meshes.install(mode)
    _follow_the_code(mode)
    _run_compiled_code_eagerly(note)
    torch_cuda.enter(mode)
    return Nccl(mode)


def _follow_the_code(mode: Pretence) -> None:
    """A mode holds for one thread, and is off inside an operation, as `backward` is."""

    def thread(original: Callable[..., None], *args: object) -> None:
        mode.devices.begin_thread()
        with mode:
            original(*args)

    def backward(
        original: Callable[..., object], outputs: tuple[object, ...], *args: object, **kwargs: object
    ) -> object:
        with mode.in_backward_of(outputs):
            return original(outputs, *args, **kwargs)

    wrapping.wrap(torch_cuda.THREAD_BODY, thread)
    wrapping.wrap(torch_cuda.ENGINE, backward)
    for kind in scripts.KINDS:
        kind.__call__ = scripts.visible(kind.__call__)  # type: ignore[method-assign]


def _run_compiled_code_eagerly(note: Callable[[str], None]) -> None:
    def compiling(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        note("Code under torch.compile ran eagerly, since a compiler cannot target a pretend GPU.")
        return original(*args, **kwargs)

    torch.compiler.set_stance("force_eager")
    wrapping.wrap((torch, "compile"), compiling)
