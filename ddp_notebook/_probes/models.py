"""Meets each DistributedDataParallel as it is built, and watches it for as long as it lives."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._diagnose.faults.model_mismatch import Slot, Wrapped
from ddp_notebook._internals import torch_distributed
from ddp_notebook._probes import backlog, channels, digests, seams, signatures
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.passes import Passes
from ddp_notebook._probes.reducer import Reduced
from ddp_notebook._probes.replica import Replica
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._stacks import threads

PROBE = "model"


class Model:
    """It holds the module but not the wrapper, so that the user can still free both."""

    def __init__(self, key: CallId, module: torch.nn.Module, loaders: Loaders, layers: Layers) -> None:
        self.key, self.module = key, module
        self.ignored = torch_distributed.ignored_names(module)
        self.held = {n: p for n, p in module.named_parameters() if p.requires_grad and n not in self.ignored}
        self.gradients = Reduced(key, module, self.held, layers, functools.partial(loaders.trains, key))
        self.replica = Replica(key, self.held, self.gradients)

    def stop_comparing(self, reason: str) -> None:
        self.replica.compares = False
        outbox.unwatched(f"The replica-divergence probe stood down: {reason}.")


class Models(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._loaders, self._layers, self._passes = watch.probe(Loaders), watch.probe(Layers), watch.probe(Passes)
        self._by_wrapper: dict[int, Model] = {}
        self._sees_forward = False
        self.has_told_of_one = False  # it has said that it leaves some model unwatched

    def install(self) -> None:
        seams.wrap((DistributedDataParallel, "__init__"), self._on_init)

    def living(self) -> list[Model]:
        return list(self._by_wrapper.values())

    def leave_out(self, why: str) -> None:
        self.has_told_of_one = True
        outbox.unwatched(why)

    def reducing(self) -> str:
        """Among several models, the one whose gradients DDP is about to average."""
        return f"DDP model {self._latest().key[1]}" if len(self._by_wrapper) > 1 else ""

    def _latest(self) -> Model:
        return max(self.living(), key=lambda model: model.gradients.latest)

    @seams.guarded(PROBE)
    def settle(self) -> None:
        for model in self.living():
            model.gradients.settle()

    def finish(self, *, failed: bool) -> None:
        self.rest(failed=failed)
        if not failed:
            self.forget_groups()

    def rest(self, *, failed: bool) -> None:
        backlog.clear()
        if failed and self._by_wrapper:
            self._latest().gradients.blame_latest()
        for model in self.living():
            if failed:
                model.gradients.report_unapplied()
            else:
                model.gradients.settle()

    def forget_groups(self) -> None:
        for wrapper in list(self._by_wrapper):
            self._release(wrapper)

    def _on_init(self, original: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        key = self._announce(original, ddp, args, kwargs)
        original(ddp, *args, **kwargs)
        if key is not None:
            self._watch(key, ddp)

    @seams.guarded(PROBE)
    def _announce(self, original: Callable[..., None], ddp: Any, args: Any, kwargs: Any) -> CallId | None:
        given = inspect.signature(original).bind(ddp, *args, **kwargs).arguments
        mesh, module = given.get("device_mesh"), given["module"]
        group = mesh.get_group(0) if mesh is not None else given.get("process_group") or dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup) or not isinstance(module, torch.nn.Module):
            return None  # DDP is about to say what is wrong
        ignored = torch_distributed.ignored_names(module)
        slots = [
            Slot(name, signatures.describe(parameter), "parameter" if parameter.requires_grad else "frozen parameter")
            for name, parameter in module.named_parameters()
            if name not in ignored and not torch.nn.parameter.is_lazy(parameter)
        ]
        if given.get("broadcast_buffers") is not False:
            buffers = [(name, buffer) for name, buffer in module.named_buffers() if name not in ignored]
            slots += [
                Slot(n, signatures.describe(b), "buffer") for n, b in buffers if not torch.nn.parameter.is_lazy(b)
            ]
        key = channels.next_call_id(channels.of_models(group))
        outbox.send(Wrapped(key, tuple(slots), threads.site()))
        return key

    @seams.guarded(PROBE)
    def _watch(self, key: CallId, ddp: Any) -> None:
        if not all(map(digests.is_plain, ddp.module.parameters())):
            self.leave_out(
                "The probes of replicas and gradients stood down for a model with sharded or sparse weights."
            )
            return
        if torch_distributed.reduces_in_python(ddp):
            self.leave_out(
                "The probes of replicas, gradients and data stood down under torch.compile's Python reducer."
            )
            return
        if not self._sees_forward:  # no sooner, since it would break the one graph that the Python reducer allows
            self._sees_forward = True
            seams.wrap(torch_distributed.BEFORE_FORWARD, self._on_forward)
        self._by_wrapper[id(ddp)] = Model(key, ddp.module, self._loaders, self._layers)
        weakref.finalize(ddp, self._release, id(ddp)).atexit = False

    @seams.guarded(PROBE)
    def _release(self, wrapper: int) -> None:
        if model := self._by_wrapper.pop(wrapper, None):
            model.gradients.close()
            model.replica.finish()

    def _on_forward(self, original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._observe_forward(ddp, (args, kwargs))
        return original(ddp, *args, **kwargs)

    @seams.guarded(PROBE)
    def _observe_forward(self, ddp: Any, inputs: object) -> None:
        model = self._by_wrapper.get(id(ddp))
        if model is None or not torch.is_grad_enabled():
            return
        if model.replica.compares:
            if torch_distributed.is_joining(ddp):
                model.stop_comparing("under Join, a rank that ran out of data rightly falls behind")
            elif any("localSGD" in name for name in torch_distributed.comm_hook_names(ddp)):
                model.stop_comparing("under local SGD, replicas rightly drift between averagings")
        model.gradients.settle()
        model.replica.on_forward()
        model.gradients.on_forward(ddp, inputs)
        self._passes.on_model(model.key, model.module, inputs)
