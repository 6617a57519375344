"""DistributedDataParallel: each one is met as it is built, and followed for as long as it lives."""

import inspect
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._diagnose.faults.divergence import JoinEnded
from ddp_notebook._internals import names, torch_compiler, torch_distributed, torch_tensors
from ddp_notebook._parallelisms import local_sgd
from ddp_notebook._parallelisms.base import Claims, Model, Parallelism, Share
from ddp_notebook._parallelisms.models import training
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Origin
from ddp_notebook._stacks import threads
from ddp_notebook._taps import channels, listeners
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Signal
from ddp_notebook._taps.run import run

# DDP's functions that make collectives of their own, and what each is for.
_PURPOSES: dict[str, Origin] = {
    "__init__": "setup",
    names.DDP_SYNC_BUFFERS.attribute: "buffers",
    names.DDP_BEFORE_FORWARD.attribute: "buckets",
}
_ticks = itertools.count(1)

wrapping: Signal[[CallId, nn.Module, bool]] = Signal(training)  # and whether DDP is to sync its buffers
settling: Signal[["DdpModel"]] = Signal(training)  # its backward pass is over, for all that we can tell
ready_again: Signal[["DdpModel", str]] = Signal(training)  # a gradient, for a parameter that has one or was given up
ignoring_no_sync: Signal[["DdpModel"]] = Signal(training)  # it reduces gradients, though that is turned off


@dataclass(eq=False, kw_only=True)
class DdpModel(Model):
    module: nn.Module
    wrapper: weakref.ref[DistributedDataParallel]
    layers: frozenset[int]  # their ids
    # Whether DDP waits for all gradients, for any that come, for none under no_sync, or ran no forward pass.
    expects: Literal["", "all", "any", "local"] = ""
    ready: dict[str, None] = field(default_factory=dict)  # the parameters that have had one since, in order
    is_incomplete: bool = False  # a probe has given up on the rest
    is_in_pass: bool = False
    reached_at: int = 0  # among the backward passes of all models
    is_read_by_bucket: bool = False
    hooks: list[tuple[object, Any]] = field(default_factory=list)  # with their nodes, which they need alive


