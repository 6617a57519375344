"""Each remedy is chosen for its case, and its cell leaves the object working here and after the real transport."""

from typing import NamedTuple

import fixing
import pytest

from ddp_notebook._check.mending import remedies


class Example(NamedTuple):
    remedy: str
    transport: str
    source: str  # leaves a `job`
    there: str  # holds of its copy
    here: str = ""  # holds of the original after that; by default the same
    later: str = ""  # runs between the cell and the sending


TIED = """
class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(3, 2, bias=False)
        self.head = self.embed.weight.t()
    def gradient(self):
        self.zero_grad()
        self.head.sum().backward()
        return self.embed.weight.grad.sum().item()
job = Tied()"""
MODULE = """
open("{0}.py", "w").write({1!r})
import importlib
importlib.invalidate_caches()
import {0}
"""

EXAMPLES = {
    "a lock in a frozen dataclass": Example(
        "make_again",
        "spawn",
        """
import dataclasses
@dataclasses.dataclass(frozen=True)
class Job:
    guard: object
guard = threading.RLock()
job = Job(guard)""",
        "job.guard.acquire()",
        "job.guard is guard and vars(job) == {'guard': guard}",
    ),
    "a queue and an event that change later": Example(
        "make_again",
        "pickle",
        "job = Box(todo=queue.Queue(), done=threading.Event(), own=threading.local())\njob.todo.put(1)",
        "[job.todo.get_nowait() for _ in 'ab'] == [1, 2] and job.done.is_set() and job.own.n == 3",
        later="job.todo.put(2); job.done.set(); job.own.n = 3",
    ),
    "a file that is read on, and a database that grows": Example(
        "make_again",
        "spawn",
        """
open("rows.txt", "w").write("1\\n2\\n3\\n")
job = Box(rows=open("rows.txt"), db=sqlite3.connect(":memory:"))
job.db.execute("create table t(n)")""",
        "job.rows.readline() == '2\\n' and job.db.execute('select n from t').fetchall() == [(5,)]",
        later="job.rows.readline(); job.db.execute('insert into t values (5)')",
    ),
    "a log that both sides write": Example(
        "make_again",
        "cloudpickle",
        "log = open('log.txt', 'w')\nprint('first', file=log)\njob = [log]",
        "print('second', file=job[0]) is None",
        "print('third', file=log, flush=True) or open('log.txt').read().split() == ['first', 'second', 'third']",
    ),
    "a weak reference": Example(
        "weak_reference", "pickle", "job = Box(part={1})\njob.ref = weakref.ref(job.part)", "job.ref() is job.part"
    ),
    "a library's object with a lock inside": Example(
        "library_internals", "pickle", "import logging\njob = Box(handler=logging.Handler(7))", "job.handler.level == 7"
    ),
    "a shared value with another holder": Example(
        "spawn_context",
        "spawn",
        "fork = multiprocessing.get_context('fork')\njob = Box(n=fork.Value('i', 1), todo=fork.Queue())\n"
        "monitor = Box(n=job.n)",
        "job.n.value == 1 and not setattr(job.n, 'value', 7) and job.todo.get(timeout=60) == 5",
        "monitor.n is job.n and monitor.n.value == 7",
        later="job.todo.put(5)",
    ),
    "a view of a dictionary": Example(
        "equivalent",
        "pickle",
        "table = {'a': 1}\njob = Box(names=table.keys())",
        "list(job.names) == ['a', 'b']",
        later="table['b'] = 2",
    ),
    "a generator that has not started": Example(
        "finite_iterator",
        "deepcopy",
        "SCALE = 1\njob = Box(rows=(SCALE * n for n in range(3)))",
        "list(job.rows) == [5, 10]",
        later="SCALE = 5; next(job.rows)",
    ),
    "a zip of generators": Example(
        "finite_iterator", "pickle", "job = Box(rows=zip((n for n in [1]), 'a'))", "list(job.rows) == [(1, 'a')]"
    ),
    "a dtype": Example("yaml_name", "yaml", "job = {'d': torch.half}", "'float16' in job", "job['d'] is torch.half"),
    "TorchScript": Example(
        "script_module", "pickle", "job = Box(net=torch.jit.script(torch.nn.ReLU()))", "job.net(torch.ones(())) == 1"
    ),
    "a tied weight": Example("without_graph", "deepcopy", TIED, "job.gradient() == 6"),
    "a tied weight in a new process": Example("without_graph", "spawn", TIED, "job.gradient() == 6"),
    "a loss in a dictionary": Example(
        "without_graph",
        "deepcopy",
        "weight = torch.ones((), requires_grad=True)\njob = {'loss': 2 * weight}",
        "job['loss'] == 2 and not job['loss'].requires_grad",
        "job['loss'].backward() or weight.grad == 2",
    ),
    "a weight that each forward pass computes": Example(
        "without_graph",
        "deepcopy",
        "job = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))",
        "job(torch.ones(2)).sum().backward() or job.weight_v.grad is not None",
        later="job(torch.ones(2))",
    ),
    "a tensor that maps a file": Example(
        "clone",
        "spawn",
        "mapped = torch.from_file('table.bin', shared=True, size=4).fill_(1)\njob = Box(table=mapped)",
        "job.table.sum() == 4",
        "job.table is mapped",
    ),
    "a seeded generator": Example(
        "share_by_name",
        "spawn",
        "torch.multiprocessing.set_sharing_strategy('file_descriptor')\njob = [torch.Generator().manual_seed(2)]",
        "job[0].initial_seed() == 2",
    ),
    "a resolver": Example(
        "resolve",
        "cloudpickle",
        """
from omegaconf import OmegaConf
OmegaConf.register_new_resolver("twice", lambda value: 2 * value, replace=True)
class Table:
    def __getstate__(self):
        return self.config
    def __setstate__(self, config):
        self.config, self.rows = config, config.rows
job = Table()
job.config = OmegaConf.create({"batch": 4, "rows": "${twice:${batch}}"})""",
        "job.config.rows == 10",
        later="job.config.batch = 5",
    ),
    "a long chain": Example(
        "far_end_first",
        "pickle",
        "job = Box(head=None)\nfor n in range(5000):\n    job.head = Box(n=n, next=job.head)",
        "job.head.next.n == 4998",
    ),
    "arguments and a NumPy number in a checkpoint": Example(
        "allow",
        "checkpoint",
        "import argparse, numpy\njob = {'args': argparse.Namespace(lr=1), 'best': numpy.float64(2)}",
        "job['args'].lr == 1 and job['best'].item() == 2",
    ),
    "a decorator without wraps": Example(
        "alias",
        "pickle",
        MODULE.format("decorated", "def d(f):\n    return lambda: f() + 1\n@d\ndef one():\n    return 1\n")
        + "job = [decorated.one]",
        "job[0]() == 2",
    ),
    "an optimizer under a scheduler": Example(
        "unpatch",
        "pickle",
        """
class Kept(torch.optim.SGD):
    def __getstate__(self):
        return dict(vars(self))
job = Kept([torch.ones(1, requires_grad=True)], lr=1)
scheduler = torch.optim.lr_scheduler.StepLR(job, 1)""",
        "job.step() is None",
    ),
    "closures from a loop, in a tuple, and a later global": Example(
        "replace",
        "spawn",
        "EPOCHS = 1\ndef make(n):\n    return lambda: n * EPOCHS\njob = Box(steps=tuple(make(n) for n in (1, 2)))",
        "[step() for step in job.steps] == [100, 200]",
        later="EPOCHS = 100",
    ),
    "a closure that keeps state, with another holder": Example(
        "replace",
        "pickle",
        """
def counter(start):
    def advance():
        nonlocal start
        start += 1
        return start
    return advance
advance = counter(0)
job = Box(advance=advance)""",
        "job.advance() == 2",
        later="advance()",
    ),
    "a class, whose globals change later": Example(
        "publish",
        "spawn",
        """
EPOCHS, TABLE, GUARD, pick = 1, bytearray(3), threading.Lock(), min
def total():
    with GUARD:
        return EPOCHS + len(TABLE)
class Job:
    floor = 0
    def work(self):
        return pick(total(), 0) + self.floor + len(self.rows)
Job.rows = bytearray(1)
job = Job()""",
        "job.work() == 1106",
        later="EPOCHS, TABLE, pick, Job.floor = 100, bytearray(5), max, 1000",
    ),
    "a class that was defined again with other code": Example(
        "publish",
        "pickle",
        "class Job:\n    def work(self):\n        return 1\njob = Job()\n"
        "# %%\nclass Job:\n    def work(self):\n        return 2",
        "job.work() == 1",
    ),
    "a class that was defined again alike": Example(
        "newer",
        "pickle",
        "class Job:\n    size = 1\n    def work(self):\n        return super().__eq__(self)\njob = Job()\n"
        "# %%\n\nclass Job:\n    size = 1\n    def work(self):\n        return super().__eq__(self)",
        "job.work()",
        "type(job) is Job",
    ),
    "a function that was bound by hand": Example(
        "unbind",
        "pickle",
        "def size(self):\n    return self.n\njob = Box(n=2)\njob.measure = types.MethodType(size, job)",
        "job.measure() == 2",
    ),
    "a module off the path": Example(
        "extend_path",
        "spawn",
        "os.mkdir('far')\nopen('far/faraway.py', 'w').write('class Thing: n = 1')\n"
        "sys.path.append('far')\nimport faraway\nsys.path.pop()\njob = faraway.Thing()",
        "job.n == 1",
    ),
    "a generic model": Example(
        "generic",
        "pickle",
        """
import pydantic, typing
T = typing.TypeVar("T")
class Page(pydantic.BaseModel, typing.Generic[T]):
    item: T
def make():
    return Page[int](item=1)
job = [make()]""",
        "job[0].item == 1",
    ),
    "an exception with arguments of its own": Example(
        "exception",
        "pickle",
        "class Late(Exception):\n    def __init__(self, a, b):\n        super().__init__(a + b)\njob = [Late(1, 2)]",
        "job[0].args == (3,)",
    ),
    "a hash that needs state, in a cycle": Example(
        "hashed_early",
        "pickle",
        "class Node:\n    def __hash__(self):\n        return self.n\njob = Node()\njob.n = 1\njob.peers = {job}",
        "job in job.peers",
    ),
    "a __getattr__ that forwards": Example(
        "plain_state",
        "pickle",
        "class Proxy:\n    def __getattr__(self, name):\n        return getattr(self.inner, name)\n"
        "job = Proxy()\njob.inner = Box(n=1)",
        "job.n == 1",
    ),
    "a __getstate__ that adds a view": Example(
        "injected",
        "pickle",
        "class Job:\n    def __getstate__(self):\n        return {'names': {'a': 1}.keys()}\njob = Job()",
        "list(job.names) == ['a']",
        "vars(job) == {}",
    ),
    "a function that mentions cudnn": Example(
        "submodule",
        "cloudpickle",
        "def job():\n    return torch.backends.cudnn.benchmark",
        "job() is False",
    ),
    "a parametrized layer": Example(
        "parametrized",
        "pickle",
        "job = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))",
        "job.weight.shape == (2, 2)",
    ),
    "a socket, in a deep copy": Example(
        "share", "deepcopy", "import socket\njob = Box(wire=socket.socket())", "job.wire.fileno() > 2"
    ),
    "a thread": Example(
        "leave_behind", "pickle", "job = Box(worker=threading.Thread())", "job.worker is None", "job.worker.name"
    ),
    "a queue that only spawn can pass": Example(
        "leave_behind",
        "pickle",
        "job = Box(todo=multiprocessing.get_context('spawn').Queue())",
        "job.todo is None",
        "holds_there(job, 'spawn', 'job.todo.empty()')",
    ),
}

