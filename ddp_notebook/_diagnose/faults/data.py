"""`duplicate-data` and `stale-shuffle`: training loaders that give ranks, or epochs, the same thing."""

import dataclasses
import itertools
import math
from collections.abc import Mapping

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry
from ddp_notebook._diagnose.faults.feeding import SEED_APART, Feeding, inherited_seed
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, Location, name_ranks
from ddp_notebook._protocol.channels import CallId
from ddp_notebook._protocol.events import Event

Pair = tuple[tuple[int, int], tuple[int, int]]  # two samples, each as its rank and its position there
_CHANCE = 1e-5
_CAME_TOGETHER = "\nBefore that they differed. Did every rank load one rank's random state, or set the same seed?"
_NO_COINCIDENCE = math.factorial(12)  # orders; two honest shuffles agree once in so many times
_FINE_IN_ONE_EPOCH = "It is fine if the job takes its last step within the first epoch."
_SAMPLER = (
    "    sampler = DistributedSampler(dataset)\n    loader = DataLoader(dataset, batch_size, sampler=sampler)\n"
    "Call sampler.set_epoch(epoch) before each epoch."
)


class Epoch(Event, tag="Epoch", frozen=True):
    """The start of one pass over a loader that fed training."""

    model: CallId
    loader: int  # the same for passes that begin on the same line
    sites: tuple[int, ...]  # where its sampler and the loader were made, and where it is iterated
    sampler: str
    dataset: int  # the same for a rank's passes over one data set
    indices: tuple[int, ...]
    batches: tuple[int, ...]  # digests of what the loader gave
    fed: tuple[int, ...]  # digests of what the model was given
    shuffled: bool = False
    settings: tuple[tuple[str, int], ...] = ()  # a DistributedSampler's seed, epoch, rank and num_replicas
    share: tuple[int, int] | None = None  # the size of this rank's shard, and of the whole that it was cut from
    rows: tuple[tuple[float, ...], ...] = ()  # for each tensor in a shard's batches, a sum for each index
    seed: int | None = None  # torch's, unless the order is fixed or comes from a generator of the loader's own
    workers: int = 0  # for a stream; they give its batches in turn
    sizes: tuple[int, ...] = ()  # with workers, how many of `rows` each batch has
    unheard: str = ""  # an attribute of the data set that has changed since its persistent workers started
    in_order: int | None = None  # of `indices`, before a smoke test skipped to the last batch
    is_only_begun: bool = False  # a smoke test ended before its first step
    is_a_large_batch: bool = False  # enough for one to show an order


Epochs = Mapping[int, Epoch]  # by rank


