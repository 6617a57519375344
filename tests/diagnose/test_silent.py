"""The variants of each silent fault, and the healthy programs that look most like them."""

import copy
import random
import tempfile
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from trials import assert_healthy, found_beside_its_twin, only, replica, run, sources


def step(optimizer, output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()


def epochs(loader, count=2, before=lambda epoch: None):
    model, optimizer = replica()
    for epoch in range(count):
        before(epoch)
        for batch in loader:
            step(optimizer, model(batch))


def rows(count=48):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(0))


def mesh():
    return init_device_mesh("cpu", (2,))


class Stream(IterableDataset):
    def __init__(self, splits=True, shuffles=True, seed_by_worker=False):
        self.rows, self.epoch = list(rows(96)[dist.get_rank() :: 2]), 0
        self.splits, self.shuffle, self.seed_by_worker = splits, shuffles, seed_by_worker

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker, order = get_worker_info(), list(self.rows)
        if self.shuffle:
            random.Random(self.epoch + (100 * worker.id if self.seed_by_worker else 0)).shuffle(order)
        return iter(order[worker.id :: worker.num_workers] if worker and self.splits else order)


class Jittered(Dataset):
    def __init__(self, draw):
        self.rows, self.draw, self.own = rows(), draw, numpy.random.default_rng(dist.get_rank())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.draw(self, index)


def jittered(draw, workers):
    data = Jittered(draw)
    epochs(DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=workers), 1)


def workers_repeat_a_stream_in_other_orders(faulty):
    epochs(DataLoader(Stream(splits=not faulty, seed_by_worker=faulty), 8, num_workers=2), 1)


def a_stream_never_hears_of_epochs(faulty):
    epochs(DataLoader(Stream(shuffles=faulty), 8))


def persistent_workers_never_hear_of_epochs(faulty):
    stream = Stream()
    epochs(DataLoader(stream, 8, num_workers=1, persistent_workers=faulty), before=stream.set_epoch)


def a_slice_is_divided_again(faulty):
    data = rows()[dist.get_rank() :: 2] if faulty else rows()[8:]
    epochs(DataLoader(data, 4, sampler=DistributedSampler(data)), 1)


def shares_for_more_ranks(faulty):
    data = rows()
    epochs(DataLoader(data, 4, sampler=DistributedSampler(data, 4 if faulty else 2, dist.get_rank())), 1)


def workers_copy_a_generator(faulty):
    jittered(lambda data, index: data.own.random(), 2 if faulty else 0)


def ranks_augment_alike(faulty):
    torch.manual_seed(0)
    jittered(lambda data, index: (None if faulty else random.seed(index)) or random.random(), 1)


def noise_is_not_split(faulty):
    torch.manual_seed(0)
    model, optimizer = replica()
    for batch in rows().view(3, 2, 8, 4)[:, dist.get_rank()]:
        noise = torch.randn(8, 4) if faulty else torch.randn(16, 4).chunk(2)[dist.get_rank()]
        step(optimizer, model(batch + noise))


def noise_is_not_broadcast_on_purpose(faulty):
    torch.manual_seed(0)
    model, optimizer = replica()
    for batch in rows().view(3, 2, 8, 4)[:, dist.get_rank()]:
        noise = torch.rand(8, 1)
        if not faulty:
            dist.broadcast(noise, 0)
        step(optimizer, model(batch * noise))


def dropout_excuses_nothing(faulty):
    class Halves(nn.Linear):
        def forward(self, batch):
            return super().forward(batch if faulty else batch.chunk(2)[dist.get_rank()])

    model, optimizer = replica(nn.Sequential(Halves(4, 4), nn.Dropout(), nn.Linear(4, 1)))
    for batch in DataLoader(rows(), 8):
        step(optimizer, model(batch))


