"""What the code's own collectives do for parameters that no wrapper holds."""

import collections
import weakref
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ddp_notebook._internals import torch_distributed, torch_tensors
from ddp_notebook._taps.backward import backward
from ddp_notebook._taps.collective import CollectiveCall
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.forward import forward
from ddp_notebook._taps.listeners import Listener, Signal, Tap
from ddp_notebook._taps.steps import CLOSE_STEPS, steps

Members = tuple[int, ...]
_MOST_SPANS = 4096  # in one storage


class _Span(NamedTuple):
    """Bytes of a storage that a collective made equal on its members."""

    start: int
    end: int
    members: Members


class ByHand(Tap):
    name = "by-hand"

    def __init__(self) -> None:
        self.between_steps: Signal[[]] = Signal(self)  # tensors are about to be exchanged, with no gradient waiting
        self.linked: set[int] = set()  # the peers that run other parts of this rank's passes
        self.has_messages = False  # it has sent or received
        self.since_backward: collections.Counter[Members] = collections.Counter()  # elements, for the next step
        self.has_sent_a_vector = False  # in that time
        self._has_gradients = False
        self._received: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._sizes: dict[int, Members] = {}  # of what was all-reduced in that time
        self._spans: weakref.WeakKeyDictionary[torch.UntypedStorage, set[_Span]] = weakref.WeakKeyDictionary()

    def rests_on(self) -> list[Listener]:
        return [*super().rests_on(), forward]

    def averaged_with(self, elements: int) -> Members:
        """The ranks among which about so many elements were exchanged since the backward pass began."""
        enough = [members for members, count in self.since_backward.most_common() if 2 * count >= elements]
        return next((members for members in enough if self.linked.isdisjoint(members)), next(iter(enough), ()))

    def mark_of(self, tensor: torch.Tensor | None) -> int:
        """Equal on the ranks whose tensors one collective made equal, and 0 where none did."""
        if tensor is None or not torch_tensors.is_plain(tensor):
            return 0
        start, end = _bytes_of(tensor)
        spans = [
            each for each in self._spans.get(tensor.untyped_storage(), ()) if each.start <= start < end <= each.end
        ]
        return _mark(*max((len(each.members), each.members, start - each.start) for each in spans)) if spans else 0

    def was_received(self, tensor: torch.Tensor) -> bool:
        return torch_tensors.is_plain(tensor) and tensor.untyped_storage() in self._received

    def mark_of_a_copy(self, elements: int) -> int:
        """The same, for gradients that were all-reduced end to end."""
        members = self._sizes.get(elements, ())
        return _mark(members) if members and elements > 1 and self.linked.isdisjoint(members) else 0

    @backward.beginning.hear
    def _on_backward(self, losses: Sequence[object]) -> None:
        if not self._has_gradients:
            self._has_gradients, self.has_sent_a_vector = True, False
            self.since_backward.clear()
            self._sizes.clear()

    @steps.after.hear
    def _on_step(self, optimizer: object) -> None:
        self._has_gradients &= steps.is_nested

    @collectives.exchanging.hear
    def _on_exchange(self, exchange: CollectiveCall) -> None:
        given, members, is_early = exchange.given, tuple(sorted(exchange.members)), steps.count < CLOSE_STEPS
        size = sum(tensor.numel() for tensor in given)
        self.has_sent_a_vector |= size > 1
        if is_message := exchange.primitive in ("send", "recv"):
            peer = exchange.arguments.get("dst", exchange.arguments.get("src"))
            self.has_messages = True
            if exchange.primitive == "recv":
                self._received.update(tensor.untyped_storage() for tensor in filter(torch_tensors.is_plain, given))
            self.linked.update(members if peer is None else [exchange.members[peer]])
        elif is_early and size > 1 and _is_part_of_a_pass(exchange):
            self.linked.update(set(members) - {dist.get_rank()})
        else:
            self.since_backward[members] += size
        if not self._has_gradients and size > 1 and (is_early or not (is_message or self.linked.issuperset(members))):
            self.between_steps.send()
        if is_early and exchange.primitive in ("all_reduce", "broadcast"):
            self._sizes |= {size: members} if exchange.primitive == "all_reduce" else {}
            for tensor in filter(torch_tensors.is_plain, given):
                if len(spans := self._spans.setdefault(tensor.untyped_storage(), set())) < _MOST_SPANS:
                    spans.add(_Span(*_bytes_of(tensor), members))


def _is_part_of_a_pass(exchange: CollectiveCall) -> bool:
    if torch_distributed.in_backward() or exchange.is_made_in("batchnorm.py"):
        return False
    return bool(forward.running) or (forward.is_in_pass and exchange.has_a_gradient_of_its_own)


def _bytes_of(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + tensor.numel() * tensor.element_size()


def _mark(*facts: object) -> int:
    return zlib.crc32(ascii(facts).encode()) or 1


by_hand = ByHand()