class RepeatedData(Collecting[Epoch]):
    hears = (Epoch,)
    yields_to = (SeparateCopies,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        passes: dict[tuple[CallId, int], dict[int, Epoch]] = {}
        for rank, heard in enumerate(self.heard):
            counts: dict[CallId, int] = {}
            for epoch in (epoch for epoch in heard if not epoch.is_only_begun):
                counts[epoch.model] = counts.get(epoch.model, 0) + 1
                passes.setdefault((epoch.model, counts[epoch.model]), {})[rank] = epoch
        feeding = inquiry.state_of(Feeding)
        duplicates = (
            _same_batches(history, epochs, feeding) or _overlap(history, epochs) or _in_every_worker(history, epochs)
            for epochs in passes.values()
        )
        duplicate = next(filter(None, duplicates), None) or _same_inputs(history, feeding, self.heard)
        stale = _stale(history, self.heard)
        if stale and history.life.is_cycled and any(epoch.is_only_begun for epoch in itertools.chain(*self.heard)):
            stale = dataclasses.replace(stale, severity="warning", fix=f"{stale.fix}\n{_FINE_IN_ONE_EPOCH}")
        return [finding for finding in (duplicate, stale) if finding]


def _same_inputs(history: History, feeding: Feeding, epochs: list[list[Epoch]]) -> Finding | None:
    """Where no loader is known to feed the model."""
    for group in feeding.by_model():
        ranks, passes = feeding.with_equal_inputs(group)
        if ranks and not any(epochs[rank] for rank in ranks):
            first = group[ranks[0]][passes.start]
            why = _CAME_TOGETHER if passes.start else inherited_seed(history, first.seed)
            frames = history.ranks[ranks[0]].at(first.site)
            return Finding(
                "duplicate-data",
                "warning",
                f"{wording.sentence(name_ranks(ranks))} give the model the same inputs{wording.at(frames)}."
                f"{wording.quote(frames)}\nThat held in passes {passes.start + 1} to {passes.stop}, so the extra ranks "
                f"add nothing.{why}",
                f"{SEED_APART}Or cut each rank's batch from its own part of the data. With made-up data, it is fine.",
                ranks=tuple(ranks),
                locations=wording.locations([frames]),
            )
    return None


def _in_every_worker(history: History, epochs: Epochs) -> Finding | None:
    if not (ranks := [rank for rank, epoch in epochs.items() if epoch.workers > 1 and _workers_repeat(epoch)]):
        return None
    epoch = epochs[ranks[0]]
    why = f"Each of its {epoch.workers} workers runs through the whole of {epoch.sampler}, a stream."
    fix = (
        "In __iter__, keep only this worker's part. torch.utils.data.get_worker_info() gives its id and num_workers, "
        "for samples[id::num_workers]. A stream that draws at random needs a seed for each worker."
    )
    return _finding(history, "duplicate-data", ranks, epoch, "get each sample several times", why, fix)


def _workers_repeat(epoch: Epoch) -> bool:
    turns = [epoch.batches[start : start + epoch.workers] for start in range(0, len(epoch.batches), epoch.workers)]
    if all(epoch.batches) and all(len(set(turn)) == 1 for turn in turns) and len(set(epoch.batches)) > 1:
        return True
    samples = iter(zip(*epoch.rows, strict=False))
    by_worker: dict[int, list[tuple[float, ...]]] = {}
    for number, size in enumerate(epoch.sizes):
        by_worker.setdefault(number % epoch.workers, []).extend(itertools.islice(samples, size))
    if any(len(set(own)) < len(own) for own in by_worker.values()):
        return False
    repeats = sum(map(len, by_worker.values())) - len(set().union(*by_worker.values()))
    return (1 - 1 / epoch.workers) ** repeats < _CHANCE


def _same_batches(history: History, epochs: Epochs, feeding: Feeding) -> Finding | None:
    """Equal indices may mean different data, and an equal batch may yet be sliced by rank; all must agree."""
    views = {rank: (epoch.indices, epoch.batches, epoch.fed) for rank, epoch in epochs.items() if _is_telling(epoch)}
    ranks = sorted(rank for side in wording.sides(views).values() for rank in feeding.apart(side))
    if not ranks:
        return None
    epoch = epochs[ranks[0]]
    if epoch.settings:
        why = f"Its DistributedSampler has {_settings(epoch, 'rank', 'num_replicas')} on more than one rank."
        fix = "Leave out rank and num_replicas, and build the DistributedSampler inside the rank."
    elif epoch.indices:
        why = f"Its {epoch.sampler} does not divide the data between ranks, so the extra ranks add nothing."
        fix = f"Give each rank its own share with a DistributedSampler:\n{_SAMPLER}"
    else:
        why = "Its IterableDataset yields the same stream on every rank, and a DistributedSampler cannot split one."
        fix = "Skip the other ranks' samples in __iter__:\n    itertools.islice(samples, rank, None, world_size)"
    why += inherited_seed(history, epoch.seed)
    return _finding(history, "duplicate-data", ranks, epoch, "train on the same batches", why, fix)


def _is_telling(epoch: Epoch) -> bool:
    return all(epoch.batches) and (bool(epoch.indices) or len(set(epoch.batches)) > 1)


def _overlap(history: History, epochs: Epochs) -> Finding | None:
    """Only shards that claim to partition one data set are judged: independent draws may overlap."""
    shares = [epoch.share for epoch in epochs.values() if epoch.share]
    some = next(iter(epochs.values()))
    if len(shares) != len(some.model[0].members) or len({whole for _, whole in shares}) > 1:
        return None
    padding = sum(size for size, _ in shares) - shares[0][1]
    if abs(padding) >= len(shares):
        return None
    owners: dict[int, tuple[int, int]] = {}
    shared = []
    for rank, epoch in epochs.items():
        for position, index in enumerate(epoch.indices):
            if (owner := owners.setdefault(index, (rank, position)))[0] != rank:
                shared.append((owner, (rank, position)))
    are_alike = _samplers_agree(epochs)
    if len(shared) <= max(padding, 0) or not _is_same_data(epochs, shared):
        shared = _equal_samples(epochs, max(padding, 0)) if are_alike and some.shuffled else []
    if not shared:
        return None
    ranks = sorted({rank for pair in shared for rank, _ in pair})
    count = f"{len(shared)} of the first {sum(len(epoch.indices) for epoch in epochs.values())} samples are repeats"
    if are_alike:
        why = f"{count}. The ranks' DistributedSamplers agree, but their data sets are in different orders."
        fix = "Build the same data set on every rank: sort lists of files, and seed random_split and any shuffle alike."
    elif some.settings:
        names = [name for name in ("seed", "epoch") if len({dict(e.settings).get(name) for e in epochs.values()}) > 1]
        rows = {rank: (_settings(epoch, *names or ("rank", "num_replicas")),) for rank, epoch in epochs.items()}
        why = f"{count}, and as many are never seen. The ranks' DistributedSamplers disagree:\n\n{wording.table(rows)}"
        fix = "Give DistributedSampler the same seed and set_epoch on every rank; it cuts one shuffle into shards."
    else:
        why = f"{count}, and as many are never seen. The ranks cut their shards from different orders."
        fix = f"Split with the same seed on every rank, or use a DistributedSampler:\n{_SAMPLER}"
    return _finding(history, "duplicate-data", ranks, epochs[ranks[0]], "train on shards that overlap", why, fix)


def _samplers_agree(epochs: Epochs) -> bool:
    shared = {_settings(epoch, "seed", "epoch", "num_replicas") for epoch in epochs.values()}
    return len(shared) == 1 and len({_settings(epoch, "rank") for epoch in epochs.values()}) == len(epochs) > 1


def _equal_samples(epochs: Epochs, padding: int) -> list[Pair]:
    """Samples that two ranks both have, if chance is ruled out: a shuffle would put some true twins on one rank."""
    owners: dict[tuple[float, ...], tuple[int, int]] = {}
    shared = []
    for rank, epoch in epochs.items():
        samples = list(zip(*epoch.rows, strict=True))
        if len(set(samples)) < len(samples):
            return []
        shared += [(owners[sample], (rank, position)) for position, sample in enumerate(samples) if sample in owners]
        owners |= {sample: (rank, position) for position, sample in enumerate(samples)}
    return shared if (1 - 1 / len(epochs)) ** max(len(shared) - padding, 0) < _CHANCE else []


def _is_same_data(epochs: Epochs, shared: list[Pair]) -> bool:
    """Whether some part of the samples, such as the label, agrees at every shared index without being constant."""
    for column in range(min(len(epoch.rows) for epoch in epochs.values())):
        pairs = [tuple(epochs[rank].rows[column][position] for rank, position in pair) for pair in shared]
        varies = len(set(next(iter(epochs.values())).rows[column])) > 1
        if varies and all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs):
            return True
    return False


