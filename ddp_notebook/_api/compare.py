"""`compare`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook import _display
from ddp_notebook._api.trial import Target, run_trial, warm_up
from ddp_notebook._errors import WrongCall
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.live import Output, Request
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial import Options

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
) -> Comparison:
    """Run `target` on one device, under DP and under DDP, from the same seed and weights, and check spawn.

    It takes the targets and arguments of `trial`; `timeout` and `steps` hold for each run. For a module with its
    batch, it also compares the first step's loss and gradients with those of the single device. Every run starts
    from the same files. `files` says what becomes of the DDP run's, and "auto" undoes them if earlier ones changed.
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
    if nprocs == 1:
        raise WrongCall("With nprocs=1 there is nothing to compare with one device. Give 2 or more.")
    warm_up()
    from ddp_notebook import _compare
    from ddp_notebook._trial import shipping, starts

    call = shipping.make_call(target, args, kwargs)
    origin = shipping.origin_of(call)
    if seed is None:
        options = dataclasses.replace(options, seed=starts.choose(is_script=bool(origin.script), entropy=_ENTROPY))
    with _display.progress(f"Comparing {shipping.title(call.target)}") as say:

        def run(strategy: str, named: Mapping[str, Any], is_repeat: bool) -> Trial:
            chosen = dataclasses.replace(
                options,
                strategy=strategy,
                steps=None if is_repeat else steps,
                files=files if strategy == "ddp" and not is_repeat else "undo",
            )
            trial = run_trial(target, args, named, chosen, _Progress(say, strategy))
            return dataclasses.replace(trial, _origin=origin)

        comparison = _compare.compare(call, run, say)
    return dataclasses.replace(comparison, _origin=origin)


@dataclass(frozen=True)
class _Progress:
    """A view of a trial that only keeps the progress line moving."""

    say: Callable[[str], None]
    strategy: str

    def update(self, snapshot: Trial, output: Sequence[Output]) -> None:
        waiting = next((rank.activity for rank in snapshot.ranks if rank.activity), "")
        self.say(f"{self.strategy}, {waiting}" if waiting else self.strategy)

    def requests(self) -> Sequence[Request]:
        return ()

    def close(self, result: Trial | None) -> None:
        pass
