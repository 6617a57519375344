"""Whether a rank is getting on with its work. Time is counted in its own beats, since no event has a timestamp."""

import collections

_PATIENCE = 5  # beats, however quick the rank has been


class Pace:
    def __init__(self) -> None:
        self._beats = self._marked_at = self._marks = 0
        self._longest = collections.deque([0], maxlen=3)  # pause, in this step and in the two before

    def beat(self) -> None:
        self._beats += 1

    def mark(self, *, ends_a_step: bool = False) -> None:
        """The rank has got a batch, entered a collective, or taken a step."""
        if self._marks:
            self._longest[-1] = max(self._longest[-1], self._beats - self._marked_at)
        self._marks, self._marked_at = self._marks + 1, self._beats
        if ends_a_step:
            self._longest.append(0)

    @property
    def is_advancing(self) -> bool:
        usual = max(2 * max(self._longest), min(_PATIENCE, self._beats // 3))
        return self._marks > 1 and self._beats - self._marked_at <= usual
