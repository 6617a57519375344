"""Which blocks each kind of result is made of."""

from ddp_notebook._display import reports, trials
from ddp_notebook._display.blocks import Block, Findings, Table
from ddp_notebook._results.base import Result
from ddp_notebook._results.environment import Environment
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial


def outline(result: Result) -> list[Block]:
    match result:
        case Report():
            return [reports.headline(result), *reports.details(result)]
        case Trial():
            return [*trials.summary(result), *trials.log_endings(result)]
        case Environment():
            return [Table(["", ""], result.rows), Findings(result.findings)]
    return [Findings(result.findings)]
