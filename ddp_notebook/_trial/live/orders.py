"""Gives live ranks a cell, with the notebook's variables that they lack."""

import dataclasses
import mmap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ddp_notebook._code import cells as syntax
from ddp_notebook._findings import Finding
from ddp_notebook._payload.lending import Terms
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._payload.targets import Call
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.cells import Order
from ddp_notebook._protocol.wire import Command, Frame, Kind
from ddp_notebook._trial import cells, shipping
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.live.holdings import Holdings


@dataclass(frozen=True)
class Typed:
    source: str
    name: str
    magic: str  # its first line, if it had one
    chosen: tuple[int, ...]

    @property
    def text(self) -> str:
        return f"{self.magic}\n{self.source}" if self.magic else self.source


@dataclass(frozen=True)
class Parcel:
    call: Call
    packed: Packed
    content: memoryview
    first_token: int
    notes: tuple[str, ...] = ()


class Packer:
    def __init__(self, holdings: Sequence[Holdings]) -> None:
        self._holdings, self._tokens = holdings, 0
        self._seen: set[int] = set()

    def pack(self, typed: Typed, notebook: dict[str, Any]) -> dict[int, Parcel] | list[Finding]:
        """By rank. Ranks that have and lack the same share one."""
        is_new = hash(typed.source) not in self._seen
        if is_new:
            cells.cell_target(typed.source, {}, typed.name, typed.magic)  # raises for what is not Python
        wanted = syntax.names(typed.source).wanted
        groups: list[tuple[frozenset[str], Terms, list[int]]] = []
        for rank in typed.chosen:
            if lacking := self._holdings[rank].lacks(notebook, wanted, is_new=is_new):
                terms = self._holdings[rank].terms(notebook)
                alike = (
                    r
                    for names, t, r in groups
                    if (names, t.withheld, t.tokens) == (lacking, terms.withheld, terms.tokens)
                )
                if (ranks := next(alike, None)) is None:
                    groups.append((lacking, terms, ranks := []))
                ranks.append(rank)
        parcels: dict[int, Parcel] = {}
        for lacking, terms, ranks in groups:
            made = self._parcel(typed, lacking, terms)
            if isinstance(made, list) and (unread := lacking - wanted):
                unfit = sorted(name for name in unread if isinstance(self._parcel(typed, {name}, terms), list))
                for rank in ranks:
                    self._holdings[rank].give_up_on(unfit, notebook)
                if not isinstance(made := self._parcel(typed, lacking.difference(unfit), terms), list):
                    note = f"The notebook's new {', '.join(unfit)} cannot be pickled, so the ranks did not get it."
                    made = dataclasses.replace(made, notes=(*made.notes, note))
            if isinstance(made, list):
                return made
            parcels |= dict.fromkeys(ranks, made)
        self._seen.add(hash(typed.source))
        return parcels

    def _parcel(self, typed: Typed, names: Collection[str], terms: Terms) -> Parcel | list[Finding]:
        cell = cells.cell_target(typed.source, terms.notebook, typed.name, typed.magic)
        call = Call(dataclasses.replace(cell, variables={n: terms.notebook[n] for n in sorted(names)}))
        with shipping.packed(call, distributed=True, terms=terms) as packed:
            if isinstance(packed, list):
                return packed
            content = memoryview(mmap.mmap(packed.file.fileno(), 0, access=mmap.ACCESS_READ))
        self._tokens += len(packed.lent)
        return Parcel(call, packed, content, self._tokens - len(packed.lent), (packed.note,) * bool(packed.note))


def send(order: Order, chosen: Collection[int], parcels: dict[int, Parcel], links: Sequence[Link]) -> None:
    plain = wire.dumps(Command("cell", wire.dumps(order).decode()))
    for link in links:
        sent: set[int] = set()
        for rank in (rank for rank in link.ranks if rank in chosen):
            if (own := parcels.get(rank)) is None:
                link.send(Frame(Kind.COMMAND, rank, plain))
                continue
            first = next(each for each, other in parcels.items() if other is own)
            if first not in sent:
                sent.add(first)
                link.send(Frame(Kind.PARCEL, first, cast(bytes, own.content)))
            files = own.packed.contents.cells
            full = dataclasses.replace(order, parcel=f"parcel-{first}", first_token=own.first_token, cells=files)
            link.send(Frame(Kind.COMMAND, rank, wire.dumps(Command("cell", wire.dumps(full).decode()))))
