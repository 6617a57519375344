"""The call that produced a result, kept beside it in memory so that it can be reproduced."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Origin:
    target: Any  # the checked object, or what a trial ran; a `Path` for a script
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""  # what the user gave a magic; empty when they called the function
    form: Literal["expression", "call", "cell", "script"] = "expression"
    cell: int | None = None  # the execution count of the cell that made the call