def a_plain_layer_under_tensor_parallelism(faulty):
    torch.manual_seed(dist.get_rank() if faulty else 0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    parallelize_module(model, mesh(), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for batch in DataLoader(rows(), 8):
        step(optimizer, model(batch))


def a_head_beside_fsdp(faulty):
    torch.manual_seed(0)
    body, head = fully_shard(nn.Linear(4, 4), mesh=mesh()), nn.Linear(4, 1)
    if not faulty:
        fully_shard(head, mesh=mesh())
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1, foreach=False)
    for batch in rows().view(3, 2, 8, 4)[:, dist.get_rank()]:
        step(optimizer, head(body(batch)))


def a_layer_that_no_optimizer_holds(faulty):
    model = replica(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))[0]
    optimizer, teacher = torch.optim.SGD(model.module[1].parameters(), lr=0.1), copy.deepcopy(model.module).eval()
    for batch in torch.randn(3, 8, 4):
        step(optimizer, model(batch) - 2 * teacher(batch))
        for parameter in () if faulty else model.module[0].parameters():
            parameter.data -= 0.01 * parameter.grad


def master_copies(faulty):
    model, _ = replica()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for batch in torch.randn(3, 8, 4):
        model.zero_grad()
        model(batch).square().mean().backward()
        for master, parameter in () if faulty else zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.clone()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


def a_buffer_is_left_empty(faulty):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("scale", torch.zeros(2), persistent=False)

        def forward(self, batch):
            return super().forward(batch) + self.scale.nan_to_num().clamp(-1, 1)

    with torch.device("meta"):
        model = Scaled()
    fully_shard(model, mesh=mesh()).to_empty(device="cpu").reset_parameters()
    if not faulty:
        model.scale.data.zero_()
    step(torch.optim.SGD(model.parameters(), lr=0.1), model(torch.randn(8, 4)))


def prefixes_are_tried_in_turn(faulty):
    module = nn.Linear(4, 1)
    saved = {f"module.{key}": value for key, value in module.state_dict().items()}
    if module.load_state_dict(saved, strict=False).missing_keys and not faulty:
        module.load_state_dict({key.removeprefix("module."): value for key, value in saved.items()})


def a_gather_feeds_the_loss_or_a_metric(faulty):
    model, optimizer = replica()
    for batch in torch.randn(2, 8, 4):
        scores, parts = model(batch), [torch.empty(8, 1), torch.empty(8, 1)]
        dist.all_gather(parts, scores.sigmoid())
        everyones = torch.cat(parts)
        step(optimizer, scores * (everyones.mean() if faulty else torch.ones_like(everyones).mean()))


def the_best_of_one_shard_is_saved(faulty):
    (model, optimizer), data, best = replica(), rows(), float("inf")
    step(optimizer, model(torch.randn(8, 4)))
    with torch.no_grad():
        loss = sum(
            model.module(batch).square().mean() for batch in DataLoader(data, 8, sampler=DistributedSampler(data))
        )
    if not faulty:
        dist.all_reduce(loss)
    if dist.get_rank() == 0 and loss < best:
        torch.save(model.state_dict(), "best.pt")


def a_read_follows_a_write(faulty):
    if dist.get_rank() == 0:
        with open("vocabulary.txt", "w") as file:
            file.write("a")
    time.sleep(0.5 * dist.get_rank()) if faulty else dist.barrier()
    with open("vocabulary.txt") as file:
        file.read()


def a_store_puts_ranks_in_order(faulty):
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() and not faulty:
        store.wait(["written"])
    torch.save(1, "shared.pt")
    store.set("written", "")


VARIANTS = {
    workers_repeat_a_stream_in_other_orders: ("duplicate-data", "2 workers"),
    dropout_excuses_nothing: ("duplicate-data", "same batches"),
    a_stream_never_hears_of_epochs: ("stale-shuffle", "Stream"),
    persistent_workers_never_hear_of_epochs: ("stale-shuffle", "dataset.epoch"),
    a_slice_is_divided_again: ("dropped-data", "24 of 48"),
    shares_for_more_ranks: ("dropped-data", "4 shares"),
    workers_copy_a_generator: ("same-randomness", "dataset.own"),
    ranks_augment_alike: ("same-randomness", "Python's random"),
    noise_is_not_split: ("same-randomness", "randn"),
    noise_is_not_broadcast_on_purpose: ("same-randomness", "rand"),
    a_plain_layer_under_tensor_parallelism: ("replica-divergence", "2.weight"),
    a_head_beside_fsdp: ("replica-divergence", "head.weight"),
    a_layer_that_no_optimizer_holds: ("stale-optimizer", "0.weight, 0.bias"),
    master_copies: ("stale-optimizer", "head.weight"),
    a_buffer_is_left_empty: ("unloaded-state", "scale"),
    prefixes_are_tried_in_turn: ("unloaded-state", "removeprefix('module.')"),
    a_gather_feeds_the_loss_or_a_metric: ("lost-gradient", "all_gather"),
    the_best_of_one_shard_is_saved: ("unsynced-metric", "loss < best"),
    a_read_follows_a_write: ("file-race", "vocabulary.txt"),
    a_store_puts_ranks_in_order: ("file-race", "shared.pt"),
}


