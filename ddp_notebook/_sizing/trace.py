"""Every storage of a rank from its birth to its end, and what each step exchanges and computes."""

import collections
import copy
import itertools
import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ddp_notebook._code import frames, sources
from ddp_notebook._findings import Location
from ddp_notebook._pretend_gpus import marks, streams
from ddp_notebook._pretend_gpus.devices import Devices
from ddp_notebook._results.estimate import Moment, Part
from ddp_notebook._results.usage import Steering


@dataclass(slots=True, eq=False)
class LayerCall:
    """One call of a layer that the model repeats."""

    ended: int = 0


@dataclass(slots=True, eq=False)
class Allocation:
    """Times are ticks of the trace's clock. Its part and its device may only be learned after its birth."""

    size: int
    born: int
    moment: Moment
    step: int
    stream: int
    died: float = math.inf
    part: Part = "other"
    is_on_gpu: bool = False
    module: str = ""
    layer: LayerCall | None = None  # inside which it is made, unless that returns it
    place: frames.Place | None = None
    is_float32: bool = False
    is_from_weights: bool = False  # and from no data
    is_bucket: bool = False  # of DDP
    is_wrappers: bool = False  # it is made by FSDP or the like
    is_workspace: bool = False  # it is reserved, and is no tensor
    terms: tuple["Allocation", ...] = ()  # from which a backward pass cast it or added it up

    is_hollow: bool = False
    is_made_up: bool = False  # its values are not those of a real run
    fill: bool = True  # every value of a hollow tensor is taken to be 1, or to be 0

    attributes: dict[str, Any] | None = None  # of its storage, among which pretend GPUs put their mark
    watch: object = None

    def is_gpus(self) -> bool:
        mark = self.attributes and self.attributes.get(marks.ATTRIBUTE)
        return mark.gpu is not None if mark else self.is_on_gpu

    def label(self, part: Part, module: str) -> None:
        """As a part of that module's state."""
        self.part, self.module, self.layer, self.is_bucket = part, module, None, False

    def become(self, part: Part) -> None:
        """For what has a weight's size at any batch, as a gradient's terms do, though they are made from data."""
        self.part, self.is_from_weights, pending, self.terms = part, True, list(self.terms), ()
        while pending:
            term = pending.pop()
            if term.part == "activations" and term.moment == "backward":
                term.part, term.is_from_weights = "other", True
            pending += term.terms
            term.terms = ()


class Collected(NamedTuple):
    """One collective."""

    operation: str
    members: tuple[int, ...]
    given: int
    moment: Moment
    backward_pass: int
    is_of_activations: bool
    is_deepspeeds: bool
    place: frames.Place | None


@dataclass
class StepTally:
    began: int
    stepped: int = 0  # when the optimizer began
    collectives: list[Collected] = field(default_factory=list)
    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    waits: collections.Counter[frames.Place | None] = field(default_factory=collections.Counter)
    passes: int = 0  # backward
    trained: dict[int, object] = field(
        default_factory=dict
    )  # by pass: alike where passes add to one update's gradients


class MemoryTrace:
    def __init__(self, devices: Devices) -> None:
        self._devices, self.tick = devices, itertools.count(1).__next__
        self._alive: dict[int, Allocation] = {}
        self._ended: list[Allocation] = []
        self._workspaces: set[tuple[bool, int]] = set()
        self.moment: Moment = "setup"
        self.module = ""
        self.layer: LayerCall | None = None
        self.steps = [StepTally(0)]  # the last is under way
        self.emptied: list[int] = []  # when the code called `empty_cache`
        self.assumptions: dict[str, None] = {}
        self.steered: Steering = ""
        self.doubt = ""  # how what we made up, or did to its loops, may have steered the program

    def of(self, memory: torch.UntypedStorage) -> Allocation:
        """One that is new to us was made past every operator, as from an array or a file."""
        return self._alive.get(id(memory)) or self.add(memory)

    def add(self, memory: torch.UntypedStorage) -> Allocation:
        made = Allocation(memory.nbytes(), self.tick(), self.moment, len(self.steps), self._stream())
        made.module, made.layer, made.attributes = self.module, self.layer, vars(memory)
        key = id(memory)
        made.watch, self._alive[key] = weakref.ref(memory, lambda _: self._end(key)), made
        return made

    def resized(self, memory: torch.UntypedStorage) -> Allocation:
        """The allocator gives it another block."""
        before = self.of(memory)
        after = copy.copy(before)
        after.size, after.born, after.moment, after.step = memory.nbytes(), self.tick(), self.moment, len(self.steps)
        after.stream = self._stream()
        self._end(id(memory))
        self._alive[id(memory)] = after
        return after

    def add_temporaries(self, sizes: list[int], like: Allocation) -> None:
        made = [self._without_a_storage(size) for size in sizes]
        for each in made:
            each.part, each.place, each.died = like.part, like.place, self.tick()

    def add_workspace(self, size: int) -> None:
        if (user := (self.moment == "backward", self._stream())) not in self._workspaces:
            self._workspaces.add(user)
            self._without_a_storage(size).is_workspace = True

    def on_gpus(self) -> list[Allocation]:
        """All so far, oldest first."""
        alive = [each for each in list(self._alive.values()) if each.size and each.is_gpus()]
        return sorted([*self._ended, *alive], key=lambda each: each.born)

    def add_ended(self, allocation: Allocation) -> None:
        self._ended.append(allocation)

    def sees_first_gpu(self) -> bool:
        return self._devices.names()[:1] == ["0"]

    def count_alive(self) -> int:
        return len(self._alive)

    def assume(self, text: str) -> None:
        self.assumptions[text] = None

    def _without_a_storage(self, size: int) -> Allocation:
        made = Allocation(size, self.tick(), self.moment, len(self.steps), self._stream(), is_on_gpu=True)
        self._ended.append(made)
        return made

    def _stream(self) -> int:
        return streams.current_stream(self._devices.current).stream_id

    def _end(self, key: int) -> None:
        ended = self._alive.pop(key)
        ended.died, ended.is_on_gpu, ended.attributes, ended.watch = self.tick(), ended.is_gpus(), None, None
        if ended.is_on_gpu and ended.size:
            self._ended.append(ended)


def located(place: frames.Place | None) -> Location | None:
    return sources.locate(*place) if place else None


def at(place: frames.Place | None) -> str:
    return f" at {located(place)}" if place else ""
