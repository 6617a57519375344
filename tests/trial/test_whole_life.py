"""A smoke test ends the epoch, and the user's own code goes on to evaluate, save and begin the next one."""

import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from trials import assert_healthy, only, replica, run, sources

import ddp_notebook as dn

pytestmark = pytest.mark.usefixtures("folder")
slow = pytest.mark.slow
WHOLE = ("steps", "last-batch", "epoch-end", "evaluation", "save", "next-epoch")


class Rows:
    """A row's first number is its index."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([index, 1, index % 7, index % 3]).float()


class Stream(IterableDataset):
    def __init__(self, count=None):
        self.count, self.rank = count, dist.get_rank()

    def __iter__(self):
        return (Rows(0)[2 * number + self.rank] for number in itertools.islice(itertools.count(), self.count))


def shared(count=1006, size=8, shuffle=True, **options):
    """Each of two ranks gets 503 rows, and so a last batch of 7."""
    return DataLoader(Rows(count), size, sampler=DistributedSampler(Rows(count), shuffle=shuffle), **options)


def learn(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch.sin()).square().mean().backward()
    optimizer.step()


def evaluate(model, loader):
    totals = torch.zeros(2)
    with torch.no_grad():
        for batch in loader:
            totals += torch.tensor([model.module(batch.sin()).square().sum(), len(batch)])
    dist.all_reduce(totals)
    return totals


def job(rank, make=shared, after=lambda **_: None, epochs=100, sets_epoch=True):
    (model, optimizer), loader, held_out = replica(), make(), shared(2000)
    for epoch in range(epochs):
        if sets_epoch and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            print("batch", epoch, *batch[:, 0].int().tolist())
            learn(model, optimizer, batch)
        print("evaluated", int(evaluate(model, held_out)[1]))
        after(rank=rank, model=model, loader=loader, held_out=held_out)
        if rank == 0:
            torch.save(model.module.state_dict(), "last.pt")
        dist.barrier()


def batches_of(trial, epoch=0, rank=0):
    lines = [line.split() for line in trial.ranks[rank].log.splitlines() if line.startswith(f"batch {epoch} ")]
    return [list(map(int, words[2:])) for words in lines]


def assert_clean(trial, steps):
    assert_healthy(trial)
    assert ([rank.steps_taken for rank in trial.ranks], trial.unwatched) == ([steps] * 2, ()), str(trial)


def real_batches(count, rank=0, **options):
    sampler = DistributedSampler(range(count), 2, rank, shuffle=options.pop("shuffle", True))
    return [batch.tolist() for batch in DataLoader(range(count), 8, sampler=sampler, **options)]


def test_a_loop_gets_its_real_first_and_last_batches_and_lives_on():
    trial = run(job, steps=3)
    assert_clean(trial, 3)
    for rank in (0, 1):
        real = real_batches(1006, rank)
        assert batches_of(trial, rank=rank) == [*real[:2], real[-1]]
    assert "evaluated 32" in trial.ranks[0].log
    assert (trial.lived, [Path(path).name for path in trial.files.made]) == (WHOLE, ["last.pt"])
    assert not Path("last.pt").exists()
    assert "Lived through: 3 steps, the last batch, the epoch's end, evaluation, a save" in str(trial)


def test_steps_only_stops_at_the_step():
    trial = run(job, steps=3, steps_only=True)
    assert_clean(trial, 3)
    assert (batches_of(trial), "evaluated" in trial.ranks[0].log) == (real_batches(1006)[:3], False)
    with pytest.raises(ValueError, match="Give steps too"):
        run(job, steps_only=True)


@slow
@pytest.mark.parametrize(
    "options",
    [{"drop_last": True}, {"shuffle": False}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}],
    ids=str,
)
def test_the_last_batch_is_the_loaders_own(options):
    trial = run(lambda rank: job(rank, lambda: shared(**options)), steps=3)
    assert_clean(trial, 3)
    real = real_batches(1006, **{name: value for name, value in options.items() if "workers" not in name})
    assert (batches_of(trial), trial.lived) == ([*real[:2], real[-1]], WHOLE)


@slow
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_long_epoch_begins_as_the_real_one_and_ends_with_as_short_a_batch(shuffle):
    trial = run(lambda rank: job(rank, lambda: shared(300_005, shuffle=shuffle)), steps=3)
    assert_clean(trial, 3)
    (*first, last), real = batches_of(trial, rank=1), real_batches(300_005, 1, shuffle=shuffle)
    assert (first, len(last)) == (real[:2], len(real[-1]))
    assert shuffle or last == real[-1]


@slow
@pytest.mark.parametrize("steps", [1, 2, 62, 63, 64, 70])
def test_any_number_of_steps_gets_through_an_epoch(steps):
    trial = run(job, steps=steps)
    assert_clean(trial, steps)
    assert set(WHOLE) - set(trial.lived) == ({"last-batch"} if steps == 1 else set())


@slow
@pytest.mark.parametrize("count", [None, 10**9])
def test_a_stream_is_ended_and_its_last_batch_is_not_claimed(count):
    trial = run(lambda rank: job(rank, lambda: DataLoader(Stream(count), 8)), steps=3)
    assert_clean(trial, 3)
    assert set(WHOLE) - set(trial.lived) == {"last-batch"}


def accumulating():
    (model, optimizer), loader = replica(), shared()
    for number, batch in enumerate(loader, 1):
        model(batch.sin()).mean().backward()
        if number % 4 == 0 or number == len(loader):
            optimizer.step()
            optimizer.zero_grad()
    return number, len(batch)


def scheduled_by_its_length():
    (model, optimizer), loader = replica(), shared()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=1, steps_per_epoch=len(loader))
    for batch in loader:
        learn(model, optimizer, batch)
        schedule.step()
    return schedule.total_steps, len(batch)


def peeking_first():
    (model, optimizer), loader = replica(), shared(num_workers=1, persistent_workers=True)
    model.module(next(iter(loader)))
    before = evaluate(model, shared(80))[1].item()
    for batch in loader:
        learn(model, optimizer, batch)
    return before, len(batch)


def reading_ahead():
    (model, optimizer), batches = replica(), iter(shared())
    following = next(batches, None)
    while (batch := following) is not None:
        following, size = next(batches, None), len(batch)
        learn(model, optimizer, batch)
    return size


def zipping():
    model, optimizer = replica()
    for labelled, other in zip(shared(800), shared(), strict=False):
        learn(model, optimizer, labelled + other)
    return len(other)


def with_two_optimizers():
    critic, generator = replica(), replica()
    for batch in shared():
        learn(*critic, batch)
        learn(*generator, batch)
    return len(batch)


def evaluating_in_between():
    (model, optimizer), seen = replica(), []
    for batch in shared():
        learn(model, optimizer, batch)
        seen.append(evaluate(model, shared(2000))[1].item())
    return seen, len(batch)


def counting_its_own_evaluation():
    model, optimizer = replica()
    for batch in shared():
        learn(model, optimizer, batch)
    held_out = iter(shared())
    with torch.no_grad():
        return sum(len(next(held_out)) for _ in range(5))


def joining(rank):
    model, optimizer = replica()
    with model.join():
        for batch in DataLoader(Rows(9999), 8, sampler=range(rank, 400 + 300 * rank, 2)):
            learn(model, optimizer, batch)
    return evaluate(model, shared(2000))[1].item()


@pytest.mark.parametrize(
    ("loop", "value"),
    [
        (accumulating, (12, 7)),
        (reading_ahead, 7),
        pytest.param(scheduled_by_its_length, (63, 7), marks=slow),
        pytest.param(peeking_first, (80, 7), marks=slow),
        pytest.param(zipping, 8, marks=slow),
        pytest.param(with_two_optimizers, 7, marks=slow),
        pytest.param(evaluating_in_between, ([32] * 3, 7), marks=slow),
        pytest.param(counting_its_own_evaluation, 40, marks=slow),
        pytest.param(joining, 32, marks=slow),
    ],
)
def test_a_healthy_loop_of_any_shape_runs_to_its_end(loop, value):
    trial = run(loop, steps=3)
    assert_healthy(trial)
    assert (trial.steps, trial.ranks[0].value, "cut" in str(trial.unwatched)) == (3, value, False)


def cycling(rank):
    def for_ever(loader):
        for epoch in itertools.count():
            loader.dataset.epoch = epoch
            yield from loader

    model, optimizer = replica()
    batches = for_ever(DataLoader(Rows(9999), 8, sampler=range(rank, 400 + 300 * rank, 2)))
    for _ in range(10**6):
        learn(model, optimizer, next(batches))


def starting_again():
    (model, optimizer), loader = replica(), shared()
    batches = iter(loader)
    for step in range(10**6):
        try:
            batch = next(batches)
        except StopIteration:
            loader.sampler.set_epoch(step)
            batch = next(batches := iter(loader))
        learn(model, optimizer, batch)


def by_its_length():
    (model, optimizer), loader = replica(), shared()
    batches = iter(loader)
    for _ in range(len(loader)):
        learn(model, optimizer, next(batches))


def from_a_thread():
    from concurrent.futures import ThreadPoolExecutor

    (model, optimizer), batches = replica(), iter(shared())
    with ThreadPoolExecutor(1) as pool:
        while (batch := pool.submit(next, batches, None).result()) is not None:
            learn(model, optimizer, batch)


@slow
@pytest.mark.parametrize("loop", [cycling, starting_again, by_its_length, from_a_thread])
def test_a_loop_that_goes_by_steps_ends_well(loop):
    assert_clean(run(loop, steps=3), 3)


@slow
def test_an_end_that_the_loop_does_not_expect_is_not_its_fault():
    def by_a_method():
        (model, optimizer), batches = replica(), iter(shared())
        for _ in range(50):
            learn(model, optimizer, batches.__next__())

    trial = run(by_a_method, steps=3)
    assert_healthy(trial)
    assert "raised StopIteration" in trial.unwatched[0]


@slow
def test_an_end_that_is_raised_again_from_a_generator_is_not_the_loops_fault():
    def feed(batches):
        while True:
            try:
                yield batches.__next__()
            except StopIteration as end:
                raise StopIteration("out of data") from end  # which Python makes the cause of a RuntimeError

    def by_a_generator():
        (model, optimizer), batches = replica(), feed(iter(shared()))
        for _ in range(50):
            learn(model, optimizer, batches.__next__())

    trial = run(by_a_generator, steps=3)
    assert_healthy(trial)
    assert "raised RuntimeError" in trial.unwatched[0]


@slow
def test_a_joined_rank_whose_data_ends_sooner_evaluates_as_briefly_as_its_peer():
    def uneven(rank):
        model, optimizer = replica()
        for _ in range(9):
            with model.join():
                for batch in DataLoader(Rows(9999), 8, sampler=range(rank, 32 + 600 * rank, 2)):
                    learn(model, optimizer, batch)
            with torch.no_grad():
                for batch in shared():
                    dist.all_reduce(batch)

    trial = run(uneven, steps=4)
    assert_healthy(trial)
    assert "evaluation" in trial.lived


@slow
def test_ranks_that_have_no_loader_to_cut_are_not_blamed():
    def fed_by_the_first(rank):
        (model, optimizer), loader = replica(), DataLoader(Rows(800), 8)
        for batch in loader if rank == 0 else (torch.empty(8, 4) for _ in range(len(loader))):
            dist.broadcast(batch, 0)
            learn(model, optimizer, batch[rank::2])
        dist.barrier()

    trial = run(fed_by_the_first, steps=3)
    assert_healthy(trial)
    assert "could not cut their loaders short alike" in trial.unwatched[0]


def test_a_collective_that_one_rank_alone_makes_after_the_epoch_is_found():
    def lonely(rank):
        (model, optimizer), loader = replica(), shared()
        for epoch in range(9):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                learn(model, optimizer, batch)
            if rank == 0:
                evaluate(model, shared())

    assert "dist.all_reduce(totals)" in sources(only(run(lonely, steps=2), "collective-mismatch"))


@slow
def test_a_collective_that_one_rank_alone_makes_on_the_last_batch_is_found():
    def lonely(rank):
        model, optimizer = replica()
        for batch in shared():
            learn(model, optimizer, batch)
            if rank == 0 and len(batch) < 8:
                dist.all_reduce(batch)
        dist.barrier()

    assert "dist.all_reduce(batch)" in sources(only(run(lonely, steps=2), "collective-mismatch"))


@slow
def test_a_data_set_that_a_cut_pass_has_left_half_labelled_is_not_blamed():
    class Labelled(Rows):
        labels = None

        def __getitem__(self, index):
            return super().__getitem__(index) + (self.labels[index] if self.labels else 0)

    def relabelling():
        (model, optimizer), rows = replica(), Labelled(1000)
        for _ in range(9):
            for batch in DataLoader(rows, 8, sampler=range(999 - dist.get_rank(), -1, -2)):
                learn(model, optimizer, batch)
            rows.labels = torch.cat(collecting(DataLoader(Rows(1000), 8), model)).flatten().tolist()

    trial = run(relabelling, steps=2)
    assert_healthy(trial)
    assert "IndexError" in trial.unwatched[0]


@slow
def test_one_line_that_trains_and_evaluates_in_turn_has_its_next_epoch_judged():
    def by_phases(sets_epoch):
        (model, optimizer), loaders = replica(), {"train": shared(), "val": shared(shuffle=False)}
        for epoch, phase in itertools.product(range(9), loaders):
            loaders[phase].sampler.set_epoch(epoch * sets_epoch)
            for batch in loaders[phase]:
                learn(model, optimizer, batch) if phase == "train" else model.module(batch)

    assert_clean(run(by_phases, True, steps=3), 3)
    only(run(by_phases, False, steps=3), "stale-shuffle")


def test_a_failure_on_the_last_batch_is_the_users_and_says_so():
    def by_eights():
        model, optimizer = replica()
        for batch in shared():
            learn(model, optimizer, batch.view(8, 4))

    trial = run(by_eights, steps=3)
    assert only(trial, "exception").raised == "RuntimeError"
    assert any("batch 63 of the real run" in note for note in trial.notes)


def test_loaders_of_different_lengths_are_told():
    def uneven(rank):
        job(rank, lambda: DataLoader(Rows(9999), 8, sampler=range(rank, 800 + 16 * rank, 2)))

    finding = only(run(uneven, steps=3), "uneven-data")
    assert (finding.severity, sources(finding)[0]) == ("warning", "for batch in loader:")
    assert "50 batches" in finding.message
    assert "51 batches" in finding.message


@slow
@pytest.mark.parametrize("gathers", [True, False])
def test_an_uneven_evaluation_matters_only_with_a_collective_for_each_batch(gathers):
    def after(rank, **_):
        with torch.no_grad():
            for batch in DataLoader(Rows(999), 8, sampler=range(rank, 160 + 16 * rank, 2)):
                if gathers:
                    dist.all_reduce(batch)

    trial = run(lambda rank: job(rank, after=after), steps=2)
    assert [finding.kind for finding in trial.findings] == ["uneven-data"] * gathers


def test_the_next_epochs_order_is_judged():
    assert only(run(lambda rank: job(rank, sets_epoch=False), steps=3), "stale-shuffle").severity == "error"
    assert_clean(run(lambda rank: job(rank, sets_epoch=False, epochs=1), steps=3), 3)


@slow
@pytest.mark.parametrize("count", [1000, 300_000])
@pytest.mark.parametrize("is_stale", [True, False])
def test_a_shuffle_that_is_seeded_alike_for_each_epoch_is_stale(is_stale, count):
    def reseeding(rank):
        (model, optimizer), generator = replica(), torch.Generator().manual_seed(rank)
        loader = DataLoader(Rows(count), 8, shuffle=True, generator=generator)
        for _ in range(9):
            if is_stale:
                generator.manual_seed(rank)
            for batch in loader:
                learn(model, optimizer, batch)

    assert [finding.kind for finding in run(reseeding, steps=2).findings] == ["stale-shuffle"] * is_stale


@slow
def test_a_loop_by_steps_that_may_never_see_a_second_epoch_gets_only_a_warning():
    def by_steps():
        (model, optimizer), loader, left = replica(), shared(), 50
        while left > 0:
            for batch in itertools.islice(loader, left):
                learn(model, optimizer, batch)
                left -= 1

    assert only(run(by_steps, steps=3), "stale-shuffle").severity == "warning"


def collecting(loader, model):
    with torch.no_grad():
        return [model.module(batch.sin()) for batch in loader]


def counts_every_sample(model, held_out, **_):
    seen = sum(map(len, collecting(held_out, model)))
    if seen != len(held_out.sampler):
        raise ValueError("some were lost")


def holds_predictions_against_all_labels(model, held_out, **_):
    predictions, labels = torch.cat(collecting(held_out, model)), torch.zeros(len(held_out.sampler), 1)
    return (predictions == labels).sum()


def averages_every_tenth(model, held_out, **_):
    tenths = collecting(held_out, model)[9::10]
    return sum(tenths) / len(tenths)


def takes_the_tenth(model, held_out, **_):
    outputs = collecting(held_out, model)
    return outputs[9]


def keeps_the_tenth(model, held_out, **_):
    for number, output in enumerate(collecting(held_out, model)):
        if number == 9:
            kept = output
    return kept


def keeps_the_tenth_on_the_rank_of_its_last_number(rank, **given):
    return rank == 1 and keeps_the_tenth(**given)


def logs_the_tenth(model, held_out, **_):
    logs, best = {"epoch": 0}, None
    for number, output in enumerate(collecting(held_out, model)):
        if number == 9:
            logs["sample"] = best = output
    return best.shape, logs["sample"]


def loads_the_tenth(model, held_out, **_):
    for number, output in enumerate(collecting(held_out, model)):
        if number == 9:
            torch.save(output, "tenth.pt")
    return torch.load("tenth.pt")


def wants_a_good_score(model, held_out, **_):
    score = collecting(held_out, model)[0].abs().mean().item()
    assert score < 1e-9


def fails_behind_a_barrier(rank, **parts):
    try:
        rank or counts_every_sample(**parts)
        dist.all_reduce(torch.zeros(1))
    finally:
        dist.barrier()


@pytest.mark.parametrize(
    "after",
    [
        counts_every_sample,
        holds_predictions_against_all_labels,
        *(pytest.param(each, marks=slow) for each in (averages_every_tenth, takes_the_tenth, keeps_the_tenth)),
        *(pytest.param(each, marks=slow) for each in (logs_the_tenth, loads_the_tenth, wants_a_good_score)),
        pytest.param(fails_behind_a_barrier, marks=slow),
        pytest.param(keeps_the_tenth_on_the_rank_of_its_last_number, marks=slow),
    ],
)
def test_a_failure_that_the_cut_may_have_caused_is_unwatched_and_no_finding(after):
    trial = run(lambda rank: job(rank, after=after), steps=3)
    assert_healthy(trial)
    assert ["cut its loaders short" in gap for gap in trial.unwatched] == [True]
    assert [rank.state for rank in trial.ranks] == ["finished"] * 2


def calls_what_the_wrapper_lacks(model, **_):
    model.generate()


def misspells_a_key(**_):
    metrics = {"loss": 0.5, "accuracy": 0.5}
    return metrics["acc"]


def has_the_wrong_shape(model, held_out, **_):
    for batch in held_out:
        model.module(batch).view(5, 3)


def knows_it_on_the_first_rank_only(rank, **_):
    if rank == 0:
        score = math.pi
    return score


def saves_into_no_folder(rank, **_):
    Path(f"missing/{rank}.json").write_text("{}")


def loads_what_nothing_saves(**_):
    torch.load("best.pt")


def refuses(rank, **_):
    if rank == 1:
        raise RuntimeError("not here")


@pytest.mark.parametrize(
    "after",
    [
        calls_what_the_wrapper_lacks,
        *(pytest.param(each, marks=slow) for each in (misspells_a_key, has_the_wrong_shape, saves_into_no_folder)),
        *(
            pytest.param(each, marks=slow)
            for each in (knows_it_on_the_first_rank_only, loads_what_nothing_saves, refuses)
        ),
    ],
)
def test_a_failure_that_a_whole_epoch_would_have_too_is_the_users(after):
    assert only(run(lambda rank: job(rank, after=after), steps=3), "exception").locations[0].function == after.__name__


def test_a_tensor_that_is_only_pickled_is_no_save():
    def gathering():
        model, optimizer = replica()
        for batch in shared():
            learn(model, optimizer, batch)
            dist.all_gather_object([None, None], batch)

    assert run(gathering, steps=2).lived == ("steps", "last-batch", "epoch-end")


SCRIPT = """
import torch, torch.distributed as dist
from torch.distributed import all_gather_object
from torch.nn.parallel import DistributedDataParallel
def never_named():
    dist.barrier()
