"""Every collective, send, receive and `new_group`, numbered and described before the rank enters it."""

import collections
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgspec
import torch.distributed as dist

from ddp_notebook._internals import names, operators, torch_cuda, torch_distributed
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.channels import CallId, Channel
from ddp_notebook._protocol.events import CROSSABLE, RETURN, Awaited, Called, Destroying, Failure
from ddp_notebook._protocol.terms import Terms
from ddp_notebook._stacks import failures, threads
from ddp_notebook._taps import callers, channels, listeners, routes, signatures
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps
from ddp_notebook._taps.waits import waits

_MAX_TAGS = 1024  # for each pair of ranks; some programs tag every message with its step
_LONGEST_BOUNDED = 60_000  # milliseconds; a ring of waits is still a deadlock if it takes longer to time out


class CollectiveTap(Tap):
    name = "collective"
    needs = (names.NEW_GROUP, names.KEYS_AFTER, names.GRAPH_TASK_ID)

    def __init__(self) -> None:
        self.explaining: Signal[[CollectiveCall]] = Signal(self)  # whoever makes the call fills in its origin
        self.exchanging: Signal[[CollectiveCall]] = Signal(self)  # the code itself has one with peers
        self.redistributing: Signal[[CollectiveCall]] = Signal(self)  # a DTensor has
        self.entering: Signal[[Called | Destroying]] = Signal(self)
        self.gate: Callable[[Called], None] | None = None  # it raises for a call that must not reach the backend
        self.entered = self.entered_by_all = 0  # collectives so far, and those of the default group
        self.has_exchanged = False  # a tensor with a peer
        self.has_met_an_unknown = False  # operator, which may have carried anything
        self._order = threading.RLock()
        self._tags: collections.Counter[Channel] = collections.Counter()
        self._handled: tuple[int, Failure] | None = None
        self._announce = self.guarded(self._announce_call)

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), waits]

    def install(self) -> None:
        listeners.wrap(names.NEW_GROUP, self._on_new_group)
        listeners.wrap("torch.distributed.distributed_c10d:destroy_process_group", self._on_destroy)
        for operator in operators.collectives():
            observe = self._on_operator if operator in signatures.OPERATORS else self._on_unknown_operator
            operators.intercept(operator, functools.partial(observe, operator))

    @run.cell_began.hear
    def _count_afresh(self) -> None:
        self.entered = self.entered_by_all = 0

    def after_returning(self, size: int, wait: Callable[[], object]) -> None:
        """A rank that stands in for a script's own process waits here, where that process would have ended."""
        call_id = channels.next_call_id(Channel("spawned", ((0, size - 1),)))
        self.entering.send(Called(*call_id, RETURN, RETURN, 0))
        waits.wait(call_id if self.is_up else None, wait)

    def _on_operator(self, operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        with self._order:  # so that our numbers follow the order in which threads reach the backend
            call = self._announce(operator, arguments)
            if call and self.gate:
                self.gate(call)
            if operator != "monitored_barrier_":
                return proceed()
        # The one operator that waits inside itself.
        call_id = (call.channel, call.number) if call else None
        return waits.wait(call_id, proceed, gives_up=bool(call and call.is_bounded))

    def _on_unknown_operator(self, operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        self.has_exchanged = self.has_met_an_unknown = True
        self.entered += 1
        outbox.unwatched(f"ddp_notebook does not know the collective c10d::{operator}, so its calls were not compared.")
        return proceed()

    def _announce_call(self, operator: str, arguments: dict[str, Any]) -> Called | None:
        tensors = signatures.compared_tensors(operator, arguments)
        if any(map(torch_distributed.is_traced, tensors)):
            return None
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        route = routes.of(operator, group, arguments)
        if (found := self._channel(operator, group, arguments, ignores_tags=route.device == "cuda")) is None:
            return None
        channel, members = found
        collective = CollectiveCall(
            operator, signatures.OPERATORS[operator][0], arguments, members, callers.innermost()
        )
        self.explaining.send(collective)
        details: dict[str, Any]
        details = {"site": callers.backward_site()} if collective.is_routine else self._read_the_stack(collective)
        self.entered += 1
        self.entered_by_all += channel.group is None and channel.kind == "group"
        self.has_exchanged |= "barrier" not in operator and len(members) > 1
        call_id = channels.next_call_id(channel)
        details |= signatures.signature(operator, arguments, tensors, members, by_nccl=route.device == "cuda")
        if collective.parameters:
            details["terms"] = msgspec.structs.replace(details["terms"], parameters=collective.parameters)
        call = Called(
            channel,
            call_id[1],
            collective.primitive if collective.is_routine else collective.name,
            collective.primitive,
            origin=collective.origin,
            subject=collective.subject,
            handling=self._handling(),
            is_bounded=operator == "monitored_barrier_" and 0 < arguments["timeout"] <= _LONGEST_BOUNDED,
            device=route.device,
            is_queued=route.is_queued,
            **details,
        )
        self.entering.send(call)
        waits.entered(call_id, collective.caller, holds_the_gpu=route.holds_the_gpu)
        if route.holds_the_gpu and arguments.get("async_op") is False:
            outbox.post(Awaited(call_id))
        return call

    def _read_the_stack(self, collective: CollectiveCall) -> dict[str, Any]:
        stack = collective.stack
        if collective.is_made_in("algorithms/join.py"):
            collective.origin = "join"
        elif collective.origin in ("user", "tensor") and callers.gathers_state(collective.library_frames):
            collective.origin = "state"
        details: dict[str, Any] = {"site": threads.site(stack)}
        if collective.origin == "user":
            details["library"] = callers.library(stack)
        if collective.origin == "user" and collective.primitive in CROSSABLE:
            collective.subject, is_from_loop = callers.subject(stack)
            details["round"] = 1 + steps.calls + backward.total if is_from_loop else 0
            details |= {"statements": callers.statements(stack), "branch": callers.branches(stack)}
        if collective.origin in ("user", "tensor") and not collective.is_internal and len(collective.members) > 1:
            (self.exchanging if collective.origin == "user" else self.redistributing).send(collective)
        return details

    def _channel(
        self, operator: str, group: dist.ProcessGroup, arguments: dict[str, Any], *, ignores_tags: bool
    ) -> tuple[Channel, tuple[int, ...]] | None:
        """With its members by their rank in it. None for what cannot be followed."""
        try:
            channel, members = channels.of_group(group)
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
        pair = channels.of_pair(channel, ends, 0 if ignores_tags else arguments["tag"])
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
        self.guarded(self._announce_end)(group or dist.group.WORLD)
        original(group)

    def _announce_end(self, group: Any) -> None:
        if isinstance(group, dist.ProcessGroup) and torch_cuda.uses_nccl(group):
            self.entering.send(Destroying(channels.of_group(group)[0], threads.site(), self._handling()))

    def _on_new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call_id = self.guarded(self._announce_group)(inspect.signature(original).bind(*args, **kwargs).arguments)
        return waits.wait(call_id, functools.partial(original, *args, **kwargs))

    def _announce_group(self, arguments: dict[str, Any]) -> CallId | None:
        members = list(arguments["global_ranks_in_group"])
        self.entered += 1
        if not members:
            channels.start_generation()
            return None
        if dist.get_rank() not in members:
            return None
        call_id = channels.next_call_id(channels.of_new_group(arguments["group_name"], members))
        terms, site = Terms(members=call_id[0].members), threads.site()
        self.entering.send(Called(*call_id, "new_group", "new_group", site, terms=terms, handling=self._handling()))
        return call_id


collectives = CollectiveTap()
