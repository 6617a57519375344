"""What `torch.cuda` tells the user's code during a rehearsal. Libraries still get the truth."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from ddp_notebook._code import frames
from ddp_notebook._protocol import demands

if TYPE_CHECKING:
    from ddp_notebook._pretend_gpus.pretend import PretendGpus


@contextlib.contextmanager
def answering_for(gpus: "PretendGpus") -> Iterator[None]:
    def set_device(device: Any) -> None:
        gpus.current = gpus.resolve(device) or 0

    def for_users(real: Any, pretend: Callable[..., Any], when: Callable[[], bool] = lambda: True) -> Any:
        def answer(*args: Any, **kwargs: Any) -> Any:
            asked_by_user = frames.runs_users_code(next(frames.callers()))
            return (pretend if asked_by_user and when() else real)(*args, **kwargs)

        return answer

    cuda = torch.cuda
    answers = {
        "is_available": for_users(cuda.is_available, lambda: True, gpus.are_admitted),
        "device_count": for_users(cuda.device_count, lambda: gpus.count, gpus.are_admitted),
        "current_device": for_users(cuda.current_device, lambda: gpus.current),
        "set_device": for_users(cuda.set_device, set_device),
        "synchronize": for_users(cuda.synchronize, lambda device=None: None),
        "get_device_name": for_users(cuda.get_device_name, lambda device=None: "pretend GPU"),
    }
    with mock.patch.multiple(cuda, **answers), mock.patch.object(torch, "Generator", generator_on(gpus.real)):
        yield


def needs_real_cuda(error: BaseException) -> bool:
    """Whether `error` says only that the rehearsal has no such GPU."""
    text = str(error)
    return demands.says_there_is_no_gpu(text) or "invalid device ordinal" in text or "torch.cuda." in text


def standing_for(original: type, make: Callable[..., Any]) -> type:
    """A class whose call is `make`, and which takes the instances of `original` for its own."""

    class Kind(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

    return Kind(original.__name__, (), {"__module__": "torch"})


def generator_on(real: torch.device) -> type:
    original = torch.Generator
    return standing_for(original, lambda device="cpu": original(device="cpu" if str(device) == "cpu" else real))
