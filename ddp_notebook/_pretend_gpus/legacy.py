"""`torch.FloatTensor`, `torch.cuda.FloatTensor` and their kin, which make tensors unseen by any mode."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import patching
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.operations import LEGACY_TYPES
from ddp_notebook._pretend_gpus.stand_ins import wrap


def install(mode: Pretence) -> None:
    default = {"is_cuda": False}

    def mark(tensor: torch.Tensor, args: tuple[Any, ...]) -> torch.Tensor:
        if not (args and isinstance(args[0], (torch.Tensor, torch.UntypedStorage, torch.TypedStorage))):
            marks.pass_on(tensor, marks.OnCpu(mode.origin()))
        return tensor

    class TensorType(type):
        is_cuda: bool
        original: Any

        def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            made = mark(cls.original(*args, **kwargs), args) if mode.is_believed else cls.original(*args, **kwargs)
            return made.cuda(device) if cls.is_cuda else made

        def __getattr__(cls, name: str) -> Any:
            return getattr(cls.original, name)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, torch.Tensor) and value.type() == f"{cls.__module__}.{cls.__name__}"

    def initialise(tensor: torch.Tensor, *args: Any, device: Any = None, **kwargs: Any) -> None:
        """Of `torch.Tensor(...)`, which follows the default type."""
        if type(tensor) is torch.Tensor and mode.is_believed:
            mark(tensor, args)
            if default["is_cuda"]:
                tensor.data = tensor.cuda()

    def set_default(original: Callable[[str], None], kind: Any) -> None:
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        original(name.replace(".cuda.", ".").replace("torch.Tensor", "torch.FloatTensor"))
        default["is_cuda"] = ".cuda." in name
        torch.set_default_device("cuda" if default["is_cuda"] else None)

    for name in (f"{kind}Tensor" for kind in LEGACY_TYPES):
        original = getattr(torch, name)
        for module in (torch, torch.cuda):
            facts = {"__module__": module.__name__, "is_cuda": module is torch.cuda, "original": original}
            patching.replace((module, name), TensorType(name, (), facts))
    patching.replace((torch.Tensor, "__init__"), initialise)
    wrap((torch, "set_default_tensor_type"), set_default)
