"""Reproductions that a real kernel wrote, run in a new kernel that cannot import this package."""

import json

import nbformat
import pytest
import yaml
from live_kernel import Kernel

import ddp_notebook

pytestmark = pytest.mark.kernel
TOKEN = "ghp_" + "Zq8Lw3Xv7Rt1" * 3
HIDE_PACKAGE = "import sys\n\nsys.modules['ddp_notebook'] = None\n"
CELLS = [
    "%load_ext ddp_notebook",
    "import json, threading, torch\nimport torch.distributed as dist\nimport ddp_notebook as dn\nfrom torch import nn",
    f"token = {TOKEN!r}",
    "unrelated = json.dumps([1, 2])\n!touch ran_a_shell",
    "from parts.layers import make_layer",
    "model = nn.Sequential(make_layer())\nmodel.access_token = token\nmodel.source = 'rows.csv'",
    "print(model)\nunrelated_too = nn.Linear(1, 1)",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "parts").mkdir()
    (folder / "parts/__init__.py").touch()
    (folder / "parts/sizes.py").write_bytes(b"# coding: latin-1\r\nWIDTH = 2  # \xe9\r\n")
    layers = "from torch import nn\nfrom .sizes import WIDTH\n\ndef make_layer():\n    return nn.Linear(WIDTH, 2)\n"
    (folder / "parts/layers.py").write_text(layers, encoding="utf-8-sig")
    (folder / "parts/unrelated.py").touch()
    (folder / "rows.csv").touch()
    return folder


@pytest.fixture(scope="module")
def kernel(home):
    with Kernel(home) as kernel:
        for cell in CELLS:
            kernel.run(cell)
        yield kernel


def code_of(folder):
    notebook = nbformat.read(folder / "reproduction.ipynb", as_version=4)
    nbformat.validate(notebook)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def last_cell_elsewhere(folder, tmp_path):
    """Runs the notebook alone, as Colab would open it."""
    (tmp_path / "sitecustomize.py").write_text(HIDE_PACKAGE)
    everything = "".join(file.read_text() for file in folder.rglob("*") if file.is_file())
    assert TOKEN[:12] not in everything
    assert "unrelated" not in everything
    *first, last = code_of(folder)
    with Kernel(tmp_path, env={"PYTHONPATH": str(tmp_path)}) as stranger:
        assert "ModuleNotFoundError" in stranger.run("import ddp_notebook", may_raise=True).error
        for cell in first:
            stranger.run(cell)
        return stranger.run(last, may_raise=True)


def test_check_failure_fails_the_same_way(kernel, home, tmp_path):
    kernel.run(
        "held = nn.Sequential(model)\nheld.lock = threading.Lock()\n1 / 0\nheld.never = unrelated", may_raise=True
    )
    kernel.run("%ddp_check held")
    told = kernel.run("%ddp_repro lock --repo someone/bug").text
    assert "<SECRET_1> (GitHub Token)" in told
    assert "Data left out: rows.csv" in told
    assert last_cell_elsewhere(home / "lock", tmp_path).error == "TypeError: cannot pickle '_thread.lock' object"
    notebook = json.loads((home / "lock/reproduction.ipynb").read_text())
    findings, picture = (output["data"] for output in notebook["cells"][-1]["outputs"])
    assert "held.lock" in findings["text/plain"]
    assert "<svg" in picture["image/svg+xml"]
    assert "<img" in picture["text/html"]  # which an untrusted notebook shows
    assert notebook["metadata"]["reproduction"] == {"version": 1}
    issue = (home / "lock/ISSUE.md").read_text()
    assert "colab.research.google.com/github/someone/bug/blob/main/reproduction.ipynb" in issue
    assert all(part in issue for part in ("## Findings", "## Traceback", "| torch |", "mybinder.org/v2/gh/someone/bug"))
    binder = yaml.safe_load((home / "lock/binder/environment.yml").read_text())
    assert binder["dependencies"][1].startswith("pytorch-cpu=2.")


def test_ranks_exception_fails_the_same_way(kernel, home, tmp_path):
    kernel.run(
        "def train(rank, label):\n"
        "    print('signing in with', token)\n"
        "    dist.init_process_group('nccl')\n"
        "    output = nn.parallel.DistributedDataParallel(model)(torch.ones(1, 2))\n"
        "    nn.functional.cross_entropy(output, torch.tensor([label * rank])).backward()"
    )
    kernel.run("result = dn.trial(train, args=(7,), device='cpu')\ndn.reproduce(result, 'label')")
    cell = last_cell_elsewhere(home / "label", tmp_path)
    assert "[rank1]: IndexError: Target 7 is out of bounds" in cell.error
    assert "signing in with <SECRET_1>" in (home / "label/ISSUE.md").read_text()


def test_deadlock_hangs_the_same_way_until_its_time_limit(kernel, home, tmp_path):
    kernel.run(
        "%%ddp_trial --device cpu\nif rank == 0:\n    dist.all_reduce(model[0].bias.data)\nelse:\n    dist.barrier()"
    )
    kernel.run("%ddp_repro hang")
    cell = last_cell_elsewhere(home / "hang", tmp_path)
    assert cell.error.startswith("TimeoutError")
    assert "in all_reduce" in cell.text or "in barrier" in cell.text


