"""`compare`."""

import dataclasses
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ddp_notebook import _display
from ddp_notebook._api.trial import Target, run_trial, warm_up
from ddp_notebook._errors import WrongCall
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial import Options

if TYPE_CHECKING:
    from ddp_notebook._training.steps import Batch

_ENTROPY = 0  # so that a comparison repeats where nothing is seeded


def compare(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | None = None,
    device: str = "auto",
    timeout: float | None = None,
    steps: int | None = None,
    seed: int | str | None = None,
    files: str = "auto",
    ignore: Sequence[str] = (),
    resume_at: int | None = None,
    resume_args: Sequence[Any] | Mapping[str, Any] | None = None,
    resume_nprocs: int | None = None,
) -> Comparison:
    """Run `target` on one device, under DP and under DDP, from the same seed and weights, and check spawn.

    It takes the targets and arguments of `trial`; `timeout` and `steps` hold for each run. It holds the loss,
    gradients, learning rate and weights of each DDP step against those of one process that is given the ranks' batches
    together. For a module with its batch, it does so for the first step, and for DP too. Every run starts from the same
    files. `files` says what becomes of the DDP run's, and "auto" undoes them if earlier ones changed.

    With `resume_at`, it instead starts the target again on the files that it has saved at or after that step, and holds
    that run against the unbroken one. Both put their files back. `resume_args` are added to the second run's arguments:
    a list, or for a function also a dict of keywords. Without them, a Lightning or Hugging Face Trainer is told to save
    and to resume. `resume_nprocs` resumes on another number of ranks, where only loading and stepping are judged.
    """
    options = Options(
        nprocs=nprocs,
        device=device,
        timeout=timeout,
        steps=steps,
        seed=seed,
        files=files,
        ignore=ignore,
        is_compared=True,
    )
    if resume_at is not None and not (type(resume_at) is int and 0 < resume_at < (steps or math.inf)):
        raise WrongCall(f"resume_at is a step from 1, and below steps, not {resume_at!r}. Try resume_at=3, steps=6.")
    if resume_at is None and (resume_args is not None or resume_nprocs is not None):
        raise WrongCall("resume_args and resume_nprocs are for a resumed run. Give resume_at (--resume-at) too.")
    if resume_nprocs is not None and not (type(resume_nprocs) is int and resume_nprocs > 0):
        raise WrongCall(f"resume_nprocs is a number of ranks, 1 or more, not {resume_nprocs!r}. Try resume_nprocs=4.")
    if nprocs == 1 and resume_at is None:
        raise WrongCall("With nprocs=1 there is nothing to compare with one device. Give 2 or more.")
    warm_up()
    from ddp_notebook import _compare
    from ddp_notebook._trial import calls, starts

    call, origin = calls.make(target, args, kwargs)
    resumed = _with_added((tuple(args), call.kwargs), resume_args, is_script=bool(origin.script))
    resumed_origin = origin if resume_args is None else calls.make(target, *resumed)[1]
    origin = dataclasses.replace(origin, steps=steps)
    again = dataclasses.replace(options, nprocs=resume_nprocs or nprocs)
    if seed is None:  # a job that starts again draws other numbers, where nothing is seeded
        options = dataclasses.replace(options, seed=starts.choose(is_script=bool(origin.script), entropy=_ENTROPY))
        again = dataclasses.replace(again, seed=starts.choose(is_script=bool(origin.script), entropy=_ENTROPY + 1))
    with _display.series(call.title) as series:
        runs = _ShownRuns(target, (tuple(args), call.kwargs), options, origin, series, resumed, again)
        if resume_at is None:
            comparison = _compare.compare(call, runs, series.say, options.ignore)
        else:
            comparison, step, is_own = _compare.compare_resumed(
                call, runs, resume_at, steps, options.ignore, breaks_trainers=resume_args is None
            )
            origin = dataclasses.replace(origin, resume_at=step, resumed=resumed_origin if is_own else None)
    return dataclasses.replace(comparison, _origin=origin)


def _with_added(given: "Batch", added: object, *, is_script: bool) -> "Batch":
    args, kwargs = given
    if isinstance(added, str) and is_script:
        try:
            added = shlex.split(added)
        except ValueError as error:
            raise WrongCall(f"Cannot read resume_args={added!r}: {str(error).lower()}.") from error
    if added is None or isinstance(added, (list, tuple)):
        return (*args, *(added or ())), kwargs
    if isinstance(added, Mapping) and not is_script:
        return args, {**kwargs, **added}
    example = '["--resume", "last.pt"]' if is_script else '{"resume": True}, or a list'
    raise WrongCall(f"resume_args are added to the arguments, and cannot be {added!r}. Try resume_args={example}.")


@dataclass
class _ShownRuns:
    target: Target
    batch: "Batch"  # its arguments
    options: Options
    origin: object
    series: _display.Series
    resumed: "Batch"  # the arguments of a resumed run
    resumed_options: Options
    device: str = ""  # of the first measured run, which may have asked for pretend GPUs

    @property
    def undoes(self) -> bool:
        return self.options.files == "undo" or (self.options.files == "auto" and self.options.steps is not None)

    def plain(self, strategy: str) -> Trial:
        files = self.options.files if strategy == "ddp" else "undo"
        return self._run(strategy, self.batch, strategy=strategy, files=files)

    def measured(
        self, measure: Measure, steps: int | None = None, strategy: str = "ddp", batch: "Batch | None" = None
    ) -> Trial:
        changes: dict[str, Any] = {"measure": measure, "files": "undo", "steps": steps or self.options.steps}
        if measure.ranks:
            changes |= {"nprocs": 1, "watch": False, "device": self.device or self.options.device}
        if measure.role == "resumed":
            changes |= {"nprocs": self.resumed_options.nprocs, "seed": self.resumed_options.seed}
            changes |= {"device": "pretend"} if self.device == "pretend" else {}
            batch = self.resumed
        label = "one process" if measure.ranks else strategy if measure.role == "ranks" else measure.role
        trial = self._run(label, batch or self.batch, strategy=strategy, **changes)
        self.device = self.device or trial.device
        return trial

    def _run(self, label: str, batch: "Batch", **changes: Any) -> Trial:
        options = dataclasses.replace(self.options, **changes)
        trial = run_trial(self.target, *batch, options, self.series.of(label))
        return dataclasses.replace(trial, _origin=self.origin)
