"""Reports every collective, send, receive and `new_group` before the rank enters it."""

import collections
import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ddp_notebook._internals import torch_cuda, torch_distributed
from ddp_notebook._probes import callers, channels, routes, seams, signatures
from ddp_notebook._probes.base import Probe, Watch
from ddp_notebook._probes.exchanges import Exchange
from ddp_notebook._probes.meshes import Meshes
from ddp_notebook._probes.models import Models
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._probes.passes import Passes
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId, Channel
from ddp_notebook._protocol.events import CROSSABLE, RETURN, Awaited, Called, Destroying, Failure, Origin
from ddp_notebook._protocol.terms import Terms
from ddp_notebook._stacks import failures, threads

PROBE = "collective"
_Channel = tuple[Channel, tuple[int, ...]]  # with its members by their rank in it
_MAX_TAGS = 1024  # for each pair of ranks; some programs tag every message with its step
_LONGEST_BOUNDED = 60_000  # milliseconds; a ring of waits is still a deadlock if it takes longer to time out


class Collectives(Probe):
    name = PROBE

    def __init__(self, watch: Watch) -> None:
        self._waits, self._models, self._optimizers = watch.waits, watch.probe(Models), watch.probe(Optimizers)
        self._meshes, self._passes = watch.probe(Meshes), watch.probe(Passes)
        self.hearers: list[Callable[[Exchange], object]] = []  # of the calls that the code itself makes
        self.gate: Callable[[Called], None] | None = None  # it raises for a call that must not reach the backend
        self.entered = self.entered_by_all = 0  # collectives so far, and those of the default group
        self._order = threading.RLock()
        self._tags: collections.Counter[Channel] = collections.Counter()
        self._exchanged = False
        self._handled: tuple[int, Failure] | None = None

    def install(self) -> None:
        self._waits.install()
        seams.wrap(torch_distributed.GROUP_CONSTRUCTOR, self._on_new_group)
        seams.wrap((dist.distributed_c10d, "destroy_process_group"), self._on_destroy)
        dist.destroy_process_group = dist.distributed_c10d.destroy_process_group
        for operator in signatures.OPERATORS:
            torch_distributed.intercept(operator, functools.partial(self._on_operator, operator))

    def begin_again(self) -> None:
        self.entered = self.entered_by_all = 0

    def saw_no_exchange(self) -> bool:
        return seams.is_up(PROBE) and not self._exchanged

    @contextlib.contextmanager
    def after_returning(self, size: int) -> Iterator[None]:
        """A rank that stands in for a script's own process waits here, where that process would have ended."""
        call_id = channels.next_call_id(Channel("spawned", ((0, size - 1),)))
        outbox.send(Called(*call_id, RETURN, RETURN, 0))
        with self._waits.blocking_on(call_id):
            yield

    def _on_operator(self, operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        with self._order:  # so that our numbers follow the order in which threads reach the backend
            call = self._announce(operator, arguments)
            call_id = (call.channel, call.number) if call else None
            if call and self.gate:
                self.gate(call)
            if operator != "monitored_barrier_":
                return proceed()
        # The one operator that waits inside itself.
        with self._waits.blocking_on(call_id, gives_up=_is_bounded(operator, arguments)):
            return proceed()

    @seams.guarded(PROBE)
    def _announce(self, operator: str, arguments: dict[str, Any]) -> Called | None:
        tensors = signatures.compared_tensors(operator, arguments)
        if any(map(torch_distributed.is_traced, tensors)):
            return None
        route = routes.of(operator, arguments)
        channel = self._channel(operator, arguments | {"tag": 0} if route.device == "cuda" else arguments)
        if channel is None:
            return None
        caller = callers.innermost()
        if operator == "allreduce_" and len(tensors) == 1 and torch_distributed.runs_the_engine(caller):
            details = self._describe_routine(operator, arguments, channel[1], "gradients", self._models.reducing())
        elif doing := self._meshes.doing:
            details = self._describe_routine(operator, arguments, channel[1], *doing)
        else:
            details = self._describe(operator, arguments, channel[1], route)
        self.entered += 1
        self.entered_by_all += channel[0].group is None and channel[0].kind == "group"
        self._exchanged |= "barrier" not in operator and len(channel[1]) > 1
        details["is_bounded"] = _is_bounded(operator, arguments)
        call_id = channels.next_call_id(channel[0])
        call = Called(*call_id, handling=self._handling(), device=route.device, is_queued=route.is_queued, **details)
        outbox.send(call)
        self._waits.entered(call_id, caller, holds_the_gpu=route.holds_the_gpu)
        if route.holds_the_gpu and arguments.get("async_op") is False:
            outbox.post(Awaited(call_id))
        return call

    def _describe(
        self, operator: str, arguments: dict[str, Any], members: tuple[int, ...], route: routes.Route
    ) -> dict[str, Any]:
        primitive, stack = signatures.OPERATORS[operator][0], callers.current()
        origin, name = callers.origin(stack), callers.public_name(stack)
        if origin == "user" and not torch_distributed.in_backward():
            self._models.settle()
        if purpose := callers.purpose(stack) if origin == "user" else "":
            if purpose == "legacy":
                self._models.leave_out(
                    "FSDP1 flattens the parameters, so the probes of replicas, gradients and data stood down for it."
                )
            else:
                origin = purpose
        crossable = origin == "user" and primitive in CROSSABLE
        subject, is_from_loop = callers.subject(stack) if crossable else ("", False)
        if origin in ("user", "tensor") and purpose != "legacy" and len(members) > 1:
            exchange = Exchange(operator, arguments, name or primitive, members, stack, subject)
            if self._passes.is_in_pass and exchange.may_feed_the_loss():
                peers = set(members) - {dist.get_rank()}
                self._passes.partners |= peers
                self._passes.own_partners |= peers if origin == "user" else set()
            for hear in self.hearers if origin == "user" else ():
                hear(exchange)
        return {
            "operation": name or primitive,
            "primitive": primitive,
            "site": threads.site(stack),
            "origin": origin,
            "library": callers.library(stack) if origin == "user" else "",
            "subject": subject,
            "round": self._round() if is_from_loop else 0,
            "statements": callers.statements(stack) if crossable else 0,
            "branch": callers.branches(stack) if crossable else (),
            **vars(signatures.signature(operator, arguments, members, by_nccl=route.device == "cuda")),
        }

    def _round(self) -> int:
        return 1 + self._optimizers.steps + sum(model.gradients.latest[0] for model in self._models.living())

    def _describe_routine(
        self, operator: str, arguments: dict[str, Any], members: tuple[int, ...], origin: Origin, subject: str
    ) -> dict[str, Any]:
        """What DDP and FSDP do in every step needs no reading of who called."""
        primitive = signatures.OPERATORS[operator][0]
        return {
            "operation": primitive,
            "primitive": primitive,
            "site": callers.backward_site(),
            "origin": origin,
            "subject": subject,
            **vars(signatures.signature(operator, arguments, members)),
        }

    def _channel(self, operator: str, arguments: dict[str, Any]) -> _Channel | None:
        """None for what cannot be followed."""
        try:
            channel, members = channels.of_group(torch_distributed.unbox_group(arguments["process_group"]))
        except (KeyError, ValueError):  # a group that was built by hand, and is unknown to torch.distributed
            return None
        if operator == "recv_any_source_":
            return channels.of_any_source(channel), members
        if operator not in ("send", "recv_"):
            return channel, members
        me, peer = dist.get_rank(), arguments.get("dst", arguments.get("src", -1))
        if not 0 <= peer < len(members):
            return None
        ends = (me, members[peer]) if operator == "send" else (members[peer], me)
        pair = channels.of_pair(channel, ends, arguments["tag"])
        if not channels.is_counted(pair):
            link = channels.of_pair(channel, ends, 0)
            if self._tags[link] == _MAX_TAGS:
                outbox.unwatched(f"Messages between two ranks are followed for their first {_MAX_TAGS} tags only.")
                return None
            self._tags[link] += 1
        return pair, members

    def _handling(self) -> Failure | None:
        error = sys.exc_info()[1]
        if not isinstance(error, Exception) or failures.is_disconnection(error):
            return None
        if self._handled is None or self._handled[0] != id(error):
            self._handled = id(error), failures.describe(failures.unwind(error)[0])
        return self._handled[1]

    def _on_destroy(self, original: Callable[..., None], group: Any = None) -> None:
        self._announce_end(group or dist.group.WORLD)
        original(group)

    @seams.guarded(PROBE)
    def _announce_end(self, group: Any) -> None:
        if isinstance(group, dist.ProcessGroup) and torch_cuda.uses_nccl(group):
            outbox.send(Destroying(channels.of_group(group)[0], threads.site(), self._handling()))

    def _on_new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call_id = self._announce_group(inspect.signature(original).bind(*args, **kwargs).arguments)
        with self._waits.blocking_on(call_id):
            return original(*args, **kwargs)

    @seams.guarded(PROBE)
    def _announce_group(self, arguments: dict[str, Any]) -> CallId | None:
        members = list(arguments["global_ranks_in_group"])
        self.entered += 1
        if not members:
            channels.start_generation()
            return None
        if dist.get_rank() not in members:
            return None
        call_id = channels.next_call_id(channels.of_new_group(arguments["group_name"], members))
        outbox.send(
            Called(
                *call_id,
                "new_group",
                "new_group",
                threads.site(),
                terms=Terms(members=call_id[0].members),
                handling=self._handling(),
            )
        )
        return call_id


def _is_bounded(operator: str, arguments: dict[str, Any]) -> bool:
    return operator == "monitored_barrier_" and 0 < arguments["timeout"] <= _LONGEST_BOUNDED