def test_minimising_drops_what_the_failure_does_not_need_and_runs_no_shell_escape(kernel, home):
    kernel.run("box = {}\nbox['harmless'] = 1\nbox['lock'] = threading.Lock()")
    kernel.run(f"for name in 'a':\n    !touch {home}/ran_again\n    box[name] = 2")
    (home / "ran_again").unlink()
    told = kernel.run("dn.reproduce(dn.check(box, transport='pickle'), 'small', minimise=True)").text
    assert "Verified" in told
    assert "Minimised from 5 statements to 3" in told
    assert "harmless" not in "".join(code_of(home / "small"))
    assert not (home / "ran_again").exists()


def test_verifying_says_when_the_failure_does_not_appear(kernel):
    kernel.run("hidden = []\nexec('hidden.append(threading.Lock())')\n%ddp_check hidden --transport pickle")
    assert "ran to its end without a failure" in kernel.run("%ddp_repro passes --verify").text


def test_data_parallel_failure_says_that_it_needs_two_gpus(kernel, home):
    kernel.run("class Counting(nn.Linear):\n    def forward(self, x):\n        return super().forward(x), len(x)")
    kernel.run("%ddp_trial Counting(2, 2)(torch.ones(4, 2)) --strategy dp --device cpu")
    assert "needs two GPUs" in kernel.run("%ddp_repro dp").text
    assert code_of(home / "dp")[-1].endswith("torch.nn.DataParallel((Counting(2, 2)).cuda())(torch.ones(4, 2))")


def test_call_inside_a_function_is_traced_by_its_object(kernel, home):
    kernel.run("kept = [threading.Lock()]\ndef look(thing):\n    return dn.check(thing, transport='deepcopy')")
    kernel.run("dn.reproduce(look(kept), 'inner')")
    assert code_of(home / "inner")[-1].endswith("copy.deepcopy(kept)")
    assert "no variable" in kernel.run("dn.reproduce(look([threading.Lock()]), 'other')", may_raise=True).error


def test_folder_is_not_overwritten_unasked(kernel, home):
    (home / "mine").mkdir()
    (home / "mine/ISSUE.md").write_text("mine")
    kernel.run("report = dn.check(threading.Lock(), transport='pickle')")
    assert "--overwrite" in kernel.run("dn.reproduce(report, 'mine')", may_raise=True).error
    assert (home / "mine/ISSUE.md").read_text() == "mine"
    assert "holds ISSUE.md" in kernel.run("dn.reproduce(report, 'mine', overwrite=True)", may_raise=True).error
    assert [path.read_text() for path in (home / "mine").iterdir()] == ["mine"]


def test_only_what_an_export_wrote_is_overwritten(kernel, home):
    kernel.run("locked = [model, threading.Lock()]\nreport = dn.check(locked)")
    own = (home / "parts/layers.py").read_bytes()
    assert "parts/layers.py" in kernel.run("dn.reproduce(report, '.', overwrite=True)", may_raise=True).error
    assert (home / "parts/layers.py").read_bytes() == own
    assert not (home / "ISSUE.md").exists()

    kernel.run("dn.reproduce(report, 'twice')")
    (home / "twice/notes.txt").write_text("mine")
    kernel.run("dn.reproduce(report, 'twice', overwrite=True)")
    (home / "twice/parts/sizes.py").write_text("WIDTH = 3")
    assert "parts/sizes.py" in kernel.run("dn.reproduce(report, 'twice', overwrite=True)", may_raise=True).error
    kernel.run("report = dn.check(threading.Lock(), transport='pickle')\ndn.reproduce(report, 'twice', overwrite=True)")
    assert sorted(path.name for path in (home / "twice").rglob("*.[pt][yx]*")) == ["notes.txt", "sizes.py"]


def test_what_every_kernel_starts_with_is_not_called_undefined(kernel):
    kernel.run("opened = [open('log.txt', 'w'), exit, Out]\n%ddp_check opened --transport pickle")
    assert "defines Out." in kernel.run("%ddp_repro opened_bug").text


def test_secret_that_only_the_code_names_goes_from_every_file(kernel, home):
    kernel.run(
        "user, passphrase = 'bob', 'marigold'\n"
        "class Sealed:\n"
        "    def __reduce__(self):\n"
        "        raise TypeError(f'{user} came with {passphrase} today')\n"
        "sealed = {passphrase: Sealed(), 'note': 'x' * 30 + ' ' + passphrase}\n"
        "%ddp_check sealed --transport pickle"
    )
    told = kernel.run("%ddp_repro sealed_bug --verify").text
    assert "Verified" in told
    texts = {file.name: file.read_text() for file in (home / "sealed_bug").rglob("*") if file.is_file()}
    assert "SECRET_" in texts["picture.svg"]
    assert "came with <SECRET_" in texts["ISSUE.md"]
    assert "mari" not in told + "".join(texts.values())