def checkpoint():
    torch.save(model.state_dict(), "step.pt")  # missed
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if len(model.state_dict()) > 9:
    state = torch.load("step.pt")  # missed
for step in range(1, 10**6):
    (loss := model(torch.randn(8, 4)).mean()).backward()
    optimizer.step(), optimizer.zero_grad()
    dist.all_reduce(
        loss.detach(),
    )
    if step == 2 and dist.get_rank() == 0:
        torch.save(1, "early.pt")
    if step % 1000 == 0:
        torch.gather(loss, 0, torch.tensor(0))
        all_gather_object([None, None], step)  # missed
        checkpoint()
"""


def test_what_a_loop_with_no_loader_did_not_reach_is_listed_shown_and_saved():
    Path("job.py").write_text(SCRIPT)
    trial = run("job.py", steps=3)
    assert_clean(trial, 3)
    missed = [number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# missed")]
    assert ([place.line for place in trial.unreached], trial.lived) == (missed, ("steps", "save"))
    assert "Not reached: the last batch, the epoch's end, evaluation" in str(trial)
    assert "all_gather_object([None, None], step)" in str(trial)
    again = dn.load(trial.save("trial.json"))
    assert (again.unreached, again.lived) == (trial.unreached, trial.lived)


@slow
def test_a_module_on_its_batch_has_no_life_to_tell():
    trial = run(nn.Linear(4, 1), torch.randn(8, 4), steps=3)
    assert (trial.steps, trial.lived, trial.unreached) == (3, (), ())