def _stale(history: History, by_rank: list[list[Epoch]]) -> Finding | None:
    stale: dict[int, list[Epoch]] = {}
    for rank, heard in enumerate(by_rank):
        loaders: dict[tuple[CallId, int], list[Epoch]] = {}
        for epoch in heard:
            loaders.setdefault((epoch.model, epoch.loader), []).append(epoch)
        if repeating := next(filter(_repeats, loaders.values()), None):
            stale[rank] = repeating
    if not stale:
        return None
    epoch = stale[min(stale)][0]
    if unheard := next((each.unheard for each in stale[min(stale)] if each.unheard), ""):
        why = f"Its workers are persistent, so they keep their own copy of the data set and never see {unheard} change."
        fix = (
            "Pass persistent_workers=False, or keep the epoch in shared memory, as in a multiprocessing.Value, so that "
            "set_epoch reaches the workers."
        )
        return _finding(history, "stale-shuffle", sorted(stale), epoch, "get the first epoch in every epoch", why, fix)
    if not epoch.indices:
        why = f"Its stream, {epoch.sampler}, shuffles, but in the same way each time."
        fix = "Add the epoch to the stream's seed, and tell it of each new one, as with dataset.set_epoch(epoch)."
    elif epoch.settings:
        why = f"Its DistributedSampler shuffles by seed and epoch, and stayed at {_settings(epoch, 'epoch')}."
        fix = "Tell the sampler of each new epoch:\n    for epoch in range(epochs):\n        sampler.set_epoch(epoch)"
    else:
        why = f"Its {epoch.sampler} starts from the same random state each time."
        fix = "Seed once, before the first epoch, or add the epoch to the seed. With a DistributedSampler, set_epoch."
    return _finding(history, "stale-shuffle", sorted(stale), epoch, "get the same order in every epoch", why, fix)


def _repeats(epochs: list[Epoch]) -> bool:
    first, length = epochs[0], min(len(epoch.indices[: epoch.in_order]) for epoch in epochs)
    if any(epoch.unheard for epoch in epochs):
        return True
    if not first.indices:
        heads = {epoch.batches[: min(len(each.batches) for each in epochs)] for epoch in epochs}
        is_telling = len(set(first.batches)) > 1 and first.is_a_large_batch and all(first.batches)
        return first.shuffled and len(epochs) > len(heads) == 1 and (is_telling or len(set(*heads)) > 1)
    if first.indices == tuple(sorted(first.indices)) and not first.settings:
        return False
    if len(epochs) < 2 or not first.shuffled or len({epoch.indices[:length] for epoch in epochs}) > 1:
        return False
    if len({epoch.dataset for epoch in epochs}) > 1 and len({epoch.batches[:1] for epoch in epochs}) > 1:
        return False  # one order over new data each time
    if first.settings:
        return len({e.settings for e in epochs}) == 1 and length > 0 and len(first.indices) > 1
    return math.perm(first.share[0] if first.share else max(first.indices) + 1, min(length, 12)) >= _NO_COINCIDENCE


def _settings(epoch: Epoch, *names: str) -> str:
    return ", ".join(f"{name}={value}" for name, value in epoch.settings if name in names)


def _finding(history: History, kind: str, ranks: list[int], epoch: Epoch, what: str, why: str, fix: str) -> Finding:
    stacks: list[tuple[Location, ...]] = [history.ranks[ranks[0]].at(site) for site in epoch.sites]
    loader = next((stack for stack in stacks[-2:] if stack), ())
    what = what if len(ranks) > 1 else what.replace(" ", "s ", 1)
    message = (
        f"{wording.sentence(name_ranks(ranks))} {what} from the loader{wording.at(loader)}.{wording.quote(loader)}"
    )
    return Finding(kind, "error", f"{message}\n{why}", fix, (), tuple(ranks), wording.locations(stacks))
