import functools
import importlib
import os
import subprocess
import sys
import threading
import types

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from trials import assert_healthy, only, replica, run, values

import ddp_notebook as dn
from ddp_notebook._api.trial import cell_target
from ddp_notebook._environment import machine

pytestmark = pytest.mark.slow


def test_rank_parameters_are_filled_in_around_the_given_arguments():
    def train(first, rank, second, *, world_size, third, local_rank):
        return first, rank, second, world_size, third, local_rank

    trial = run(train, "a", "b", kwargs={"third": "c"})
    assert values(trial) == [("a", 0, "b", 2, "c", 0), ("a", 1, "b", 2, "c", 1)]
    assert [rank.exit_code for rank in trial.ranks] == [0, 0]
    assert "gloo" in trial.placement


def test_the_group_is_ready_and_torchruns_variables_are_set():
    def train(rank):
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        return total.item(), [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]

    assert values(run(train, nprocs=3))[2] == (6, ["2", "2", "3", "127.0.0.1"])


@pytest.mark.parametrize("watch", [True, False])
def test_code_that_sets_up_and_destroys_its_own_group_runs_unchanged(watch):
    def train(rank, world_size):
        for _ in range(2):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
            dist.init_process_group("gloo", rank=rank, world_size=world_size)
            model, optimizer = replica()
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            dist.destroy_process_group()
        return model.module.head.weight.tolist()

    first, second = values(run(train, watch=watch))
    assert first == second


def test_a_function_may_use_torchs_unusual_modules_there_and_back():
    import torch._dynamo

    aten = torch.ops.aten

    def train():
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.verbose = True
        total = aten.add(torch.ones(1), 1).item()
        return torch.backends.cudnn.benchmark, torch._dynamo.config.verbose, total, torch.backends.cudnn

    assert values(run(train)) == [(True, True, 2, torch.backends.cudnn)] * 2
    assert not torch.backends.cudnn.benchmark


def test_cached_functions_and_methods_arrive_with_empty_caches():
    @functools.lru_cache(maxsize=7)
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Data:
        @functools.cache  # noqa: B019
        def load(self, n):
            return factorial(n)

    def train(data):
        return data.load(3), data.load(3), factorial.__name__, tuple(factorial.cache_info()), factorial

    factorial(5)
    *seen, returned = values(run(train, Data()))[1]
    assert seen == [6, 6, "factorial", (0, 4, 7, 4)]
    assert (returned(4), factorial.cache_info().currsize) == (24, 6)


def test_an_unusual_module_is_not_blamed_beside_a_real_culprit():
    class Job:
        def __init__(self):
            self.lock = threading.Lock()

        def run(self):
            torch.backends.cudnn.benchmark = True

    assert only(run(lambda job: job.run(), Job()), "unpicklable").paths == ("args[0].lock",)
    assert only(run(lambda: Job()), "unpicklable").paths == ("value.lock",)


def test_a_group_of_the_wrong_size_is_explained():
    def train(rank):
        dist.init_process_group("gloo", rank=rank, world_size=8)

    assert "world_size=8, but in this trial it is 2" in only(run(train), "exception").message


def test_ranks_get_copies_in_which_views_are_still_views():
    whole = torch.zeros(4)

    def train(tensors):
        tensors["half"] += 1
        return tensors

    returned = values(run(train, {"whole": whole, "half": whole[:2], "empty": torch.empty(0)}))[0]
    assert returned["whole"].tolist() == [1, 1, 0, 0]
    assert whole.tolist() == [0, 0, 0, 0]
    assert not whole.is_shared()


def test_ranks_do_not_share_a_random_state_and_leave_ours_alone():
    import random

    import numpy as np

    before = torch.get_rng_state()
    first, second = values(run(lambda: (torch.rand(1).item(), random.random(), np.random.rand())))
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert torch.equal(before, torch.get_rng_state())


