"""Taps on one function each. Listeners get the call's arguments, in order, and after a call its result before them."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from ddp_notebook._internals import names, patching, torch_compiler
from ddp_notebook._internals.lookup import Name
from ddp_notebook._taps.listeners import Signal, Tap


class CallTap(Tap):
    def __init__(self, moment: Literal["before", "after"], *functions: Name | str, breaks_graphs: bool = True) -> None:
        self._functions = [Name(each) if isinstance(each, str) else each for each in functions]
        self.name, self._moment, self._breaks_graphs = self._functions[0].dotted, moment, breaks_graphs
        self.signal: Signal[...] = Signal(self)

    def install(self) -> None:
        for function in self._functions:
            patching.wrap(function, self._on_call, finish=torch_compiler.disable if self._breaks_graphs else None)

    def _on_call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._moment == "before":
            self.signal.send(*_in_order(original, args, kwargs))
            return original(*args, **kwargs)
        result = original(*args, **kwargs)
        self.signal.send(result, *_in_order(original, args, kwargs))
        return result


def _in_order(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs) if kwargs else None
    except (TypeError, ValueError):  # the call is about to say what is wrong, or the function is C++
        return (*args, *kwargs.values())
    if bound is None:
        return args
    bound.apply_defaults()
    return tuple(bound.arguments.values())


optimizer_built = CallTap("after", "torch.optim:Optimizer.__init__").signal
loader_built = CallTap(
    "after", "torch.utils.data:DataLoader.__init__", "torch.utils.data:DistributedSampler.__init__"
).signal
state_loaded = CallTap("after", "torch.nn:Module.load_state_dict").signal
replacing = CallTap("before", "torch.nn:Module.to_empty", "torch.nn:Module.load_state_dict").signal
checkpoint_loading = CallTap(
    "before", "torch.distributed.checkpoint.default_planner:DefaultLoadPlanner.set_up_planner"
).signal
checkpoint_saving = CallTap(
    "after", "torch.distributed.checkpoint.default_planner:DefaultSavePlanner.set_up_planner"
).signal
saved = CallTap(
    "after", "torch.serialization:save", Name("safetensors.torch:serialize_file", optional=True), breaks_graphs=False
).signal
loading = CallTap("before", "torch.serialization:load", "safetensors.torch:load_file", breaks_graphs=False).signal
joining = CallTap("before", "torch.distributed.algorithms.join:Join.__enter__").signal
emptied = CallTap("after", "torch.nn:Module.to_empty").signal
compiling = CallTap("before", "torch:compile").signal
scheduled = CallTap("after", "torch.optim.lr_scheduler:LRScheduler.step").signal
plateau_judging = CallTap("before", "torch.optim.lr_scheduler:ReduceLROnPlateau.step").signal
loss_scaled = CallTap(
    "after", "torch.amp:GradScaler.scale", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale"
).signal
clipped = CallTap("after", names.CLIP_WITH_NORM).signal
looked_for = CallTap("after", "os.path:exists", "os.path:isfile", "pathlib:Path.exists", "pathlib:Path.is_file").signal
natively_reading = CallTap("before", "safetensors.torch:load_file").signal
synchronising = CallTap(
    "before",
    *(f"torch.distributed:Store.{name}" for name in ("get", "wait", "add")),
    *(f"multiprocessing.synchronize:{name}" for name in ("SemLock.__enter__", "Event.wait", "Barrier.wait")),
    breaks_graphs=False,
).signal
