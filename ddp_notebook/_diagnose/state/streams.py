"""How far each rank's GPU has got. NCCL's calls return at once, so a rank's code can be far ahead of it."""

import collections

from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Awaited, Called


class Streams:
    """Plays the ranks' queues against each other, as far as they will go."""

    def __init__(self, history: History) -> None:
        self._ledger = history.ledger
        self._rest = {
            rank: collections.deque(record.queue) for rank, record in enumerate(history.ranks) if record.queue
        }
        self._unstarted: dict[CallId, set[int]] = {}
        for rank, queue in self._rest.items():
            for call in queue:
                if isinstance(call, Called):
                    self._unstarted.setdefault((call.channel, call.number), set()).add(rank)
        while sum(map(self._advance, self._rest)):
            pass

    def gate(self, rank: int) -> CallId | None:
        """The collective that holds up all else on this rank's GPU."""
        rest = self._rest.get(rank)
        return rest[0].call_id if rest and isinstance(rest[0], Awaited) else None

    def absent(self, call_id: CallId) -> list[int]:
        """The members whose GPU has not begun `call_id`."""
        return sorted({*self._ledger.absent(call_id), *self._unstarted.get(call_id, ())})

    def _advance(self, rank: int) -> int:
        rest = self._rest[rank]
        before = len(rest)
        while rest and not ((gate := self.gate(rank)) and self.absent(gate)):
            if isinstance(done := rest.popleft(), Called):
                self._unstarted[done.channel, done.number].discard(rank)
        return before - len(rest)