def test_ranks_share_the_cores():
    assert (
        values(run(torch.get_num_threads)) == [int(os.environ.get("OMP_NUM_THREADS", max(machine.cores() // 2, 1)))] * 2
    )


def test_a_trial_works_after_this_process_has_used_its_thread_pool():
    torch.randn(512, 512) @ torch.randn(512, 512)
    assert values(run(lambda: (torch.ones(512, 512) @ torch.ones(512, 512))[0, 0].item(), nprocs=1)) == [512]


def test_dataloader_workers_run_classes_that_exist_only_here():
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index**2

    assert values(run(lambda: torch.cat(list(DataLoader(Squares(), num_workers=1))).tolist()))[1] == [0, 1, 4, 9]


def test_a_returned_wrapper_comes_back_as_its_module():
    assert isinstance(values(run(lambda: replica()[0]))[0], nn.Sequential)


def test_a_module_edited_on_disk_is_picked_up(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    file = tmp_path / "edited_between_trials.py"
    file.write_text("def answer(): return 1\n")
    module, written = importlib.import_module(file.stem), file.stat().st_mtime
    assert values(run(module.answer)) == [1, 1]
    file.write_text("def answer(): return 2\n")
    os.utime(file, (written, written))
    assert values(run(module.answer)) == [2, 2]


def test_environment_and_folder_follow_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAVOUR", "plum")
    assert values(run(lambda: (os.getcwd(), os.environ["FLAVOUR"])))[0] == (str(tmp_path), "plum")


def test_a_script_runs_as_main_with_its_arguments_and_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'hello'\n")
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch.distributed as dist, neighbour\n"
        "if __name__ == '__main__':\n"
        "    assert not dist.is_initialized()\n"
        "    dist.init_process_group('gloo')\n"
        "    print(neighbour.WORD, dist.get_rank(), sys.argv[1:])\n"
        "    sys.exit(0)\n"
    )
    trial = run(script, "--epochs", 2)
    assert_healthy(trial)
    assert "hello 1 ['--epochs', '2']" in trial.ranks[1].log


def test_a_cell_ships_only_the_variables_that_it_reads_before_setting():
    namespace = {"__name__": "__main__", "model": threading.Lock(), "step": threading.Lock(), "scale": 10, "total": 1}
    cell = cell_target("model = 2\nfor step in range(3):\n    total += step\nmodel * scale + total + rank", namespace)
    assert values(run(cell)) == [24, 25]
    assert namespace["total"] == 1


def test_what_cannot_be_shipped_is_named_by_its_path():
    trial = run(lambda job: None, types.SimpleNamespace(guard=threading.RLock()))
    assert not trial.ok
    assert trial.findings[0].paths == ("args[0].guard",)


def test_what_cannot_be_loaded_in_a_rank_is_named_by_its_path():
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"{loss} at {step}")

    trial = run(lambda last: None, kwargs={"last": Diverged(1, 2)})
    assert [finding.paths for finding in trial.findings] == [("kwargs['last']",)]


def test_globals_that_only_a_class_body_reads_and_submodules_that_only_inner_code_names_are_shipped():
    namespace = {"__name__": "__main__", "WIDTH": 3}
    exec(
        "import xml.dom.minidom\n"
        "def train():\n"
        "    class Settings:\n"
        "        width = WIDTH\n"
        "    return Settings.width, (lambda: xml.dom.minidom.__name__)()",
        namespace,
    )
    assert values(run(namespace["train"], nprocs=1)) == [(3, "xml.dom.minidom")]


def test_what_cannot_come_back_is_named_by_its_path():
    trial = run(lambda rank: {"loss": 1, "guard": threading.Lock() if rank else None})
    assert (trial.findings[0].paths, trial.findings[0].ranks) == (("value['guard']",), (1,))
    assert trial.ranks[0].value == {"loss": 1, "guard": None}


def test_only_loopback_listens():
    def listening():
        dist.new_group([0, 1])
        family = [psutil.Process(), psutil.Process().parent()]
        return {link.laddr.ip for each in family for link in each.net_connections() if link.status == "LISTEN"}

    assert values(run(listening)) == [{"127.0.0.1"}] * 2


def test_two_trials_at_once_do_not_clash():
    def train(offset, rank):
        total = torch.tensor(offset + rank)
        dist.all_reduce(total)
        return total.item()

    results = {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: run(train, n)})) for n in (10, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {offset: values(trial) for offset, trial in results.items()} == {10: [21, 21], 20: [41, 41]}


def test_sixteen_ranks_find_the_odd_one():
    def train(rank):
        model, optimizer = replica()
        optimizer.param_groups[0]["lr"] = 0.2 if rank == 11 else 0.1
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()

    finding = only(run(train, nprocs=16), "replica-divergence")
    assert finding.ranks == (11,)
    assert "ranks 0-10, 12-15" in finding.message


def test_a_saved_trial_opens_whole(tmp_path):
    trial = run(lambda rank: print("é", rank) or 1 / rank)
    loaded = dn.load(trial.save(tmp_path / "trial.json"))
    assert loaded == trial
    assert loaded.ranks[1].value_summary == "1.0"
    assert str(loaded) == str(trial)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"nprocs": 0}, "1 or more"),
        ({"nprocs": 2.5}, "number of ranks"),
        ({"nprocs": True}, "number of ranks"),
        ({"nprocs": 1_000_000}, "GiB of memory"),
        ({"strategy": "dpp"}, "Did you mean"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
        ({"timeout": float("nan")}, "seconds above 0"),
        ({"args": torch.ones(2)}, r"args=\(value,\)"),
        ({"args": (1,)}, "too many positional"),
        ({"target": 3}, "Cannot run an int"),
        ({"target": "no_such_script.py"}, "No such file"),
        ({"nodes": "ssh gpu1"}, "list of command prefixes"),
        ({"nodes": ["env", "env"]}, "master_addr"),
        ({"master_addr": "gpu1"}, "nodes="),
    ],
)
def test_a_wrong_call_names_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        dn.trial(**{"target": lambda: None} | call)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_refused():
    with pytest.raises(ValueError, match="needs a GPU"):
        dn.trial(lambda: None, device="cuda")


SWEEP = """
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import ddp_notebook as dn

class Score(int):
    pass

def train(rank):
    return pickle.loads(pickle.dumps(Score(rank)))

def attempt():
    trial = dn.trial(train, device="cpu")
    return [(type(rank.value) is Score, rank.value) for rank in trial.ranks] if trial.ok else str(trial)

if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(attempt).result())
"""


def test_a_spawned_worker_can_run_a_trial_of_its_scripts_function(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    done = subprocess.run([sys.executable, "sweep.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[(True, 0), (True, 1)]\n"), done.stdout + done.stderr
