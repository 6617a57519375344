"""The plain torch with which a reproduction ends, for each kind of result."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ddp_notebook import _diagnose, _frameworks
from ddp_notebook._check.transports import TRANSPORTS, cloud
from ddp_notebook._payload.targets import FILLED_IN, fill_in
from ddp_notebook._protocol import wire
from ddp_notebook._reproduce import effects, slicing, snippets, surroundings, training
from ddp_notebook._reproduce.history import Statement
from ddp_notebook._reproduce.subject import Subject
from ddp_notebook._results.origin import Origin, Words
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial
from ddp_notebook._training import steps

SCRIPT = "repro_ranks.py"
_LEAST_SECONDS = 10


@dataclass(frozen=True)
class Program:
    """A reproduction's code: files to write, then cells to run. The last cell fails."""

    cells: tuple[str, ...]
    files: dict[str, str] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    gpus: int = 0  # that it needs
    seconds: int = 0  # that its ranks are given


def program(
    failed: Report | Trial, origin: Origin, subject: Subject, kept: Sequence[Statement], local_code: str
) -> Program:
    """`local_code` is the text of the user's modules."""
    if isinstance(failed, Report):
        return _for_check(failed, origin, subject, kept)
    if not failed.ranks:  # it could not be shipped
        return Program((*_cells(kept), cloud.ForTrial.source(origin.target, _everything(subject))))
    if failed.strategy == "dp":
        return _for_data_parallel(failed, origin, subject, kept)
    return _for_ranks(failed, origin, subject, kept, local_code)


def transport_of(report: Report) -> str:
    named = (transport for finding in report.findings for transport in finding.transports)
    return next(named, report.trees[0].transport if report.trees else "spawn")


def _for_check(report: Report, origin: Origin, subject: Subject, kept: Sequence[Statement]) -> Program:
    transport = TRANSPORTS[transport_of(report)]
    ending = transport.source(origin.target, _everything(subject))
    return Program((*_cells(kept), ending), caveats=(transport.caveat,) if transport.caveat else ())


def _for_data_parallel(trial: Trial, origin: Origin, subject: Subject, kept: Sequence[Statement]) -> Program:
    count = max(len(trial.ranks), 2)
    files, run = _call(origin, subject)
    if own := _frameworks.ask(lambda framework: framework.source_for_replicas(origin, subject.words)):
        run = own
    elif origin.target.is_a(torch.nn.Module):
        run = snippets.DP_MODULE.format(model=_module(origin, subject), arguments=subject.words.arguments)
    else:
        run = "rank, local_rank, world_size = 0, 0, 1\n" * any(name in run for name in FILLED_IN) + run
    caveat = f"This failure needs {'two' if count == 2 else count} GPUs: with fewer, DataParallel makes no replicas."
    rehearsed = " It was found in a rehearsal on fewer." * trial._is_rehearsed
    return Program((*_cells(kept), snippets.DP_START.format(count=count) + run), files, (caveat + rehearsed,), count)


