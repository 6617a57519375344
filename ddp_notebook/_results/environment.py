"""The result of `environment`."""

from dataclasses import dataclass

from ddp_notebook._findings import Finding
from ddp_notebook._results.base import Result


@dataclass(frozen=True, repr=False)
class Environment(Result):
    saved_as = "environment"

    rows: tuple[tuple[str, str], ...]
    findings: tuple[Finding, ...] = ()
