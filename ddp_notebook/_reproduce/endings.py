"""The plain torch with which a reproduction ends, for each kind of result."""

import ast
from collections.abc import Sequence

import torch

from ddp_notebook import _frameworks
from ddp_notebook._check.transports import TRANSPORTS, cloud
from ddp_notebook._payload.targets import FILLED_IN
from ddp_notebook._reproduce import effects, snippets
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._reproduce.program import Program, as_cells, call_of, module_of
from ddp_notebook._reproduce.ranks import RanksProgram
from ddp_notebook._reproduce.subject import Subject
from ddp_notebook._results.origin import Origin
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial


def program(
    failed: Report | Trial, origin: Origin, subject: Subject, kept: Sequence[Statement], local_code: str
) -> Program:
    """`local_code` is the text of the user's modules."""
    if isinstance(failed, Report):
        return _for_check(failed, origin, subject, kept)
    if not failed.ranks:  # it could not be shipped
        return Program((*as_cells(kept), cloud.ForTrial.source(origin.target, _everything(subject))))
    if failed.strategy == "dp":
        return _for_data_parallel(failed, origin, subject, kept)
    return RanksProgram(failed, origin, subject, kept, local_code).program()


def transport_of(report: Report) -> str:
    named = (transport for finding in report.findings for transport in finding.transports)
    return next(named, report.trees[0].transport if report.trees else "spawn")


def _for_check(report: Report, origin: Origin, subject: Subject, kept: Sequence[Statement]) -> Program:
    transport = TRANSPORTS[transport_of(report)]
    ending = subject.cell or transport.source(origin.target, _everything(subject))
    return Program((*as_cells(kept), ending), caveats=(transport.caveat,) if transport.caveat else ())


def _for_data_parallel(trial: Trial, origin: Origin, subject: Subject, kept: Sequence[Statement]) -> Program:
    count = max(len(trial.ranks), 2)
    files, run = call_of(origin, subject)
    if own := _frameworks.ask(lambda framework: framework.source_for_replicas(origin, subject.words)):
        run = own
    elif origin.target.is_a(torch.nn.Module):
        run = snippets.DP_MODULE.format(model=module_of(origin, subject), arguments=subject.words.arguments)
    else:
        run = "rank, local_rank, world_size = 0, 0, 1\n" * any(name in run for name in FILLED_IN) + run
    caveat = f"This failure needs {'two' if count == 2 else count} GPUs: with fewer, DataParallel makes no replicas."
    rehearsed = " It was found in a rehearsal on fewer." * trial._is_rehearsed
    return Program((*as_cells(kept), snippets.DP_START.format(count=count) + run), files, (caveat + rehearsed,), count)


def _everything(subject: Subject) -> str:
    if subject.cell:
        names = sorted(effects.of(ast.parse(subject.cell)).reads & subject.namespace.keys())
        return f"[{', '.join(names)}]"
    rest = [*subject.args, *subject.kwargs.values()]
    return f"({', '.join([subject.target, *rest])})" if rest else subject.target
