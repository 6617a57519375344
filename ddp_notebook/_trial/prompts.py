"""Answers pdb's prompts in the ranks from the notebook's own input box, one rank at a time."""

from ddp_notebook._diagnose.state.history import History
from ddp_notebook._protocol.events import Debugging


class Prompts:
    def __init__(self, history: History) -> None:
        self._history = history
        self._asking: dict[int, Debugging] = {}
        self._served: int | None = None

    def add(self, rank: int, event: Debugging) -> None:
        if event.prompt:
            self._asking[rank] = event
        elif event.output.strip():
            print(event.output.rstrip())

    def next_rank(self) -> int | None:
        """The rank to ask the user about now. Others wait until the one being served has resumed."""
        if self._served is None or not self._history.ranks[self._served].debugging:
            self._served = min(self._asking, default=None)
        return self._served if self._served in self._asking else None

    def ask(self, rank: int) -> str:
        event = self._asking.pop(rank)
        if event.output:
            print(event.output, flush=True)
        try:
            return input(f"rank {rank} {event.prompt}")
        except (EOFError, NotImplementedError, OSError):  # as under nbconvert, or with no terminal
            self._history.notes[f"Rank {rank} opened pdb, but nothing here can take input, so it went on."] = None
            return "continue"