@pytest.mark.parametrize("program", VARIANTS, ids=lambda program: program.__name__)
def test_the_fault_is_found_and_its_twin_is_left_alone(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found_beside_its_twin(program, *VARIANTS[program])


class Root(nn.Module):
    def forward(self, hidden):
        shifted = hidden * self.scale
        size = shifted.abs().sqrt()
        return size + 1


def a_root_of_zero(rank, at):
    model, optimizer = replica(nn.Sequential(nn.Linear(4, 4), root := Root(), nn.Linear(4, 1)))
    for number in range(1, 41):
        root.scale = float((rank, number) != (1, at))
        step(optimizer, model(torch.randn(8, 4)) / 10)


@pytest.mark.parametrize(("at", "steps"), [(2, None), (30, 30)])
def test_a_gradient_that_is_not_finite_is_traced_to_its_layer_and_line(at, steps):
    finding = only(run(a_root_of_zero, at, steps=steps), "non-finite")
    assert f"rank 1 in step {at}, in the gradient that flows back from 1 (Root)" in finding.message
    assert sources(finding)[0] == "size = shifted.abs().sqrt()"


def test_after_the_close_look_the_fix_says_how_to_get_the_layer():
    assert "--steps 30" in only(run(a_root_of_zero, 30), "non-finite").fix


def test_sharded_modules_of_one_size_are_told_apart():
    def train(rank):
        towers = nn.Module()
        towers.audio, towers.vision = nn.Linear(4, 4), nn.Linear(4, 4)
        towers.forward = lambda batch: (towers.audio, towers.vision)[rank](batch)
        for part in (*towers.children(), towers):
            fully_shard(part, mesh=mesh())
        step(torch.optim.SGD(towers.parameters(), lr=0.1), towers(torch.randn(8, 4)))

    finding = only(run(train), "collective-mismatch")
    assert "at audio and at vision" in finding.fix


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.head, "model.module.head"),
        (lambda model: model.module.load_state_dict(model.state_dict()), "removeprefix('module.')"),
        (lambda model: model.load_state_dict(model.module.state_dict()), "model.module.load_state_dict"),
    ],
)
def test_common_errors_have_a_fix_of_their_own(call, words):
    assert words in only(run(lambda: call(replica()[0])), "exception").fix


def test_a_callback_that_stops_one_rank_is_named(tmp_path):
    def train():
        import transformers

        class Model(nn.Linear):
            def forward(self, batch):
                return {"loss": super().forward(batch).square().mean()}

        class Stop(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.is_world_process_zero and state.global_step == 2:
                    control.should_training_stop = True

        settings = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=6, report_to=[], save_strategy="no")
        data = [{"batch": row} for row in rows(128)]
        transformers.Trainer(Model(4, 1), settings, train_dataset=data, callbacks=[Stop()]).train()

    finding = only(run(train, timeout=120), "collective-mismatch")
    assert (finding.ranks, sources(finding)[0]) == ((0,), "control.should_training_stop = True")


def test_each_ranks_temporary_file_is_no_race():
    def scratch():
        with tempfile.NamedTemporaryFile("w") as file:
            file.write("mine")

    assert_healthy(run(scratch))


def test_a_call_past_the_wrapper_is_pointed_at():
    def job(rank):
        model, optimizer = replica()
        output = model.module(torch.full((2, 4), 1.0 + rank))
        output.sum().backward()
        optimizer.step()

    assert any("output = model.module(" in source for source in sources(only(run(job), "replica-divergence")))
