"""The base of transports that recurse in Python, where each object's turn can be wrapped."""

import sys
from collections.abc import Callable
from typing import Any

from ddp_notebook._check.child.watch import Unwind
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import SendFault, Stage, Survey, Visit, describe
from ddp_notebook._check.transports import base, chains

_HEADROOM = 20  # frames for our own work at the deepest level


class _TooDeep(Unwind):
    def __init__(self, head: Visit, error: RecursionError) -> None:
        self.head, self.fault = head, SendFault("too-deep", describe(error))


class Recursive(base.Transport):
    added_frames: int  # between two levels of the real thing, so that they can be left out of the depth

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self._chain: list[Visit] = []
        self._met: list[list[Any]] = [[]]

    def process(self, obj: object) -> Any:
        """Hand `obj` to the real thing, which comes back through `meet`."""
        raise NotImplementedError

    def substitute(self, obj: object) -> Any:
        """The result for an object that is left out."""
        raise NotImplementedError

    def stub(self, visit: Visit) -> bool:
        """True for what needs no run, having set `visit.parts`."""
        raise NotImplementedError

    def note_part(self, obj: object) -> None:
        self._met[-1].append(obj)

    def meet(self, obj: Any, real: Callable[[Any], Any]) -> Any:
        """`real(obj)`, or a substitute if that fails."""
        visit = self.visits.get(id(obj))
        if visit is None:
            visit = self.visits[id(obj)] = Visit(obj)
            if self.skip_bulk(visit) or self.stub(visit):
                visit.swapped = True
                self._process_all(visit.contents())
        if visit.swapped:
            return self.substitute(obj)
        self._chain.append(visit)
        met: list[Any] = []
        self._met.append(met)
        if type(obj) not in anatomy.CONTAINERS:
            visit.parts = met
        sys.setrecursionlimit(sys.getrecursionlimit() + self.added_frames)
        try:
            return self.call(visit, real)
        except _TooDeep as deep:
            visit.parts, visit.swapped = (), True
            if deep.head is not visit:
                raise
            visit.fail(deep.fault)
        except Unwind:
            raise
        except BaseException as error:
            self._blame(visit, error, met)
        finally:
            self._chain.pop()
            self._met.pop()
            self._lower_limit(self.added_frames)
        self._process_all(visit.contents())
        return self.substitute(obj)

    def _lower_limit(self, frames: int) -> None:
        try:
            sys.setrecursionlimit(sys.getrecursionlimit() - frames)
        except RecursionError:  # we are deeper than that; `send` restores it
            return

    def _blame(self, visit: Visit, error: BaseException, met: list[Any]) -> None:
        stage = self.stage_of(error)
        if isinstance(error, RecursionError) and _frames_in(error) < sys.getrecursionlimit() // 10:
            sys.setrecursionlimit(sys.getrecursionlimit() + 5 * _HEADROOM)
            try:
                head = self._chain[chains.head(self._chain)]
                chains.cut(self._chain, self.visits)
            finally:
                self._lower_limit(5 * _HEADROOM)
            if head is not visit:
                raise _TooDeep(head, error)
        self.survey.blame(visit, error, stage)
        if visit.parts is not None and stage == "dump":
            visit.parts = [*met, *base.beneath(visit)]

    def stage_of(self, error: BaseException) -> Stage:
        return "dump"

    def _process_all(self, parts: Any) -> None:
        self._met.append([])
        try:
            for part in parts:
                self.process(part)
        finally:
            self._met.pop()

    def send(self, obj: object) -> None:
        limit = sys.getrecursionlimit()
        try:
            sys.setrecursionlimit(limit + _HEADROOM)
            self.survey.keep.append(self.process(obj))
        finally:
            sys.setrecursionlimit(limit)


def _frames_in(error: BaseException) -> int:
    count, frame = 0, error.__traceback__
    while frame:
        count, frame = count + 1, frame.tb_next
    return count