def test_magic_shows_redacted_lines_and_no_path_object(kernel, home):
    kernel.run("shown = [token, threading.Lock()]\n%ddp_check shown")
    told = kernel.run("%ddp_repro shown_bug").text
    assert "    token = '<SECRET_1>'" in told
    assert "Path(" not in told
    assert "token = '<SECRET_1>'" in (home / "shown_bug/ISSUE.md").read_text()
    assert kernel.run("path = %ddp_repro shown_bug --overwrite\nprint(path.is_file())").text.strip().endswith("True")
    assert "Path('shown_bug')" in kernel.run("path.parent").text


@pytest.mark.parametrize("prefix", ["", "%time "])
def test_statement_that_raised_is_kept_when_it_made_the_culprit(kernel, home, prefix):
    kernel.run("job = nn.Identity()\ndef fit(job):\n    job.guard = threading.Lock()\n    raise RuntimeError")
    kernel.run("job = mistyped", may_raise=True)
    kernel.run(prefix + "fit(job)", may_raise=True)
    kernel.run("%ddp_check job")
    told = kernel.run("%ddp_repro raised --overwrite --verify").text
    assert "Verified" in told
    assert "mistyped" not in told + "".join(code_of(home / "raised"))


def test_modules_comparison_is_verified_and_brings_its_verdict(kernel, home):
    kernel.run(
        "class Summed(nn.Linear):\n    def forward(self, x):\n        return 99 * super().forward(x).square().sum()\n"
        "summed, batch = Summed(2, 2), torch.randn(4, 2)\n%ddp_compare --device cpu summed(batch)"
    )
    assert "Verified" in (told := kernel.run("%ddp_repro summed_bug --verify").text), told
    assert "a summed loss" in (home / "summed_bug/ISSUE.md").read_text()


def test_class_from_a_cell_is_verified(kernel):
    kernel.run("class Tiny(nn.Linear):\n    pass\n\ntiny = Tiny(2, 2)\n%ddp_check tiny")
    assert "Verified" in (told := kernel.run("%ddp_repro tiny_bug --verify").text), told


def test_what_cannot_be_reproduced_is_refused_and_nothing_is_written(tmp_path):
    report = ddp_notebook.check(lambda: 1, transport="pickle")
    for result, options, words in [
        (report, {}, "no kernel history"),
        (ddp_notebook.load(report.save(tmp_path / "report.json")), {}, "loaded from a file"),
        (ddp_notebook.environment(), {}, "result of check, trial or compare"),
        (report, {"repo": "someone/bug) [x](y"}, "owner/name"),
        (report, {"budget": 0}, "above zero"),
    ]:
        with pytest.raises(ValueError, match=words):
            ddp_notebook.reproduce(result, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_seeded_notebook_gives_the_ranks_the_same_draws(kernel, home, tmp_path):
    kernel.run(
        "import random, numpy\nrandom.seed(3); numpy.random.seed(3); torch.manual_seed(3)\nskipped = torch.rand(5)"
    )
    kernel.run("def draw():\n    raise ValueError(random.random(), numpy.random.rand(), torch.rand(1).item())")
    kernel.run("drawn = dn.trial(draw)\ndn.reproduce(drawn, 'seeded')")
    said = kernel.run("print(drawn.findings[0].traceback.splitlines()[-1])").text.strip()
    assert said.startswith("ValueError: (0.")
    assert said in last_cell_elsewhere(home / "seeded", tmp_path).error


def test_cell_on_live_ranks_brings_the_cells_before_it(kernel):
    kernel.run("%ddp_start")
    kernel.run("%%ddp\nwidth = 2 + rank")
    kernel.run("%%ddp\nnn.Linear(2, 2)(torch.ones(width))")
    kernel.run("%ddp_stop")
    assert "Verified" in (told := kernel.run("%ddp_repro live --verify").text), told


def test_difference_of_a_loop_that_resumes_by_its_own_code_is_verified(kernel):
    kernel.run("""
def forgets(rank, start=None):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if start:
        model.load_state_dict(torch.load(start))
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(2) + rank).square().sum().backward()
        optimizer.step()
        if rank == 0:
            torch.save(model.state_dict(), "last.pt")
""")
    kernel.run("%ddp_compare --resume-at 2 --steps 4 --resume-args \"start='last.pt'\" forgets")
    assert "Verified" in (told := kernel.run("%ddp_repro own --verify").text), told


def test_difference_of_a_resumed_run_is_verified(kernel):
    kernel.run("""
import lightning as L

class Forgetful(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(2, 1), 0

    def training_step(self, batch, _):
        self.seen += 1
        return self.layer(batch).mean() * self.seen

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

forgetful, rows = Forgetful(), torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2), 2)
fitter = L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
""")
    kernel.run("%ddp_compare --resume-at 2 --steps 4 fitter.fit(forgetful, rows)")
    assert "Verified" in (told := kernel.run("%ddp_repro resumed --verify").text), told
