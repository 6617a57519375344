"""The result of `environment`."""

import re
from dataclasses import dataclass

from ddp_notebook._findings import Finding
from ddp_notebook._results.base import Result


@dataclass(frozen=True, repr=False)
class Environment(Result):
    """Versions, devices, limits and settings as `rows`, and warnings about them as `findings`."""

    saved_as = "environment"

    rows: tuple[tuple[str, str], ...]
    findings: tuple[Finding, ...] = ()

    def markdown(self) -> str:
        """The table and the warnings, to paste into a bug report."""
        lines = [
            "| Setting | Value |",
            "|---|---|",
            *(f"| {as_markdown(name)} | {as_markdown(value)} |" for name, value in self.rows),
        ]
        warnings = [f"- Warning: {as_markdown(f'{finding.message} {finding.fix}')}" for finding in self.findings]
        return "\n".join([*lines, *([""] if warnings else []), *warnings, ""])


def as_markdown(text: str) -> str:
    """One line that Markdown shows as it stands. An underscore inside a word is no markup, so it stays readable."""
    return re.sub(r"[\\`*\[\]<>|&~$@#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))
