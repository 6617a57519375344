"""From the error to a fix: a bare %ddp_check, and %ddp_fix."""

import nbformat
import pytest

pytestmark = pytest.mark.kernel

SETUP = """
import copy, multiprocessing, pickle, yaml
settings = {"depth": 3}
run = types.SimpleNamespace(hooks=[types.SimpleNamespace(guard=threading.Lock())])
def save(things):
    return pickle.dumps(things)
"""


def found(kernel):
    kernel.run("report = %ddp_check")
    return kernel.value("report.trees[0].transport, *[path for f in report.findings for path in f.paths]")


@pytest.mark.parametrize(
    ("failing", "transport"),
    [
        ("pickle.dumps(run)", "pickle"),
        ("pickle.dumps({'settings': settings, 'run': run})", "pickle"),
        ("save(run)", "pickle"),
        ("for _ in range(2):\n    twin = copy.deepcopy(\n        run,\n    )", "deepcopy"),
        ("yaml.dump([settings, run])", "yaml"),
        ("torch.save({'run': run}, 'run.pt')", "pickle"),
        ("multiprocessing.get_context('spawn').Process(target=print, args=(settings, run)).start()", "spawn"),
        ("try:\n    pickle.dumps(run)\nexcept TypeError as error:\n    raise OSError('no') from error", "pickle"),
    ],
)
def test_it_checks_what_failed_under_the_users_name_for_it(kernel, failing, transport):
    kernel.run(SETUP)
    assert kernel.run(failing, may_raise=True).error
    kernel.run("%ddp_check --no-such-flag", may_raise=True)
    assert found(kernel) == (transport, "run.hooks[0].guard")


def test_a_trainers_checkpoint_is_traced_to_the_trainer(kernel):
    kernel.run(
        """
import lightning
class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
    def on_save_checkpoint(self, checkpoint):
        checkpoint["guard"] = threading.RLock()
fitter = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, accelerator="cpu")
"""
    )
    assert (
        "cannot pickle"
        in kernel.run("fitter.fit(Noting(), torch.utils.data.DataLoader([torch.ones(1)]))", may_raise=True).error
    )
    transport, path = found(kernel)
    assert (transport, path[:6]) == ("checkpoint", "fitter")


@pytest.mark.parametrize("is_checked_first", [True, False])
@pytest.mark.parametrize(
    "failing", ["with open('run.pkl', 'wb') as f:\n    pickle.dump(run, f)", "torch.save(run, 'r.pt')"]
)
def test_after_the_fix_it_stays_with_its_object_and_transport(kernel, failing, is_checked_first):
    kernel.run(SETUP)
    kernel.run(failing, may_raise=True)
    kernel.run(f"report = %ddp_check {'' if is_checked_first else 'run -t pickle'}")
    kernel.run(kernel.value("report.fix_cell"))
    assert (found(kernel), kernel.value("report.name")) == (("pickle",), "run")


def test_it_follows_a_variable_that_is_built_again_until_there_is_a_new_error(kernel):
    kernel.run(SETUP + "copy.deepcopy(run)", may_raise=True)
    assert found(kernel) == ("deepcopy", "run.hooks[0].guard")
    kernel.run("run = types.SimpleNamespace(other=threading.Lock())")
    assert found(kernel) == ("deepcopy", "run.other")
    kernel.run("settings['guard'] = threading.Lock()\nyaml.dump(settings)", may_raise=True)
    assert found(kernel) == ("yaml", "settings['guard']")


SAVES = """
import lightning
class Saving(lightning.LightningModule):
    def __init__(self, guard):
        super().__init__()
        self.save_hyperparameters()
"""


def test_a_failure_in_save_hyperparameters_is_mended_in_the_argument(kernel):
    kernel.run(SETUP + SAVES)
    kernel.run("saving = Saving(run.hooks)", may_raise=True)
    assert found(kernel) == ("deepcopy", "run.hooks[0].guard")
    kernel.run(kernel.value("report.fix_cell"))
    kernel.run("saving = Saving(run.hooks)")


def test_what_only_the_failed_call_had_gets_no_cell_and_is_reproduced_by_that_call(kernel, tmp_path):
    kernel.run(SAVES)
    kernel.run("for _ in range(2):\n    saving = Saving(threading.Lock())", may_raise=True)
    assert found(kernel) == ("deepcopy", "self.hparams['guard']")
    assert kernel.value("report.fix_cell") == ""
    assert "existed only inside the call" in kernel.run("%ddp_fix").text
    assert "ignore=['guard']" in kernel.value("report.findings[0].fix")
    kernel.run(f"path = %ddp_repro {tmp_path / 'bug'}")
    cells = [cell.source for cell in nbformat.read(kernel.value("str(path)"), 4).cells if cell.cell_type == "code"]
    code = "\n".join(cell for cell in cells if not cell.startswith(("%", "!")))
    assert "TypeError: cannot pickle" in kernel.run(f"exec({code!r}, {{'__name__': '__main__'}})", may_raise=True).error


def test_another_kind_of_error_asks_for_a_name(kernel):
    kernel.run("1 / 0", may_raise=True)
    assert "a ZeroDivisionError, does not show an object being sent" in kernel.run("%ddp_check", may_raise=True).text


def test_the_fix_goes_into_the_next_cell_and_is_not_run(kernel):
    kernel.run(SETUP + "offered = []\nget_ipython().set_next_input = offered.append")
    kernel.run("%ddp_check run -t pickle")
    assert "The cell below mends run" in kernel.run("%ddp_fix").text
    assert kernel.run("pickle.dumps(run)", may_raise=True).error
    kernel.run(kernel.value("offered[0]"))
    assert kernel.value("pickle.loads(pickle.dumps(run)).hooks[0].guard.acquire()")
    assert "nothing to fix" in kernel.run("%ddp_check run -t pickle\n%ddp_fix").text


@pytest.mark.parametrize("typed", ["$run", "${run}", "$which", "run;", "run -t spawn;  # again", "$run.hooks[0];"])
def test_dollars_and_semicolons_are_taken_as_ipython_users_mean_them(kernel, typed):
    kernel.run(SETUP + "which = 'run'")
    kernel.run(f"report = %ddp_check {typed}")
    assert kernel.value("report.findings[0].paths") == ("run.hooks[0].guard",)


@pytest.mark.parametrize("name", ["check", "fix", "trial", "compare", "repro", "env"])
def test_each_magic_has_help(kernel, name):
    assert f"usage: %ddp_{name}" in kernel.run(f"%ddp_{name} --help").text
