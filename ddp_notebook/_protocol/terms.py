"""What the ranks of one collective must agree on, beside its operation and its shape."""

import msgspec

from ddp_notebook._findings import spans


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    dtypes: tuple[str, ...] = ()  # sorted
    elements: int | None = None  # None where ranks may rightly differ in them
    root: int | None = None
    reduction: str = ""  # as in SUM
    members: tuple[int, ...] = ()  # of a group that is being made
    parameters: int = 0  # a checksum of the names of those whose gradients FSDP packs into it

    @property
    def text(self) -> str:
        elements = "" if self.elements is None else f"{self.elements} elements"
        root = "" if self.root is None else f"root {self.root}"
        return ", ".join(filter(None, (*self.dtypes, elements, root, self.reduction, spans(self.members))))