_SIGN_PATCHES = """
from ddp_notebook._check.mending import remedies

def signed(remedy):
    def propose(draft, culprit):
        remedy(draft, culprit)
        draft.patch.lines.append(f"pass  # by {remedy.__name__}.")
    return propose

remedies.BY_KIND.update({kind: list(map(signed, listed)) for kind, listed in remedies.BY_KIND.items()})"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with fixing.kernel_in(tmp_path_factory.mktemp("remedies")) as kernel:
        kernel.run(f"exec({_SIGN_PATCHES!r}, {{}})")
        yield kernel


def test_every_remedy_has_an_example():
    listed = {remedy.__name__ for listed in remedies.BY_KIND.values() for remedy in listed}
    assert listed == {example.remedy for example in EXAMPLES.values()}


@pytest.mark.kernel
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_object_works_on_both_sides(kernel, name):
    remedy, transport, source, there, here, later = EXAMPLES[name]
    fixing.start(kernel, source)
    cell = fixing.cell_for(kernel, transport)
    assert f"# by {remedy}." in cell, cell or kernel.value("report._mender.latest.left")
    assert "ddp_notebook" not in cell
    kernel.run(cell)
    kernel.run(later)
    assert kernel.value(f"ddp_notebook.check(job, transport={transport!r}).findings == ()"), cell
    assert kernel.value(f"holds_there(job, {transport!r}, {there!r})"), cell
    assert kernel.value(f"bool({here or there})"), cell
