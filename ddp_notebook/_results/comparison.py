"""The result of running one target on a single device, under DP and under DDP."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook import _json
from ddp_notebook._findings import Finding
from ddp_notebook._results.base import Result
from ddp_notebook._results.trial import Trial


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    saved_as = "comparison"

    target: str
    trials: Mapping[str, Trial]
    findings: tuple[Finding, ...] = ()
    _origin: Any = field(default=None, compare=False, metadata=_json.UNSAVED)  # for `reproduce`