class Ddp(Parallelism):
    name = "DDP"
    needs = (names.DDP_BEFORE_FORWARD, names.DDP_SYNC_BUFFERS, names.DDP_END_JOIN)

    def __init__(self) -> None:
        self._by_wrapper: dict[int, DdpModel] = {}
        self._has_met_one = self._sees_forward = False
        self._observe_forward, self._observe_gradient = self.guarded(self._run), self.guarded(self._take_gradient)

    def install(self) -> None:
        listeners.wrap((DistributedDataParallel, "__init__"), self._on_init)
        listeners.wrap(names.DDP_END_JOIN, self._on_end_of_join)

    def models(self) -> list[Model]:
        return list(self._by_wrapper.values())

    def latest(self) -> DdpModel | None:
        """The one that a backward pass reached last."""
        return max(self._by_wrapper.values(), key=lambda model: model.reached_at, default=None)

    def claim(self, claims: Claims) -> None:
        for model in self._by_wrapper.values():
            ignored, own = torch_distributed.ignored_names(model.module), claims.take(model.module.named_parameters())
            apart = {name: own.pop(name) for name in list(own) if name in ignored}  # such as experts
            if own:
                claims.shares.append(Share(model, model.key, "step", own))
            if apart := {name: parameter for name, parameter in apart.items() if torch_tensors.is_plain(parameter)}:
                claims.shares.append(Share(model, channels.of_this_rank(), "own", apart))

    def explain(self, collective: CollectiveCall) -> None:
        if torch_distributed.runs_the_engine(collective.caller):
            collective.origin = "gradients"
            if collective.operator == "allreduce_" and len(collective.arguments["tensors"]) == 1:
                collective.is_routine = True
                self._on_bucket(collective)
        elif self._has_met_one or not self.is_up:
            files = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in collective.library_frames]
            purposes = (_PURPOSES.get(name) for file, name in files if file.endswith("parallel/distributed.py"))
            collective.origin = next(filter(None, purposes), "user")

    def _on_bucket(self, collective: CollectiveCall) -> None:
        if self.is_up and (model := self.latest()):
            collective.subject = f"DDP model {model.key[1]}" if len(self._by_wrapper) > 1 else ""
            ddp = model.wrapper()
            if ddp is not None and not ddp.require_backward_grad_sync and model.expects in ("all", "any"):
                ignoring_no_sync.send(model)
            if model.is_read_by_bucket:
                training.gradients.send(model, collective.arguments["tensors"][0])

    @forward.entered.hear
    def _on_enter(self, module: nn.Module, inputs: object) -> None:
        caller = forward.running[-2] if len(forward.running) > 1 else None
        for model in self._by_wrapper.values():
            is_outermost = id(module) in model.layers and id(caller) not in model.layers
            if is_outermost and not model.expects and torch.is_grad_enabled():
                model.bare_site = threads.site()

    @training.updated.hear
    def _on_update(self, model: Model) -> None:
        if isinstance(model, DdpModel):
            model.is_in_pass = False
            if model.ready and not model.is_incomplete:
                model.expects = ""

    @run.closing.hear
    def _on_closing(self, failed: bool) -> None:
        if not failed:
            self._release_all()

    @run.groups_lost.hear
    def _release_all(self) -> None:
        for wrapper in list(self._by_wrapper):
            self._release(wrapper)

    def _on_init(self, original: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        self._has_met_one = True
        key = self.guarded(self._announce)(original, ddp, args, kwargs)
        original(ddp, *args, **kwargs)
        if key is not None:
            self.guarded(self._follow)(key, ddp)

    def _announce(self, original: Callable[..., None], ddp: Any, args: Any, kwargs: Any) -> CallId | None:
        given = inspect.signature(original).bind(ddp, *args, **kwargs).arguments
        mesh, module = given.get("device_mesh"), given["module"]
        group = mesh.get_group(0) if mesh is not None else given.get("process_group") or dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup) or not isinstance(module, nn.Module):
            return None  # DDP is about to say what is wrong
        key = channels.next_call_id(channels.of_models(group))
        wrapping.send(key, module, given.get("broadcast_buffers") is not False)
        return key

    def _follow(self, key: CallId, ddp: Any) -> None:
        if not all(map(torch_tensors.is_plain, ddp.module.parameters())):
            why = "Replicas and gradients were not checked, for a model with sharded or sparse weights."
            return training.leave_out(why)
        if names.DDP_REDUCES_IN_PYTHON.of(ddp):  # for compiled autograd, which traces its forward and every hook
            why = "Replicas, gradients and data were not checked, under torch.compile's Python reducer."
            return training.leave_out(why)
        if not self._sees_forward:  # no sooner, since it would break the one graph that the Python reducer allows
            self._sees_forward = True
            listeners.wrap(names.DDP_BEFORE_FORWARD, self._on_forward)
        ignored = torch_distributed.ignored_names(ddp.module)
        synced = {name: p for name, p in ddp.module.named_parameters() if p.requires_grad and name not in ignored}
        layers = frozenset(map(id, ddp.module.modules()))
        model = DdpModel(key, key, key, synced, module=ddp.module, wrapper=weakref.ref(ddp), layers=layers)
        self._by_wrapper[id(ddp)] = model
        for name, parameter in synced.items():
            node = torch_distributed.gradient_node(parameter)
            model.hooks.append((node, node.register_prehook(self._hook(model, name))))
        weakref.finalize(ddp, self.guarded(self._release), id(ddp)).atexit = False
        return training.add(model)

    def _release(self, wrapper: int) -> None:
        if model := self._by_wrapper.pop(wrapper, None):
            while model.hooks:  # torch will not swap a parameter whose node is alive
                model.hooks.pop()[1].remove()
            training.release(model)

    def _on_end_of_join(self, original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        self.guarded(self._count_afresh)(ddp)

    def _count_afresh(self, ddp: Any) -> None:
        """The ranks took different numbers of steps, and Join has made them equal, so they go on as a new model."""
        if model := self._by_wrapper.get(id(ddp)):
            may_drift, model.may_drift = model.may_drift, True  # or that copy would pass for the end of a drift
            training.release(model)
            earlier, key = model.key, channels.next_call_id(model.key[0])
            model.key, model.ranks, model.reductions, model.may_drift = key, key, 0, may_drift
            outbox.post(JoinEnded(earlier, key))
            training.add(model)

    def _on_forward(self, original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._observe_forward(ddp, (args, kwargs))
        return original(ddp, *args, **kwargs)

    def _run(self, ddp: Any, inputs: object) -> None:
        model = self._by_wrapper.get(id(ddp))
        if model is None or not torch.is_grad_enabled():
            return
        hooks = [getattr(hook, "__module__", "") for hook, _ in names.DDP_COMM_HOOKS.of(ddp)]
        if not model.may_drift and local_sgd.HOOKS in hooks:
            training.let_drift(model, local_sgd.DRIFTS)
        settling.send(model)
        model.bare_site = 0
        training.run_forward(model, model.module, inputs)
        if not ddp.require_backward_grad_sync:
            model.expects = "local"
        else:
            takes_any = ddp.find_unused_parameters or ddp.static_graph or names.DDP_DELAYED.of(ddp)
            model.expects = "any" if takes_any else "all"
        # One sum of a bucket costs far less than one of each gradient in it. A GPU's sum could not be acted on in time.
        is_plain = model.expects == "all" and not hooks and ddp.device_type == "cpu"
        model.is_read_by_bucket, model.is_in_pass = is_plain and not forward.is_looking, False
        model.ready.clear()

    def _hook(self, model: DdpModel, name: str) -> Callable[..., Any]:
        ready = model.ready

        def on_gradient(gradients: tuple[torch.Tensor | None, ...]) -> None:
            if model.is_read_by_bucket and model.is_in_pass and name not in ready and not model.is_incomplete:
                ready[name], model.reached_at = None, next(_ticks)
            else:
                self._observe_gradient(model, name, gradients[0])

        return torch_compiler.skip_with_callees(on_gradient)

    def _take_gradient(self, model: DdpModel, name: str, gradient: torch.Tensor | None) -> None:
        if not model.is_in_pass:
            model.is_in_pass = True
            model.unreduced = "no_sync" if model.expects == "local" else "" if model.expects else "bypassed"
            model.reductions += not model.unreduced
            model.is_read_by_bucket &= not model.unreduced
            training.run_backward(model)
        if name in model.ready or model.is_incomplete:
            ready_again.send(model, name)
        model.ready[name], model.reached_at = None, next(_ticks)
        if gradient is not None and not model.is_read_by_bucket:
            training.gradient.send(model, name, gradient)