def _for_ranks(trial: Trial, origin: Origin, subject: Subject, kept: Sequence[Statement], local_code: str) -> Program:
    ranks, on_gpu = len(trial.ranks), trial.device != "cpu"
    files, run = _call(origin, subject)
    device = 'torch.device("cuda", local_rank % torch.cuda.device_count())' if on_gpu else 'torch.device("cpu")'
    if origin.target.is_a(torch.nn.Module):
        own = _frameworks.ask(lambda framework: framework.source_for_ranks(origin, subject.words, ranks, on_gpu))
        words = {"model": _module(origin, subject), "arguments": subject.words.arguments, "steps": steps.STEPS}
        run = snippets.SHARE + (own or snippets.RANK_MODULE.format(**words))
        files[f"{snippets.TRAINING}.py"] = training.source()
    code = "\n\n".join(_cells([_with_ranks(statement, subject, ranks, on_gpu) for statement in kept]))
    kind = next((finding.kind for finding in trial.findings), "")
    hangs = trial.outcome in ("deadlocked", "timed-out", "stopped")
    seconds = max(math.ceil(trial.seconds * 2), _LEAST_SECONDS) if hangs else math.ceil(trial.seconds * 10) + 120
    replay = _diagnose.replay_of(kind)
    watch, verdict = ("", "") if hangs else (replay.before, replay.after)
    text = "".join((code, run, local_code, *files.values()))
    if on_gpu and "init_process_group" in text:  # its choice of GPU and backend may be the fault
        group = snippets.OWN_GROUP_ON_GPUS
    else:
        group = snippets.GROUP.format(backend=wire.backends(trial.backend or "gloo"))
        group += snippets.OWN_GROUP * ("_process_group" in text)
        device += "\ntorch.cuda.set_device(rank_device)" * on_gpu
    script = snippets.RANK.format(
        group=group,
        device=device,
        code=code,
        watch=watch,
        seconds=seconds,
        run=run.rstrip(),
        verdict=verdict,
    )
    cpu_only = "" if on_gpu else ', "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"'
    launch = snippets.TORCHRUN.format(ranks=ranks, script=SCRIPT, cpu_only=cpu_only)
    caveats = []
    if trial.outcome == "finished" and trial.findings and not verdict:
        caveats.append("Plain torch raises nothing for this fault, so the last cell shows only the ranks' output.")
    if any(rank.node for rank in trial.ranks):
        caveats.append("The trial ran on several machines, and this runs all of its ranks on one.")
    gpus = ranks if trial.backend == "nccl" else int(on_gpu)
    caveats += [f"It needs {gpus} GPU{'s' * (gpus > 1)}."] * on_gpu
    caveats += ["It was found on pretend ones."] * (trial.device == "pretend")
    return Program((launch,), files | {SCRIPT: script}, tuple(caveats), gpus, seconds)


def _call(origin: Origin, subject: Subject) -> tuple[dict[str, str], str]:
    """The files and the code that run a function, a cell or a script."""
    if origin.module:  # its files are among the user's modules
        return {}, snippets.MODULE.format(argv=[origin.module, *origin.argv])
    if origin.script:
        name = Path(origin.script).name
        return {name: surroundings.read(Path(origin.script))}, snippets.SCRIPT.format(argv=[name, *origin.argv])
    if subject.cell:
        return {}, subject.cell
    names: Any = {name: name for name in FILLED_IN}
    args, kwargs = fill_in(origin.parameters, tuple(subject.args), subject.kwargs, names)
    callee = ast.unparse(ast.Call(ast.parse(subject.target, mode="eval").body, [], [])).removesuffix("()")
    return {}, f"{callee}({Words(callee, args, kwargs).arguments})"


def _module(origin: Origin, subject: Subject) -> str:
    return subject.target + ".module" * origin.target.is_a(torch.nn.DataParallel)


def _everything(subject: Subject) -> str:
    if subject.cell:
        names = sorted(effects.of(ast.parse(subject.cell)).reads & subject.namespace.keys())
        return f"[{', '.join(names)}]"
    rest = [*subject.args, *subject.kwargs.values()]
    return f"({', '.join([subject.target, *rest])})" if rest else subject.target


def _with_ranks(statement: Statement, subject: Subject, ranks: int, on_gpu: bool) -> Statement:
    """A trial turns a Trainer from the notebook into a DDP one. Under torchrun, its arguments have to say so."""
    if not isinstance(statement.node, (ast.Assign, ast.Expr)) or "Trainer" not in statement.text:
        return statement
    node = ast.parse(statement.text).body[0]
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        built = slicing.resolve(effects.dotted(call.func), subject.namespace)
        framework = _frameworks.of_trainer(built) if isinstance(built, type) else None
        if framework and framework.spread(call, ranks, on_gpu):
            return Statement(statement.cell, ast.unparse(node), node, statement.dropped)
    return statement


def _cells(kept: Sequence[Statement]) -> list[str]:
    """The statements, in the cells that they were typed in."""
    cells: dict[int, str] = {}
    was_block = False
    for statement in kept:
        is_block = isinstance(statement.node, (ast.FunctionDef, ast.ClassDef))
        gap = "\n\n\n" if is_block or was_block else "\n"
        cells[statement.cell] = (
            cells.get(statement.cell, f"# In[{statement.cell}]")
            + (gap if statement.cell in cells else "\n")
            + statement.text
        )
        was_block = is_block
    return list(cells.values())
