"""No cell is offered that harms the live object or writes a secret, whichever remedy proposes it."""

import copy
import gc
import pickle
import threading
import types
import weakref

import fixing
import pytest

import ddp_notebook

_PROPOSE = """
from unittest import mock
from ddp_notebook._check.mending import remedies

def careless(draft, culprit):
    draft.say("Careless.", *{lines!r})

with mock.patch.dict(remedies.BY_KIND, dict.fromkeys(remedies.BY_KIND, [careless])):
    mending = ddp_notebook.check(job, name="job", transport={transport!r})._mender.again()"""
_FORK, _SPAWN = "multiprocessing.get_context('fork')", "multiprocessing.get_context('spawn')"
_RENEW = f"multiprocessing.synchronize.SemLock.__init__(job.guard, 1, 1, 1, ctx={_SPAWN})"
_WRAP = (
    "class Rows:\n    __iter__ = __next__ = __reduce__ = lambda self: (list, ())\n    __getattr__ = {}.get\n"
    "rows = Rows()\nrows.inner, job.rows = job.rows, rows"
)

# The transport, the notebook, a change that gets the object through, and a word of why it is refused.
HARMFUL = {
    "detaching a tied weight": (
        "deepcopy",
        "weight = torch.ones(2, 2, requires_grad=True)\njob = Box(head=weight.t())",
        "job.head = job.head.detach()",
        "stop learning",
    ),
    "freezing a weight on the way": (
        "pickle",
        "job = Box(net=torch.nn.Linear(1, 1), guard=threading.Lock())",
        "import copyreg; copyreg.pickle(type(job.guard), lambda _: (list, ())); job.net.requires_grad_(False)",
        "would not hold",
    ),
    "a new, empty queue": ("spawn", f"job = Box(todo={_FORK}.Queue())", f"job.todo = {_SPAWN}.Queue()", "replaced"),
    "emptying a list": ("pickle", "job = Box(guards=[threading.Lock()] * 99)", "job.guards.clear()", "would not hold"),
    "a new shared value": ("spawn", f"job = Box(n={_FORK}.Value('i'))", f"job.n = {_SPAWN}.Value('i')", "replaced"),
    "a new lock, where another holds the old": (
        "spawn",
        f"job = Box(guard={_FORK}.Lock())\nenter = job.guard.acquire",
        _RENEW,
        "shared with enter",
    ),
    "a new lock for one that is held": (
        "spawn",
        f"job = Box(guard={_FORK}.Lock())\njob.guard.acquire()",
        _RENEW,
        "use",
    ),
    "a list for a live view": ("pickle", "job = Box(names={}.keys())", "job.names = list(job.names)", "replaced"),
    "taking a generator from its other holder": (
        "pickle",
        "job = Box(rows=(n for n in range(3)))\nreaders = [job.rows]",
        _WRAP,
        "shared with readers",
    ),
    "freezing a global": (
        "cloudpickle",
        "EPOCHS = threading.Lock()\njob = Box(limit=lambda: EPOCHS)",
        "job.limit = types.FunctionType(job.limit.__code__, {'EPOCHS': 1})",
        "other variables",
    ),
    "rebinding a variable": (
        "cloudpickle",
        "guard = threading.Lock()\ndef job():\n    return guard",
        "guard = None",
        "replaced",
    ),
}
TOKEN = "hf_" + "madeUpMadeUp" * 3
# Each leaves a `job` whose `get()` gives the secret.
SECRETS = {
    "a global from the environment": "KEPT = os.environ['SETTING']\nclass Job:\n    get = lambda self: KEPT",
    "a part of one": "KEPT = (os.environ['SETTING'] + '!')[:-1].encode()\nclass Job: get = lambda _: KEPT.decode()",
    "a typed global": f"KEPT = {TOKEN!r}\nclass Job:\n    def get(self):\n        return KEPT",
    "a default": "KEPT = os.environ['SETTING']\nclass Job:\n    def get(self, kept=KEPT):\n        return kept",
    "a class attribute": "class Job:\n    get = lambda self: self.kept\nJob.kept = os.environ['SETTING']",
    "one in a dictionary": "CONFIG = {'a': [os.environ['SETTING']]}\nclass Job:\n    get = lambda _: CONFIG['a'][0]",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fixes")


@pytest.fixture(scope="module")
def kernel(folder):
    with fixing.kernel_in(folder) as kernel:
        yield kernel


def written(folder):
    return "".join(path.read_text(errors="replace") for path in folder.glob("notebook_definitions*"))


@pytest.mark.kernel
@pytest.mark.parametrize("name", HARMFUL)
def test_a_change_that_harms_the_live_object_is_refused(kernel, name):
    transport, source, change, why = HARMFUL[name]
    fixing.start(kernel, source)
    kernel.run(_PROPOSE.format(lines=change.split("\n"), transport=transport))
    cell, left = kernel.value("mending.cell, mending.left")
    assert cell == ""
    assert why in left[0][1]


@pytest.mark.kernel
def test_a_lock_that_a_running_fork_shares_is_not_renewed(kernel):
    fixing.start(kernel, f"import time\njob = Box(n={_FORK}.Value('i'))")
    kernel.run(f"worker = {_FORK}.Process(target=time.sleep, args=(300,), daemon=True)\nworker.start()")
    cell = fixing.cell_for(kernel, "spawn")
    kernel.run("worker.kill(); worker.join()")
    assert "renew_locks" not in cell
    assert "renew_locks" in fixing.cell_for(kernel, "spawn")


@pytest.mark.kernel
def test_a_tensor_through_which_a_copy_could_not_learn_gets_no_cell_and_no_advice_to_detach(kernel):
    fixing.start(
        kernel,
        "class Job:\n    def __init__(self, weight):\n        self.weight, self.doubled = weight, 2 * weight\n"
        "    def work(self):\n        return self.doubled.sum()\njob = Job(torch.ones(2, requires_grad=True))",
    )
    assert fixing.cell_for(kernel, "deepcopy") == ""
    assert "detach" not in kernel.value("report.findings[0].fix").lower()


@pytest.mark.kernel
@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_reaches_the_other_process_and_no_file(kernel, folder, name):
    kernel.run(f"import os; os.environ['SETTING'] = {TOKEN!r}")
    fixing.start(kernel, SECRETS[name] + "\njob = Job()")
    kernel.run(cell := fixing.cell_for(kernel, "spawn"))
    assert TOKEN[8:20] not in cell + written(folder)
    assert kernel.value(f"holds_there(job, 'spawn', 'job.get() == \"{TOKEN}\"')")


@pytest.mark.kernel
def test_a_default_that_is_part_of_a_setting_is_not_written(kernel):
    kernel.run("import os; os.environ['LOGIN'] = 'bob:correct horse'")
    fixing.start(kernel, "WORDS = os.environ['LOGIN'][4:]\ndef job(words=WORDS):\n    return words")
    assert fixing.cell_for(kernel, "spawn") == ""
    assert "environment variable LOGIN" in kernel.value("report._mender.latest.left[0][1]")


@pytest.mark.kernel
def test_a_class_with_a_secret_in_its_source_is_not_written(kernel):
    fixing.start(kernel, "class Job:\n    def work(self):\n        return dict(password='Tr0ub4dor3')\njob = Job()")
    assert fixing.cell_for(kernel, "spawn") == ""
    assert "looks like a secret" in kernel.value("report._mender.latest.left[0][1]")


@pytest.mark.kernel
def test_a_later_global_reaches_a_trials_pickler_and_a_spawned_processs_own_child(kernel):
    fixing.start(kernel, "EPOCHS = 1\nclass Job:\n    def work(self):\n        return EPOCHS\njob = Job()")
    kernel.run(fixing.cell_for(kernel, "spawn"))
    kernel.run("EPOCHS = 100")
    onward = "__import__('fixing').holds_there(job, 'spawn', 'job.work() == 100')"
    assert kernel.value(
        f"holds_there(job, 'spawn', {onward!r}), holds_there(job, 'cloudpickle', 'job.work() == 100')"
    ) == (
        True,
        True,
    )


@pytest.mark.kernel
def test_asking_changes_nothing_and_a_cell_can_run_twice_and_spares_a_module_of_the_users(kernel, folder):
    (folder / "notebook_definitions.py").write_text("mine = True\n")
    fixing.start(kernel, "class Job:\n    pass\njob = Job()\njob.guard, job.one = threading.Lock(), lambda: 1")
    before = written(folder)
    cell = fixing.cell_for(kernel, "spawn")
    assert (written(folder), kernel.value("Job.__module__")) == (before, "__main__")
    kernel.run(cell)
    kernel.run(cell)
    assert (folder / "notebook_definitions.py").read_text() == "mine = True\n"
    assert kernel.value("holds_there(job, 'spawn', 'job.one() == 1')")


@pytest.mark.kernel
def test_what_a_method_needs_is_left_and_another_lock_is_found_as_before(kernel):
    fixing.start(
        kernel,
        "import socket\nclass Job:\n    def work(self):\n        return self.wire.fileno()\n"
        "job = Job()\njob.wire, job.guard = socket.socket(), threading.Lock()",
    )
    kernel.run(cell := fixing.cell_for(kernel, "pickle"))
    assert "This leaves job.wire. Job.work uses it" in cell
    kernel.run("job.other = threading.Lock()")
    found = "[(f.kind, f.paths) for f in ddp_notebook.check(job, name='job', transport='pickle').findings]"
    assert sorted(kernel.value(found)) == [("unpicklable", ("job.other",)), ("unpicklable", ("job.wire",))]


@pytest.mark.kernel
def test_a_second_cell_may_define_the_first_ones_helpers_again(kernel):
    fixing.start(kernel, "job = Box()")
    for name in ("first", "second"):
        kernel.run(f"job.{name} = [threading.Lock(), lambda: 1, (n for n in range(2))]")
        kernel.run(fixing.cell_for(kernel, "pickle"))
    assert kernel.value("holds_there(job, 'pickle', 'job.first[1]() + job.second[1]() + sum(job.second[2]) == 3')")


@pytest.mark.kernel
def test_a_cell_keeps_no_model_alive(kernel):
    fixing.start(kernel, "job = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))")
    kernel.run(fixing.cell_for(kernel, "deepcopy"))
    kernel.run("import gc\ngone = weakref.ref(job)\ndel job, report\ngc.collect()")
    assert kernel.value("gone() is None")


_RANDOM_OBJECTS = """
import random
def culprit(rng):
    # Each is a culprit, and a function that uses it and gives what it should.
    weight, table, n = torch.ones(2, requires_grad=True), {"a": 1}, rng.randrange(9)
    events = queue.Queue()
    events.put(n)
    return rng.choice([
        (threading.RLock(), lambda it: it.acquire()),
        (lambda: n + SHIFT, lambda it: it() == n + SHIFT),
        ((k for k in range(n)), lambda it: list(it) == list(range(n))),
        (table.keys(), lambda it: list(it) == ["a"]),
        (events, lambda it: it.get_nowait() == n),
        (weight.view(2, 1), lambda it: it.requires_grad and it.sum() == 2),
    ])

def nest(rng, value, depth):
    if not depth:
        return value, lambda it: it
    inner, reach = nest(rng, value, depth - 1)
    outer, step = rng.choice([
        ([0, inner], lambda it: it[1]),
        ((inner, "x"), lambda it: it[0]),
        ({"k": inner}, lambda it: it["k"]),
        (Box(a=inner, b=inner), lambda it: it.a if it.a is it.b or torch.is_tensor(it.a) else None),
        (functools.partial(print, inner), lambda it: it.args[0]),
    ])
    return outer, lambda it: reach(step(it))

def build(seed):
    rng, parts, tests = random.Random(seed), [], []
    for index in range(12):
        value, works = culprit(rng)
        part, reach = nest(rng, value, rng.randrange(4))
        parts.append(part)
        tests.append(lambda it, index=index, reach=reach, works=works: bool(works(reach(it.parts[index]))))
    return Box(parts=parts), tests

SHIFT = 1"""


@pytest.mark.kernel
@pytest.mark.parametrize(("seed", "transport"), [(0, "pickle"), (1, "deepcopy"), (2, "pickle"), (3, "deepcopy")])
def test_random_objects_work_as_before_on_both_sides(kernel, seed, transport):
    fixing.start(kernel, f"{_RANDOM_OBJECTS}\njob, tests = build({seed})")
    kernel.run(cell := fixing.cell_for(kernel, transport))
    send = "copy.deepcopy(job)" if transport == "deepcopy" else "pickle.loads(pickle.dumps(job))"
    kernel.run(f"import pickle\nSHIFT = 5\narrived = {send}")
    assert kernel.value("[test(each) for each in (arrived, job) for test in tests]") == [True] * 24, cell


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
