"""Which blocks each kind of result is made of."""

from ddp_notebook._display import collectives, comparisons, estimates, reports, stacks, steps, trials
from ddp_notebook._display.blocks import Block, Findings, Section, Table, Verbatim
from ddp_notebook._results.base import Result
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.environment import Environment
from ddp_notebook._results.estimate import Estimate
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial


def outline(result: Result) -> list[Block]:
    match result:
        case Report():
            return [reports.headline(result), *reports.details(result)]
        case Trial():
            return [*trials.summary(result), *panels(result), *trials.log_endings(result)]
        case Comparison():
            return comparisons.outline(result)
        case Estimate():
            return estimates.outline(result)
        case Environment():
            to_paste = Section("As Markdown, to paste into a bug report", [Verbatim("", result.markdown().rstrip())])
            return [Table(["", ""], result.rows), Findings(result.findings), to_paste]
    raise TypeError(f"{type(result).__name__} has no outline")


def panels(trial: Trial) -> list[Section]:
    drawers = (collectives.section, stacks.section, steps.section, trials.profiles)
    return [section for draw in drawers if (section := draw(trial))]
