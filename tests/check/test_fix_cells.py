"""A fix cell runs as it stands, and the object then works here and in a real spawned process."""

import copy
import gc
import pickle
import threading
import types
import weakref

import pytest
from live_kernel import Kernel

import ddp_notebook

pytestmark = pytest.mark.kernel

# Each leaves a `job` whose `work()` gives 42.
NOTEBOOKS = {
    "a lock in a frozen dataclass, and a global": """
import dataclasses, threading
FACTOR = 6
@dataclasses.dataclass(frozen=True)
class Job:
    guard: object
    def work(self):
        with self.guard:
            return FACTOR * 7
job = Job(threading.RLock())""",
    "closures from a loop, in a tuple": """
import types
def run(steps):
    return sum(step() for step in steps)
class Job:
    def work(self):
        return run(self.steps)
def make(n):
    return lambda: n
job = Job()
job.steps = tuple(make(n) for n in (40, 2))""",
    "a closure that keeps state": """
def counter(start):
    def advance():
        nonlocal start
        start += 0
        return start
    return advance
class Job:
    def work(self):
        return self.advance()
job = Job()
job.advance = counter(42)""",
    "a file that is half read, and a database": """
import sqlite3
open("rows.txt", "w").write("1\\n" + "40\\n" * 9)
class Job:
    def work(self):
        return int(self.rows.readline()) + self.db.execute("select n from t").fetchone()[0]
job = Job()
job.rows, job.db = open("rows.txt"), sqlite3.connect(":memory:")
job.rows.readline()
job.db.executescript("create table t(n); insert into t values (2);")""",
    "a class that was defined twice": """
class Job:
    def work(self):
        return 6 * 7
job = Job()
# %%
class Job:
    def work(self):
        return 42""",
}


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "receiver.py").write_text("def receive(job):\n    assert job.work() == 42\n")
    with Kernel(tmp_path) as kernel:
        kernel.run("import multiprocessing, ddp_notebook, receiver")
        yield kernel


def works_in_a_new_process(kernel):
    kernel.run("child = multiprocessing.get_context('spawn').Process(target=receiver.receive, args=(job,))")
    kernel.run("child.start(); child.join()")
    return kernel.value("child.exitcode") == 0


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_object_works_on_both_sides(kernel, name):
    for source in NOTEBOOKS[name].split("# %%"):
        kernel.run(source)
    cell = kernel.value("ddp_notebook.check(job).fix_cell")
    assert "ddp_notebook" not in cell
    kernel.run(cell)
    assert works_in_a_new_process(kernel), cell
    assert kernel.value("job.work(), ddp_notebook.check(job).ok") == (42, True)


def test_asking_changes_nothing_and_the_cell_spares_a_module_of_the_users(kernel, tmp_path):
    (tmp_path / "notebook_definitions.py").write_text("mine = True\n")
    kernel.run(NOTEBOOKS["a lock in a frozen dataclass, and a global"])
    before = sorted(tmp_path.glob("*.p*"))
    cell = kernel.value("ddp_notebook.check(job).fix_cell")
    assert (sorted(tmp_path.glob("*.p*")), kernel.value("Job.__module__")) == (before, "__main__")
    kernel.run(cell)
    kernel.run(cell)
    assert (tmp_path / "notebook_definitions.py").read_text() == "mine = True\n"
    assert works_in_a_new_process(kernel)


def test_what_a_method_needs_is_not_left_behind_and_the_cell_says_so(kernel):
    kernel.run(
        "import socket, threading\nclass Job:\n    def work(self):\n        return self.wire.fileno()\n"
        "job = Job()\njob.wire, job.guard = socket.socket(), threading.Lock()"
    )
    cell = kernel.value("ddp_notebook.check(job, transport='pickle').fix_cell")
    assert "This leaves job.wire. Job.work uses it" in cell
    kernel.run(cell)
    assert kernel.value("[f.paths for f in ddp_notebook.check(job, name='job', transport='pickle').findings]") == [
        ("job.wire",)
    ]


class Holder:
    pass


def test_only_a_live_report_with_errors_holds_its_object():
    healthy = Holder()
    gone, report = weakref.ref(healthy), ddp_notebook.check(healthy, transport="pickle")
    del healthy
    gc.collect()
    assert (gone(), report.fix_cell) == (None, "")

    report = ddp_notebook.check(types.SimpleNamespace(guard=threading.Lock()), transport="pickle")
    assert "guard" in report.fix_cell
    assert pickle.loads(pickle.dumps(report)).fix_cell == copy.deepcopy(report).fix_cell == ""
