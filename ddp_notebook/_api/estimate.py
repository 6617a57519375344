"""`estimate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ddp_notebook import _display
from ddp_notebook._api.trial import Target, warm_up
from ddp_notebook._errors import WrongCall
from ddp_notebook._estimate import hardware
from ddp_notebook._protocol.sizing import STEPS
from ddp_notebook._results.estimate import Estimate
from ddp_notebook._trial import Options

_MOST_RANKS = 2**15
_ENTROPY = 0  # so that an estimate repeats where nothing is seeded


def estimate(
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int = 8,
    nnodes: int = 1,
    gpu: str | float | None = None,
    largest: str | None = None,
    timeout: float | None = None,
) -> Estimate:
    """Measure the GPU memory, traffic and arithmetic of the real model on the real number of GPUs, with none of them.

    The program runs as it is, at full size, for a few steps. Its large tensors have a shape and no content, so a
    laptop will do. It leaves no file and reads no weights.

    Args:
        target: As for `trial`: a function, a Trainer's method, a module with its batch, or a script.
        args: Its arguments, or a script's command line.
        kwargs: Its other arguments by name.
        nprocs: GPUs on each machine.
        nnodes: Machines.
        gpu: A name, such as "T4" or "A100-80GB", or a number of GiB. With None, nothing is held against a limit.
        largest: A keyword of the function or a flag of the script, such as "batch_size". The result is for the
            largest whole value of it that fits.
        timeout: Seconds for each run.
    """
    nprocs = 8 if nprocs is None else nprocs
    options = Options(nprocs=nprocs, nnodes=nnodes, device="pretend", timeout=timeout, watch=False, steps=STEPS)
    model = (found := hardware.find(gpu)) and found.as_one_of(nprocs * nnodes)
    if nprocs * nnodes > _MOST_RANKS:
        raise WrongCall(
            f"An estimate takes up to {_MOST_RANKS:,} ranks, and nprocs times nnodes is {nprocs * nnodes:,}."
        )
    if largest is not None and model is None:
        raise WrongCall('largest needs a limit to fit in. Give gpu too, as in gpu="A100-80GB" or gpu=24.')
    warm_up()
    from ddp_notebook._estimate import judging, runs
    from ddp_notebook._estimate import largest as searching
    from ddp_notebook._trial import calls, starts

    call, origin = calls.make(target, args, kwargs)
    knob = None if largest is None else searching.knob(call, largest)
    seed = starts.choose(is_script=bool(origin.script), entropy=_ENTROPY)
    options = dataclasses.replace(options, nprocs=int(nprocs), nnodes=int(nnodes), seed=seed)
    stops: list[bool] = []
    with _display.progress(f"Estimating {call.title}") as say:

        def once(value: int | None = None) -> Estimate:
            sized, label = (knob.turned_to(value), f"{knob.name}={value:,}, ") if knob and value else (call, "")
            done = runs.measure(sized, options, model, lambda text: say(label + text))
            stops.append(done.is_stopped)
            return judging.judge(done, options, model)

        result = searching.search(knob, once, lambda: any(stops)) if knob else once()
    if any(stops):
        _display.note_stop()
    return dataclasses.replace(result, _origin=origin)
