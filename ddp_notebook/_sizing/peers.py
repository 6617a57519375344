"""Collectives in a job of which only a few ranks run.

What is absent is taken to do as this rank does. Only the integers that one rank sends another, and pickled
objects, really travel, since they steer the program. They go through the trial's store.
"""

import collections
import ctypes
import dataclasses
import functools
import inspect
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ddp_notebook._internals import names, operators, patching, torch_cuda, torch_dispatch, torch_distributed
from ddp_notebook._protocol.sizing import MOST_RANKS, Sizing
from ddp_notebook._sizing import hollow, origins
from ddp_notebook._sizing.hollow import Unfollowed
from ddp_notebook._sizing.trace import Collected, MemoryTrace, at
from ddp_notebook._taps import callers, listeners, signatures
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run
from ddp_notebook._taps.steps import steps

_MOST_STAGES = 16  # a larger group with messages is no pipeline of its own, so only the peer is asked for
_GONE = "gone"
_SECONDS_BETWEEN_LOOKS = 0.005


class AbsentPeers(Listener):
    name = "peers"

    def __init__(
        self, sizing: Sizing, store: dist.Store, trace: MemoryTrace, ask_for: Callable[[Sequence[int], bool], NoReturn]
    ) -> None:
        self._running, self._trace, self._ask_for = sizing.ranks, trace, ask_for
        self._rank = int(os.environ["RANK"])  # the program may end before it has a process group to ask
        self._store = dist.PrefixStore("estimate", store)
        self._counts: collections.Counter[str] = collections.Counter()
        self._members: dict[str, tuple[int, ...]] = {}
        self._expected: list[tuple[str, torch.Tensor]] = []

    def install(self) -> None:
        names.FAKE_BACKEND.require()
        patching.wrap(names.NEW_GROUP, self._on_new_group, below=True)
        patching.wrap(names.FSDP1_GATHER_STATE_INFO, _with_state_for_all)
        patching.wrap(names.FSDP1_STATE_KEYS, _with_keys_for_all)
        patching.wrap(names.CHECK_SAVE_PLANS, _as_if_all_had_shards)
        patching.wrap(names.SHARE_OUT_SAVES, lambda original, plans, *_, **__: original(plans, True))  # to the lowest
        for waiting in ((dist.Work, "wait"), names.END_COALESCING):
            listeners.wrap(waiting, self._on_wait)
        for operator in operators.collectives():
            operators.intercept(operator, functools.partial(self._on_operator, operator))

    @run.closing.hear
    def _leave(self, failed: bool) -> None:
        self._store.set(f"rank {self._rank}", _GONE)

    def _on_new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        asked = call.arguments["backend"]
        call.arguments.update(backend=dist.Backend("fake"), backend_options=None)
        made, store = original(*call.args, **call.kwargs)
        if isinstance(made, dist.ProcessGroup):
            torch_cuda.rename_backend(made, asked)
            self._members[made.group_name] = tuple(call.arguments["global_ranks_in_group"] or range(made.size()))
        return made, store

    def _on_wait(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._receive_expected()
        return original(*args, **kwargs)

    def _on_operator(self, operator: str, arguments: dict[str, Any], proceed: Callable[..., Any]) -> Any:
        if operator not in signatures.OPERATORS or operator == "recv_any_source_":
            raise Unfollowed(f"it uses the collective c10d::{operator}")
        members = self._members[torch_distributed.unbox_group(arguments["process_group"]).group_name]
        call = CollectiveCall(operator, signatures.OPERATORS[operator][0], arguments, members, callers.innermost())
        with torch_cuda.without_modes(), torch_dispatch.without_modes():
            if "barrier" in operator:
                self._meet(members)
            else:
                self._count(call)
                self._carry_out(call)
        if operator == "monitored_barrier_":
            return None
        first = next(iter(arguments.values()))
        work = torch_cuda.finished_work(call.received).boxed()
        return (first, work) if torch_cuda.returns_its_tensors(operator) else work

    def _count(self, call: CollectiveCall) -> None:
        trace, given = self._trace, [] if call.primitive == "recv" else call.given
        held = [trace.of(tensor.untyped_storage()) for tensor in given]
        if len(call.members) > 1 and any(each.is_gpus() for each in held):
            size, tally = sum(tensor.nbytes for tensor in given), trace.steps[-1]
            members = (_own_rank(), call.members[call.arguments["dst"]]) if "dst" in call.arguments else call.members
            are_activations = any(each.part == "activations" for each in held)
            place, is_deepspeeds = origins.caller().place, call.is_made_in("/deepspeed/")
            tally.collectives.append(
                Collected(
                    call.primitive, members, size, trace.moment, tally.passes, are_activations, is_deepspeeds, place
                )
            )
        if call.primitive in ("all_gather", "gather"):
            for gathered in (trace.of(tensor.untyped_storage()) for tensor in call.received):
                gathered.is_from_weights = all(each.part != "activations" for each in held)
                if (
                    gathered.is_from_weights and gathered.part == "activations"
                ):  # it was made from nothing, to be filled
                    gathered.become("other")

    def _carry_out(self, call: CollectiveCall) -> None:
        arguments, members, me = call.arguments, call.members, _own_rank()
        if call.primitive in ("send", "recv"):
            peer = members[arguments.get("dst", arguments.get("src", 0))]
            self._require(members if len(members) <= _MOST_STAGES else [peer], are_stages=True)
            for tensor in call.given:
                self._send(members, peer, tensor) if call.primitive == "send" else self._expect(members, peer, tensor)
        elif call.primitive in ("broadcast", "scatter"):
            root = members[arguments["root_rank"]]
            for number, peer in enumerate(members) if root == me else ():
                tensor = call.given[number * (call.primitive == "scatter")]
                self._send(members, peer, tensor) if peer != me else self._copy(call.received[0], tensor)
            if root != me:
                self._require([root] * _travels(call.received[0]), are_stages=False)
                self._expect(members, root, call.received[0])
                self._receive_expected()
        else:
            self._as_if_all_were_alike(call)
            if call.primitive in ("all_gather", "gather") and _is_of_objects(call):
                self._gather_from_those_that_run(call)

    def _gather_from_those_that_run(self, call: CollectiveCall) -> None:
        """A checkpoint's coordinator answers each rank by what that rank has told it."""
        members, me, given, received = call.members, _own_rank(), call.given[0], call.received
        root = members[call.arguments["root_rank"]] if call.primitive == "gather" else None
        if received and len(received) != len(members):
            received = list(received[0].view(len(members), -1))
        for peer in (rank for rank in self._running if rank in members and rank != me and _travels(given)):
            if root in (None, peer):
                self._send(members, peer, given)
            if root in (None, me):
                self._expect(members, peer, received[members.index(peer)])
        self._receive_expected()
        if has_absent := not set(members) <= set(self._running):
            where = at(origins.caller().place)
            self._trace.doubt = self._trace.doubt or f"it has gathered objects{where} from ranks that were not run"
        for tensor in received:
            self._trace.of(tensor.untyped_storage()).is_made_up |= has_absent

    def _as_if_all_were_alike(self, call: CollectiveCall) -> None:
        given, received, size = call.given, call.received, len(call.members)
        is_summed = "reduce_op" in call.arguments and _adds_up(call.arguments["reduce_op"])
        for number, output in enumerate(received):
            source = given[number % len(given)]
            if call.primitive == "reduce_scatter" and len(given) > len(received):
                source = given[call.members.index(_own_rank())]
            held = self._trace.of(output.untyped_storage())
            if not held.is_hollow:
                self._copy(output, source)
                if is_summed and output.dtype != torch.bool:
                    output.detach().mul_(size)
            held.is_made_up = held.is_made_up or size > 1

    def _copy(self, output: torch.Tensor, source: torch.Tensor) -> None:
        """The source is repeated or cut to fit."""
        target, origin = (self._trace.of(tensor.untyped_storage()) for tensor in (output, source))
        if (target is origin and output.shape == source.shape) or target.is_hollow:
            return
        if origin.is_hollow or not source.numel():
            output.detach().fill_(1)
        else:
            repeated = source.detach().flatten().repeat(math.ceil(output.numel() / source.numel()))
            output.detach().copy_(repeated[: output.numel()].view(output.shape))
        target.is_made_up = target.is_made_up or origin.is_made_up

    def _require(self, ranks: Sequence[int], *, are_stages: bool) -> None:
        if not (absent := [rank for rank in ranks if rank not in self._running]):
            return
        if len(self._running) + len(absent) <= MOST_RANKS:
            self._ask_for(absent, are_stages)
        if are_stages:
            raise Unfollowed(f"its ranks pass messages along more than {MOST_RANKS} of them")

    def _send(self, members: tuple[int, ...], peer: int, tensor: torch.Tensor) -> None:
        if peer in self._running and _travels(tensor):
            held = self._trace.of(tensor.untyped_storage())
            content = b"" if held.is_hollow else _bytes_of(tensor)
            message: Any = bytes([held.is_made_up]) + content  # a store takes bytes, whatever its annotation says
            self._store.set(self._next(members, _own_rank(), peer), message)

    def _expect(self, members: tuple[int, ...], peer: int, tensor: torch.Tensor) -> None:
        held = self._trace.of(tensor.untyped_storage())
        if peer in self._running and _travels(tensor):
            self._expected.append((self._next(members, peer, _own_rank()), tensor))
        elif not held.is_made_up:
            held.is_made_up = True
            if not held.is_hollow and not hollow.is_large(tensor.dtype, tensor.numel()):
                tensor.detach().fill_(1)

    def _receive_expected(self) -> None:
        while self._expected:
            key, tensor = self._expected.pop(0)
            message = self._await(key)
            with torch_cuda.without_modes(), torch_dispatch.without_modes():
                held = self._trace.of(tensor.untyped_storage())
                held.is_made_up = len(message) != tensor.nbytes + 1 or bool(message[0])
                if len(message) == tensor.nbytes + 1 and tensor.numel():
                    _put_bytes(tensor, message[1:])
                elif not held.is_hollow:
                    tensor.fill_(1)

    def _meet(self, members: tuple[int, ...]) -> None:
        """One rank may be preparing files for the others."""
        me, peers = _own_rank(), [rank for rank in self._running if rank in members and rank != _own_rank()]
        for peer in peers:
            self._store.set(self._next(members, me, peer), "here")
        for peer in peers:
            self._await(self._next(members, peer, me))

    def _next(self, members: tuple[int, ...], source: int, target: int) -> str:
        channel = f"{source} {target} {hash(members)}"
        self._counts[channel] += 1
        return f"{channel} {self._counts[channel]}"

    def _await(self, key: str) -> bytes:
        """It polls, since a wait inside the store would not hear the signal that stops a rank."""
        self._store.set(f"rank {_own_rank()}", key)
        while not self._store.check([key]):
            if self._is_in_vain(key):
                if steps.count >= (steps.limit or 0):  # the peer was ended after its last step
                    return b""
                raise Unfollowed("it waits in a collective that its peer never joins. A trial can show why")
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return self._store.get(key)

    def _is_in_vain(self, key: str) -> bool:
        """Whether the chain of ranks that wait for each other comes to one that has ended, or goes round."""
        chain: list[str] = []
        while key not in (*chain, _GONE):
            chain.append(key)
            if not self._store.check([state := f"rank {key.split()[0]}"]):
                return False
            key = self._store.get(state).decode()
        return not any(self._store.check([each]) for each in chain)


def _with_keys_for_all(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """FSDP1 learns from the peers which parameters have optimizer state. All that are trained do."""
    for key, weight in inspect.signature(original).bind(state_dict, *args, **kwargs).args[2].items():
        if weight.requires_grad and state_dict["state"]:
            state_dict["state"].setdefault(key, {})
    return original(state_dict, *args, **kwargs)


def _with_state_for_all(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under FSDP1 a rank has optimizer state for only some parameters. Its absent peers must have the others'."""
    gathered = original(*args, **kwargs)
    for by_name in gathered:
        if known := next((info for info in by_name.values() if info.tensors), None):
            by_name.update({name: known for name, info in by_name.items() if not info.tensors})
    return gathered


def _as_if_all_had_shards(original: Callable[..., Any], plans: Any, metadata: Any) -> Any:
    """A distributed checkpoint would miss those of the absent ranks."""
    return original(plans, dataclasses.replace(metadata, state_dict_metadata={}))


@functools.cache
def _own_rank() -> int:
    return dist.get_rank()


def _is_of_objects(call: CollectiveCall) -> bool:
    return any(frame.f_code.co_name in ("all_gather_object", "gather_object") for frame in call.library_frames)


def _travels(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and not hollow.is_large(tensor.dtype, tensor.numel())


def _adds_up(reduction: Any) -> bool:
    return torch_distributed.reduction_name(reduction) in ("SUM", "")


def _bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _put_bytes(tensor: torch.Tensor, content: bytes) -> None:
    dense = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    ctypes.memmove(dense.data_ptr(), content, dense.nbytes)
    tensor.copy_(dense)
