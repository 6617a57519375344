"""What the ranks of one collective must agree on, beside its operation and its shape."""

import functools
from dataclasses import dataclass

from ddp_notebook._findings import spans
from ddp_notebook._json import Malformed, Textual
from ddp_notebook._protocol.channels import read_spans


@dataclass(frozen=True)
class Terms(Textual):
    dtypes: tuple[str, ...] = ()  # sorted
    elements: int | None = None  # None where ranks may rightly differ in them
    root: int | None = None
    reduction: str = ""  # as in SUM
    members: tuple[int, ...] = ()  # of a group that is being made

    @functools.cached_property
    def text(self) -> str:
        elements = "" if self.elements is None else f"{self.elements} elements"
        root = "" if self.root is None else f"root {self.root}"
        return ", ".join(filter(None, (*self.dtypes, elements, root, self.reduction, spans(self.members))))

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def from_text(cls, text: str) -> "Terms":
        if text[:1].isdigit() and "elements" not in text:
            return cls(members=read_spans(text))
        dtypes, elements, root, reduction = [], None, None, ""
        for term in text.split(", ") if text else ():
            match term.split():
                case [number, "elements"] if number.isdecimal():
                    elements = int(number)
                case ["root", number] if number.isdecimal():
                    root = int(number)
                case [word] if word.isupper():
                    reduction = word
                case [word]:
                    dtypes.append(word)
                case _:
                    raise Malformed(f"holds {term!r}, which is no term of a collective")
        return cls(tuple(dtypes), elements, root, reduction)
