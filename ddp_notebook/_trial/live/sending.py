"""Gives live ranks a cell, with what has changed in the notebook since their last."""

import dataclasses
import functools
import mmap
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import msgspec

from ddp_notebook._code import cells as syntax
from ddp_notebook._findings import Finding
from ddp_notebook._payload import code
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._payload.reuse import OnRank
from ddp_notebook._payload.targets import Call, Cell
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.cells import CellCommand, VariableChanges
from ddp_notebook._protocol.wire import Command, Frame, Kind
from ddp_notebook._trial import cells, shipping
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.live.variables import Namespace, RankVariables


@dataclass(frozen=True)
class TypedCell:
    source: str
    name: str
    magic: str  # its first line, if it had one
    notebook: Namespace

    @functools.cached_property
    def target(self) -> Cell:
        """Raises for what is not Python."""
        return cells.cell_target(self.source, self.notebook.variables, self.name, self.magic)


@dataclass(frozen=True)
class PackedVariables:
    call: Call
    packed: Packed
    content: memoryview
    first_token: int
    number: int  # of the file that it is kept in, beside the ranks


@dataclass(frozen=True)
class Delivery:
    command: CellCommand
    payload: PackedVariables | None = None
    notes: tuple[str, ...] = ()


_Made = list[tuple[tuple[VariableChanges, OnRank], PackedVariables | list[Finding]]]


class Packer:
    def __init__(self, ranks: Sequence[RankVariables]) -> None:
        self._ranks, self._tokens = ranks, 0
        self._seen: set[tuple[int, tuple[int, ...]]] = set()

    def pack(self, cell: TypedCell, chosen: tuple[int, ...]) -> dict[int, Delivery] | list[Finding]:
        """By rank. Ranks that have and lack the same share a payload."""
        command = CellCommand(cell.name, f"{cell.magic}\n" * bool(cell.magic) + cell.source, bool(cell.magic))
        if (key := (hash(cell.source), chosen)) not in self._seen:
            codes = cell.target.statements, cell.target.last_expression
            packages = [each.__name__ for each in cell.target.variables.values() if type(each) is types.ModuleType]
            submodules = code.submodules_named(packages, (*codes, *(c for each in codes for c in code.nested(each))))
            command = dataclasses.replace(command, submodules=tuple(submodules))
            for rank in chosen:
                self._ranks[rank].watch(name for each in codes for name in code.globals_read_later(each))
        made: _Made = []
        deliveries = {}
        for rank in chosen:
            if isinstance(delivery := self._delivery(cell, command, rank, made), list):
                return delivery
            deliveries[rank] = delivery
        self._seen.add(key)
        return deliveries

    def _delivery(self, cell: TypedCell, command: CellCommand, rank: int, made: _Made) -> Delivery | list[Finding]:
        variables, notebook, wanted = self._ranks[rank], cell.notebook, syntax.names(cell.source).wanted
        notes: tuple[str, ...] = ()
        while sent := (*(changes := variables.changes(notebook, wanted)).bound, *changes.updated):
            on_rank = variables.on_rank(notebook)
            payload = next((each for key, each in made if key == (changes, on_rank)), None)
            if payload is None:
                payload = self._payload(cell, sent, on_rank, len(made))
                made.append(((changes, on_rank), payload))
            if isinstance(payload, list):
                # The cell can do without what it does not name, and with the rank's own.
                spare = (name for name in sent if name not in wanted or name in variables.own)
                unfit = [name for name in spare if isinstance(self._payload(cell, [name], on_rank), list)]
                if not unfit:
                    return payload
                variables.settle(unfit, notebook)
                notes += (f"The notebook's new {', '.join(unfit)} cannot be pickled, so the ranks did not get it.",)
                continue
            # The functions in it may read variables that the rank has, and that the notebook has changed.
            variables.watch(on_rank.names.intersection(payload.packed.contents.names_read))
            if variables.changes(notebook, wanted) == changes:
                command = dataclasses.replace(
                    command,
                    changes=changes,
                    payload=f"variables-{payload.number}",
                    first_token=payload.first_token,
                    cells=payload.packed.contents.cells,
                )
                return Delivery(command, payload, (*notes, *filter(None, [payload.packed.note])))
        return Delivery(dataclasses.replace(command, changes=changes), None, notes)

    def _payload(
        self, cell: TypedCell, names: Collection[str], on_rank: OnRank, number: int = 0
    ) -> PackedVariables | list[Finding]:
        call = Call(dataclasses.replace(cell.target, variables={name: on_rank.notebook[name] for name in names}))
        with shipping.packed(call, distributed=True, on_rank=on_rank) as packed:
            if isinstance(packed, list):
                return packed
            content = memoryview(mmap.mmap(packed.file.fileno(), 0, access=mmap.ACCESS_READ))
        self._tokens += len(packed.tracked)
        return PackedVariables(call, packed, content, self._tokens - len(packed.tracked), number)


def send(deliveries: Mapping[int, Delivery], links: Sequence[Link]) -> None:
    for link in links:
        sent: set[int] = set()
        for rank in filter(deliveries.__contains__, link.ranks):
            if (payload := deliveries[rank].payload) and payload.number not in sent:
                sent.add(payload.number)
                link.send(Frame(Kind.VARIABLES, payload.number, cast(bytes, payload.content)))
            command = Command("cell", msgspec.json.encode(deliveries[rank].command).decode())
            link.send(Frame(Kind.COMMAND, rank, wire.dumps(command)))
