"""A rank's step times, at a resolution that halves whenever they fill up."""

from ddp_notebook._protocol.events import Stepped
from ddp_notebook._results.trial import StepTime

_MAX_POINTS = 200


class Timings:
    def __init__(self) -> None:
        self.points: list[StepTime] = []
        self.steps, self._stride = 0, 1
        self._pending = (0.0, 0.0, 0.0)

    def add(self, step: Stepped) -> None:
        self.steps += 1
        data, compute, waiting = self._pending
        self._pending = data + step.data, compute + step.compute, waiting + step.waiting
        if self.steps % self._stride:
            return
        self.points.append(StepTime(self.steps, *(total / self._stride for total in self._pending)))
        self._pending = (0.0, 0.0, 0.0)
        if len(self.points) == _MAX_POINTS:
            self._stride *= 2
            self.points = [
                StepTime(b.step, (a.data + b.data) / 2, (a.compute + b.compute) / 2, (a.waiting + b.waiting) / 2)
                for a, b in zip(self.points[::2], self.points[1::2], strict=True)
            ]
