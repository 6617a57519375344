"""accelerate."""

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

from ddp_notebook._frameworks.base import Framework
from ddp_notebook._internals import patching

_MARK = "_is_accelerate_prepared"


class Accelerate(Framework):
    packages = {"accelerate": "accelerate"}
    launchers = ("accelerate.accelerator:Accelerator",)
    loaders_that_read_ahead = {
        "accelerate.data_loader:DataLoaderShard": "end_of_dataloader",
        "accelerate.data_loader:DataLoaderDispatcher": "end_of_dataloader",
    }

    def hear_of_gpu_features(self, on_feature: Callable[[str], None]) -> None:
        def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            for name in ("FSDP", "DeepSpeed"):
                is_launched_so = os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true"
                if is_launched_so or kwargs.get(f"{name.lower()}_plugin") is not None:
                    on_feature(f"accelerate's {name} plugin")
            original(*args, **kwargs)

        patching.wrap("accelerate.accelerator:Accelerator.__init__", build)

    def hear_of_device_choices(self, on_choice: Callable[[str], None]) -> None:
        has_chosen = False  # the first such object does so for the process

        def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            nonlocal has_chosen
            if not has_chosen:
                has_chosen = True
                if not inspect.signature(original).bind(*args, **kwargs).arguments.get("cpu"):
                    on_choice("accelerate")
            original(*args, **kwargs)

        for kind in ("accelerate.accelerator:Accelerator", "accelerate.state:PartialState"):
            patching.wrap(f"{kind}.__init__", build)

    def use_the_ranks(self, *, may_spawn: bool) -> None:
        """A model that the notebook prepared for one process is marked as done, and would never be wrapped in DDP."""
        prepared_here: weakref.WeakSet[Any] = weakref.WeakSet()

        def prepare_model(original: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            if model not in prepared_here:
                vars(model).pop(_MARK, None)
            prepared = original(accelerator, model, *args, **kwargs)
            prepared_here.update((model, prepared))
            return prepared

        patching.wrap("accelerate.accelerator:Accelerator.prepare_model", prepare_model)
