"""`trial`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ddp_notebook import _display
from ddp_notebook._results.live import View
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial import Options, template

if TYPE_CHECKING:
    from ddp_notebook._payload.targets import Cell

Target = Callable[..., Any] | str | os.PathLike[str]


def trial(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    strategy: str = "ddp",
    nprocs: int | None = None,
    nnodes: int = 1,
    device: str = "auto",
    timeout: float | None = None,
    watch: bool = True,
    profile: bool = False,
    pdb: bool = False,
    nodes: Sequence[str] | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    python: str | None = None,
    steps: int | None = None,
    steps_only: bool = False,
    seed: int | str | None = None,
    files: str = "auto",
    ignore: Sequence[str] = (),
) -> Trial:
    """Run `target` on several ranks, show their logs live, and say which rank and line is at fault.

    Ranks get copies, so the notebook's objects stay as they are. A fault in the target is a finding
    of the result; only a wrong call raises, with a ValueError.

    Args:
        target: A function, whose `rank`, `local_rank` and `world_size` parameters are filled in; a
            Trainer's method, such as `trainer.fit`; a module, with its batch in `args`; a script's path; or
            "-m package.module".
        args: Its other arguments, or a script's command line.
        kwargs: Its other arguments by name.
        strategy: "ddp", "dp" or "single".
        nprocs: Ranks on each node. The default is the number of GPUs, and 2 with fewer than two.
        nnodes: How many machines this one plays, each with `nprocs` ranks and GPUs of its own.
        device: "auto", "cpu", "cuda", or "pretend" for code that will not start unless it sees GPUs.
        timeout: Seconds from when the ranks start, after which every rank's stack is reported.
        watch: False turns off the probes that explain hangs and silent faults.
        profile: Profile each rank's first steps; see `Trial.save_trace`.
        pdb: Open pdb where a rank raises.
        nodes: A command prefix for each machine, such as "ssh gpu1".
        master_addr: The address at which the nodes reach the first of them.
        master_port: The port of torchrun's store there. The default is a free one.
        python: The interpreter on the nodes. The default is the first of this one's path, `python3`
            and `python` that has the package.
        steps: A smoke test: the epoch ends within this many optimizer steps, and the target goes on to evaluate and
            save. It is ended well before its next step, and the files that it wrote are put back.
        steps_only: With `steps`, leave the epoch whole, and stop at the last step.
        seed: A number that seeds torch, NumPy and `random` alike on every rank, or an earlier trial's `seed`. By
            default, what you have seeded starts from your state, and the rest differs between ranks.
        files: "keep" leaves what the ranks write, and "undo" takes it back. "auto" keeps it, except under `steps`,
            and when a Trainer from the notebook changed or removed earlier files.
        ignore: Kinds of finding to leave out, such as "same-randomness", for what you do on purpose.
    """
    options = Options(
        strategy,
        nprocs,
        device,
        timeout,
        watch,
        profile,
        pdb,
        nodes,
        master_addr,
        master_port,
        python,
        steps,
        seed,
        files,
        ignore,
        steps_only=steps_only,
        nnodes=nnodes,
    )
    return _run(target, args, kwargs, options, _display.live_view)


def run_trial(
    target: Target, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options, view: View | None
) -> Trial:
    """`trial` with a display of the caller's choosing, which it closes."""
    return _run(target, args, kwargs, options, lambda _: view)


def cell_target(source: str, namespace: dict[str, Any]) -> "Cell":
    from ddp_notebook._trial import cells

    return cells.cell_target(source, namespace)


def warm_up() -> None:
    if hasattr(os, "fork"):
        template.warm_up()


def _run(
    target: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    open_view: Callable[[str], View | None],
) -> Trial:
    if not options.nodes:
        warm_up()  # first, so that the template and this process import torch side by side
    from ddp_notebook._trial import calls, run

    call, origin = calls.make(target, args, kwargs)
    origin = dataclasses.replace(origin, steps=options.steps)
    view, result = open_view(call.title), None
    try:
        result = dataclasses.replace(run.run(call, options, view), _origin=origin)
        if result._is_interrupted:
            _display.note_stop()
        return result
    finally:
        if view is not None:
            view.close(result)
