"""How a trial is to be run, checked before anything starts."""

import math
import numbers
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook._diagnose.faults import IGNORABLE
from ddp_notebook._errors import WrongCall, require_choice
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._protocol.sizing import Sizing
from ddp_notebook._trial import starts


@dataclass(frozen=True)
class Options:
    strategy: Any = "ddp"
    nprocs: int | None = None
    device: str = "auto"
    timeout: float | None = None
    watch: bool = True
    profile: bool = False
    pdb: bool = False
    nodes: Sequence[str] | None = None
    master_addr: str | None = None
    master_port: int | None = None
    python: str | None = None
    steps: int | None = None
    seed: int | str | None = None
    files: str = "auto"
    ignore: Sequence[str] = ()
    steps_only: bool = False
    measure: Measure | None = None
    is_compared: bool = False  # it is one of `compare`'s runs
    is_live: bool = False
    is_demanded: bool = False  # the code, and not the caller, asked for the pretend GPUs
    nnodes: int = 1
    sizing: Sizing | None = None

    @property
    def played_nodes(self) -> int:
        """How many machines this one stands for."""
        return 1 if self.nodes else int(self.nnodes)

    @property
    def is_quiet(self) -> bool:
        """Such a run is a rehearsal, which no tracker should hear of."""
        return self.steps is not None or self.files == "undo" or self.is_compared

    @property
    def cuts_epoch(self) -> bool:
        """Whether the epoch ends within `steps`. Otherwise the batches are the real run's, up to the last step."""
        return self.steps is not None and self.strategy != "dp" and not (self.steps_only or self.is_compared)

    def __post_init__(self) -> None:
        if not hasattr(os, "fork"):
            raise WrongCall("Trials need a system with fork, such as Linux or macOS. On Windows, use WSL.")
        require_choice("strategy", self.strategy, ("ddp", "dp", "single"))
        require_choice("device", self.device, ("auto", "cpu", "cuda", "pretend"))
        require_choice("files", self.files, ("auto", "keep", "undo"))
        starts.require_seed(self.seed)
        given = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        if not isinstance(given, (list, tuple, set, frozenset)) or not all(isinstance(kind, str) for kind in given):
            raise WrongCall(f'ignore is a list of kinds of finding, not {self.ignore!r}. Try ignore=["file-race"].')
        object.__setattr__(self, "ignore", tuple(filter(None, map(str.strip, ",".join(given).split(",")))))
        for kind in self.ignore:
            require_choice("ignore", kind, IGNORABLE)
        if self.steps is not None and not _is_whole(self.steps, 1, math.inf):
            raise WrongCall(f"steps is a number of optimizer steps, 1 or more, not {self.steps!r}. Try steps=5.")
        if self.steps_only and self.steps is None:
            raise WrongCall("steps_only says how a smoke test ends. Give steps too, as in steps=5.")
        if not has_a_folder():
            raise WrongCall(
                "The working directory has been deleted. Change to one that exists, as with %cd or os.chdir."
            )
        if self.nprocs is not None and not _is_whole(self.nprocs, 1, math.inf):
            raise WrongCall(f"nprocs is a number of ranks, 1 or more, not {self.nprocs!r}. Try nprocs=2.")
        if not _is_whole(self.nnodes, 1, math.inf):
            raise WrongCall(f"nnodes is a number of machines, 1 or more, not {self.nnodes!r}. Try nnodes=2.")
        if self.nnodes > 1 and self.strategy != "ddp":
            raise WrongCall(f'strategy={self.strategy!r} runs on one machine. Leave out nnodes, or use "ddp".')
        if self.timeout is not None and not (_is_number(self.timeout) and self.timeout > 0):
            raise WrongCall(f"timeout is a number of seconds above 0, or None for no limit, not {self.timeout!r}.")
        if self.nodes is not None:
            self._check_nodes(self.nodes)
        elif given := [name for name in ("master_addr", "master_port", "python") if getattr(self, name) is not None]:
            raise WrongCall(f"{given[0]} is for trials on other machines. Give nodes=[...] too, or leave it out.")

    def _check_nodes(self, nodes: Sequence[str]) -> None:
        example = 'nodes=["ssh gpu1", "ssh gpu2"], master_addr="gpu1"'
        if not isinstance(nodes, (list, tuple)) or not nodes or not all(isinstance(node, str) for node in nodes):
            raise WrongCall(f"nodes is a list of command prefixes, not {nodes!r}. For example: {example}.")
        for node in nodes:
            try:
                shlex.split(node)
            except ValueError as error:
                raise WrongCall(f"The node {node!r} is not a command: {error}. Check its quotes.") from error
        if self.strategy != "ddp":
            raise WrongCall(f'strategy={self.strategy!r} runs on one machine. Leave out nodes, or use "ddp".')
        if self.nnodes not in (1, len(nodes)):
            raise WrongCall(f"nnodes is {self.nnodes}, and nodes names {len(nodes)}. Leave out one of the two.")
        if len(nodes) > 1 and not self.master_addr:
            raise WrongCall(f"Give master_addr, the address at which the others reach the first node: {example}.")
        if self.master_port is not None and not _is_whole(self.master_port, 1, 65535):
            raise WrongCall(f"master_port is a number from 1 to 65535, not {self.master_port!r}.")


def has_a_folder() -> bool:
    try:
        return bool(os.getcwd())
    except FileNotFoundError:
        return False


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_whole(value: Any, least: int, most: float) -> bool:
    return _is_number(value) and isinstance(value, numbers.Integral) and least <= int(value) <= most
