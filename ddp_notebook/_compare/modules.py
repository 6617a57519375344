"""Holds a module on its batch, which is a loop of one step, against the same on one device.

A cause counts as expected only if it accounts for the whole difference. So the step is measured again with dropout and
BatchNorm switched off, and what remains must be a weighting of the shares' own gradients.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch

from ddp_notebook._compare import causes, divergence
from ddp_notebook._compare.causes import Cause
from ddp_notebook._compare.divergence import Divergence, Ranks
from ddp_notebook._compare.runs import MeasuredRun, Runs
from ddp_notebook._compare.verdicts import Parity, not_compared
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.measures import Loss, Measure, MeasuredStep
from ddp_notebook._results.comparison import Difference
from ddp_notebook._training import batches
from ddp_notebook._training.steps import Batch

_NO_CAUSE = "the cause could not be measured"
_UNDECIDED = Finding(
    "undecided",
    "warning",
    f"the first step differs from the single device's, and {_NO_CAUSE}.",
    "Compare in eval mode.",
)


class MeasuredModule:
    def __init__(self, runs: Runs, new_folder: Callable[[], str], batch: Batch) -> None:
        self._runs, self._new_folder, self._batch = runs, new_folder, batch
        self.run, self._again = functools.cache(self._run), functools.cache(self._run_again)

    def parity(self, strategy: str) -> Parity:
        one, other = _first_step(self.run("single")), _first_step(self.run(strategy))
        loss = divergence.loss(other) if other else None
        runs = self.run("single"), self.run(strategy)
        if strategy != "single" and not (one and other) and all(run.trial.ok for run in runs):
            why = next((run.remarks["cut"] for run in runs if "cut" in run.remarks), "no loss was measured")
            return not_compared(f"The numbers were not compared with the single device's, since {why}.")
        if strategy == "single" or not (one and other and self.run(strategy).trial.ok):
            return Parity(notes=("The numbers were not compared, since a run failed.",), loss=loss)
        if not (found := divergence.in_one_step(one, other)):
            return dataclasses.replace(_of_statistics(one, other), loss=loss)
        told = f"{len(found.distances)} of {len(one[0].gradients)} differ"
        parity = Parity(1, Difference(1, found.quantity), (_UNDECIDED,), _NO_CAUSE, told, loss=loss)
        single = self._again("single")
        if not (one := _first_step(single)) or not (other := _first_step(self._again(strategy))):
            return parity
        expected = [causes.EXPECTED[name] for name in single.switched_off]
        if (rest := divergence.in_one_step(one, other)) or not expected:
            rest, cause = self._cause(rest, strategy) if rest else (found, causes.unknown(found))
            if cause is None:
                return parity
            if not cause.is_expected:
                finding = _finding(rest, cause, single.switched_off)
                return dataclasses.replace(parity, findings=(finding,), reason=cause.name)
            expected.append(cause)
        names, reasons, fixes, _ = zip(*expected, strict=True)
        finding = _finding(found, Cause("", "\n".join(reasons), " ".join(fixes), is_expected=True), [])
        return dataclasses.replace(parity, findings=(finding,), reason=f"expected from {' and '.join(names)}")

    def _run(self, strategy: str) -> MeasuredRun:
        measure = Measure(self._new_folder(), "ranks", keeps_noise=False)
        return MeasuredRun(self._runs.measured(measure, None, strategy), measure)

    def _run_again(self, strategy: str, sizes: tuple[int, ...] = (), index: int = 0) -> MeasuredRun:
        """With the `sizes` of the batch's shares, on one of those."""
        measure = Measure(self._new_folder(), "ranks", switches_off=("dropout", "BatchNorm"), keeps_noise=False)
        with torch.no_grad():
            batch = batches.share(self._batch, list(sizes), index) if sizes else None
        return MeasuredRun(self._runs.measured(measure, 1, strategy, batch), measure)

    def _cause(self, found: Divergence, strategy: str) -> tuple[Divergence, Cause | None]:
        """Also the difference as the shares show it, since DataParallel's replicas are not measured apart."""
        if found.one[0].draws:
            return found, causes.EXPECTED["random numbers"]
        divide = batches.chunk_shares if strategy == "dp" else batches.even_shares
        rows = batches.count_rows(self._batch)
        sizes = tuple(divide(rows, len(self.run(strategy).trial.ranks))) if rows else ()
        shares = [step for index in range(len(sizes)) for step in _first_step(self._again("single", sizes, index))]

        def is_their_sum(step: Ranks, weights: list[float]) -> bool:
            return not divergence.in_one_step(step, [divergence.weighted(shares, weights)])

        if len(shares) < len(sizes):
            return found, None
        if not shares or not is_their_sum(found.other, [1 / len(sizes)] * len(sizes)):
            # It did not even average its shares. With no backward pass, draws that would explain that are not seen.
            return found, causes.unknown(found) if found.distances else None
        if is_their_sum(found.one, [1.0] * len(sizes)):
            return found, causes.EXPECTED["a summed loss"]
        for weights in ([size / rows for size in sizes], divergence.best_weights(found.one[0], shares)):
            if min(weights) >= -1e-3 and abs(sum(weights) - 1) < 1e-2 and is_their_sum(found.one, weights):
                return found, causes.EXPECTED["uneven shards"]
        found = dataclasses.replace(found, other=shares)
        # Our loss is a mean, which may agree where the outputs do not.
        return found, causes.of_layers(dataclasses.replace(found, quantity="loss")) or causes.unknown(found)


def _of_statistics(one: Ranks, other: Ranks) -> Parity:
    """The gradients may agree, so that only its buffers show that BatchNorm saw one share."""
    apart = divergence.distances(one[0].buffers, other[0].buffers, floor=1e-3)
    within = divergence.tolerance(one[0])
    if not (norms := {name: gap for name, gap in apart.items() if gap > within and name.endswith("running_mean")}):
        return Parity(1)
    finding = _finding(Divergence("weights", one, other, norms), causes.EXPECTED["BatchNorm"], [])
    return Parity(1, Difference(1, "weights"), (dataclasses.replace(finding, paths=()),), "expected from BatchNorm")


def _first_step(run: MeasuredRun) -> Ranks:
    """Empty if it failed. A module with nothing to train takes no step, and has only its loss."""
    if run.trial.outcome != "finished":
        return ()
    values = [rank.value for rank in run.trial.ranks if isinstance(rank.value, dict)]
    losses = [[Loss(loss)] for value in values for loss in value["metrics"]["losses"][:1]]
    steps = next(run.steps(), [MeasuredStep(1) for _ in losses if "cut" not in run.remarks])
    return [dataclasses.replace(step, losses=own) for step, own in zip(steps, losses, strict=False)]


def _finding(found: Divergence, cause: Cause, without: list[str]) -> Finding:
    opening = f"the {causes.WHAT[found.quantity]} from the single device's" + ", as expected" * cause.is_expected
    finding = causes.finding(found, cause, opening, without=without)
    paths = tuple(f"model.get_parameter({name!r})" for name in found.distances)
    return dataclasses.replace(finding, paths=paths, locations=())
