"""What changes in a real notebook reaches its live ranks, or the user is told that it has not."""

import os
import random

import pytest
from live_kernel import Kernel

pytestmark = pytest.mark.kernel

START = """
import copy, dataclasses, importlib, threading, types, numpy, torch, ddp_notebook as dn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
%load_ext ddp_notebook
%ddp_start -n 2
"""


class Notebook:
    def __init__(self, kernel, folder):
        self.kernel, self.folder, self.edits = kernel, folder, 0

    def __call__(self, *cells):
        return [self.kernel.run(cell) for cell in cells][-1]

    def on_ranks(self, source, flags=""):
        """Each rank's value. What the cell showed is kept in `said`."""
        self.said = self(f"%%ddp {flags}\n{source}").text
        is_ok, values, self.notes = self.kernel.value("_.ok, [rank.value for rank in _.ranks], _.notes")
        assert is_ok, self.said
        return values

    def write(self, name, text):
        """Each edit has a later second, by which Python's cached bytecode goes."""
        (self.folder / name).write_text(text)
        self.edits += 2
        os.utime(self.folder / name, (1e9 + self.edits,) * 2)
        self("importlib.invalidate_caches()")
        self.on_ranks("importlib.invalidate_caches()")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with Kernel(folder) as kernel:
        kernel.run(START)
        yield Notebook(kernel, folder)


@pytest.mark.parametrize(
    ("made", "changed", "read"),
    [
        ("config = {'opt': {'lr': 1}}", "config['opt']['lr'] = 2", "{}['opt']['lr']"),
        ("config = [1]", "config.append(2)", "{}[-1]"),
        ("config = {1}", "config.add(2)", "max({})"),
        ("config = types.SimpleNamespace(lr=1)", "config.lr = 2", "{}.lr"),
        ("@dataclasses.dataclass\nclass Config:\n    lr: int\nconfig = Config(1)", "config.lr = 2", "{}.lr"),
        ("class config:\n    lr = 1", "config.lr = 2", "{}.lr"),
        ("class config:\n    def lr(): return 1", "config.lr = lambda: 2", "{}.lr()"),
        ("config = numpy.ones(9000)", "config[777] = 2", "int({}.max())"),
        ("config = torch.ones(9000)", "config.data[777] = 2", "int({}.max())"),
    ],
)
def test_small_data_that_changes_in_place_changes_in_whatever_holds_it_on_the_ranks(notebook, made, changed, read):
    notebook(made)
    assert notebook.on_ranks("holder = [config]\n" + read.format("config")) == [1, 1]
    notebook(changed)
    assert notebook.on_ranks(read.format("holder[0]")) == [2, 2]
    assert not notebook.notes
    assert notebook.on_ranks("holder[0] is config") == [True, True]


def test_a_change_inside_a_part_that_has_a_name_of_its_own_is_sent(notebook):
    notebook("part = types.SimpleNamespace(lr=1)\nwhole = [part]")
    for lr in (1, 2, 1):
        notebook(f"part.lr = {lr}")
        assert notebook.on_ranks("whole[0].lr") == [lr, lr]


def test_a_name_that_is_bound_again_to_the_same_number_replaces_the_ranks_own_and_says_so(notebook):
    for turn in range(3):
        notebook("steps = 4")
        assert notebook.on_ranks("steps = steps * world_size\nsteps") == [8, 8]
        assert ("new steps replaced the ranks' own" in notebook.said) == bool(turn)
    notebook("if False: steps = 4")
    assert (notebook.on_ranks("steps"), notebook.notes) == ([8, 8], ())


def test_a_new_model_replaces_the_wrapped_one_and_the_optimizer_that_is_left_behind_is_named(notebook):
    notebook("model = nn.Linear(1, 1)")
    notebook.on_ranks("model = DDP(model)\noptimizer = torch.optim.SGD(model.parameters(), 1)")
    notebook("model = nn.Linear(5, 5)")
    assert notebook.on_ranks("model.weight.numel()") == [25, 25]
    assert "own, a DistributedDataParallel. The old one is still in: optimizer." in notebook.said


@pytest.mark.parametrize(
    ("made", "trained", "changed"),
    [
        ("net = nn.Linear(1, 1)", "net.weight.data.fill_(7)", "net.weight.data.zero_()"),
        ("net = nn.Linear(900, 900)", "net.weight.data.fill_(7)", "with torch.no_grad(): net.weight[0, 1] = 0"),
        ("net = nn.Linear(1, 1)", "net.weight.data.fill_(7)\nnet = DDP(net).module", "net.eval()"),
        ("net = types.SimpleNamespace(weight=torch.ones(1))", "net.weight *= 7", "net.weight.zero_()"),
        ("net = types.SimpleNamespace()", "net.weight = torch.tensor(7.)", "net.weight = torch.zeros(1)"),
    ],
)
def test_what_the_ranks_have_trained_survives_a_change_in_place_and_is_said_to_differ(notebook, made, trained, changed):
    notebook(made)
    notebook.on_ranks(f"{trained};")
    notebook(changed)
    assert notebook.on_ranks("net.weight.min().item()") == [7, 7]
    (note,) = notebook.notes
    assert "net was changed in place, and now differs" in notebook.said
    assert (notebook.on_ranks("net.weight.min().item()"), notebook.notes) == ([7, 7], ())
    notebook(note.rpartition(": ")[2])
    assert notebook.on_ranks("net.weight.min().item() != 7") == [True, True]


def test_a_backbone_that_changed_in_place_is_said_to_differ_when_a_new_model_holds_it(notebook):
    notebook("backbone = nn.Linear(1, 1)\nstack = nn.Sequential(backbone)")
    notebook.on_ranks("stack;")
    notebook("backbone.weight.data.zero_()\nstack = nn.Sequential(backbone, nn.ReLU())")
    assert notebook.on_ranks("len(stack)") == [2, 2]
    assert "backbone was changed in place" in notebook.said


def test_using_the_notebooks_objects_is_no_change(notebook):
    notebook("data = torch.utils.data.TensorDataset(torch.ones(8, 1))\nlayer = nn.LSTM(1, 1)")
    notebook("loader = torch.utils.data.DataLoader(data, 2)\nlist(loader)")
    notebook.on_ranks("loader.seen = True\nlayer.weight_hh_l0.data += 1")
    notebook("for batch, in loader: layer(batch)[0].sum().backward()\nrepr(layer), copy.deepcopy(layer), len(data)")
    assert (notebook.on_ranks("loader.seen"), notebook.notes) == ([True, True], ())


def test_filling_a_cache_that_is_never_sent_is_no_change(notebook):
    notebook("class Cached:\n    def __getstate__(self): return {'lr': self.lr}\ncached = Cached()\ncached.lr = 1")
    notebook.on_ranks("cached.lr = 2")
    notebook("cached.cache = 1")
    assert (notebook.on_ranks("cached.lr"), notebook.notes) == ([2, 2], ())


def test_a_long_cell_leaves_what_a_short_one_does(notebook):
    short, long = (notebook(f"%%ddp\n__import__('time').sleep({seconds})\nprint('done')\n7") for seconds in (0, 1.5))
    assert short.text.strip() == long.text.strip() == "[ranks 0-1] done\n[ranks 0-1] 7"


def test_the_notebooks_loop_variables_leave_the_ranks_alone_until_a_cell_reads_them(notebook):
    notebook.on_ranks("total, file = 1, 2")
    notebook("for rank in range(9): total = rank\nfile = threading.Lock()")
    assert (notebook.on_ranks("rank"), notebook.notes) == ([0, 1], ())
    notebook("def read_total(): return total")
    assert notebook.on_ranks("read_total(), file") == [(8, 2), (8, 2)]
    assert "file cannot be pickled" in notebook.said
    assert "new total replaced" in notebook.said


MODULE = """
import torch
class Net(torch.nn.Identity):
    def forward(self, x): return super().forward(x) + {0}
@torch.no_grad()
def score(): return {0}
NUMBER = {0}
"""


def test_an_edited_module_is_reloaded_when_the_notebook_reloads_it_and_else_is_said_to_be_old(notebook):
    notebook.write("by_hand.py", MODULE.format(1))
    notebook("import by_hand")
    notebook.on_ranks("kept = by_hand.Net()")
    notebook.write("by_hand.py", MODULE.format(2))
    assert "by_hand.py was edited after the ranks imported it" in notebook.said
    assert (notebook.on_ranks("kept(0)"), notebook.notes) == ([1, 1], ())
    notebook("importlib.reload(by_hand)")
    assert notebook.on_ranks("kept(0), by_hand.NUMBER") == [(2, 2), (2, 2)]


def test_under_autoreload_edits_reach_objects_and_functions_on_the_ranks(notebook):
    notebook("%load_ext autoreload\n%autoreload 2")
    for name in ("both", "only_ranks"):
        notebook.write(f"{name}.py", MODULE.format(1))
    notebook("from both import Net, score", "pass")
    notebook.write("both.py", MODULE.format(2))
    notebook("first = Net()")
    notebook.on_ranks("from only_ranks import Net as Other, score as other")
    notebook.on_ranks("held = [first, Net(), Other(), score, other]")
    read = "[each(0) for each in (*held[:3], Net(), Other())], [each() for each in held[3:]]"
    for number in (3, 4):
        for name in ("both", "only_ranks"):
            notebook.write(f"{name}.py", MODULE.format(number))
        assert notebook.on_ranks(read) == [([number] * 5, [number] * 2)] * 2
    notebook.write("only_ranks.py", "NUMBER = 9\n1 / 0")
    assert "keep the old only_ranks, since reloading it raised ZeroDivisionError" in notebook.said
    assert notebook.on_ranks("other()") == [4, 4]
    notebook("%autoreload off")


def test_each_rank_flag_counts(notebook):
    assert notebook.on_ranks("rank", "--rank 0 --rank 1") == [0, 1]


def test_ranks_that_a_function_starts_later_do_not_take_over_the_magic(notebook):
    notebook.on_ranks("marker = 1")
    notebook("others = dn.start(nprocs=1)")
    assert notebook.on_ranks("marker") == [1, 1]
    notebook("others.close()")


class Expected:
    """A plain model of one name: what each side holds, and whose change a rank has yet to see."""

    def __init__(self, value):
        self.notebook, self.ranks, self.pending, self.is_own = value, [value] * 2, [None] * 2, [False] * 2

    def change(self, value, how):
        self.notebook = value
        self.pending = ["bound" if "bound" in (how, each) else how for each in self.pending]

    def read_on(self, rank, is_a_model):
        """Returns a word of what the user must be told."""
        pending, self.pending[rank] = self.pending[rank], None
        if pending == "in place" and is_a_model:
            return "differs"
        if pending:
            was_own, self.ranks[rank], self.is_own[rank] = self.is_own[rank], self.notebook, False
            return "replaced" if was_own else None
        return None


KINDS = {  # how one is bound, changed in place, and read
    "number": ("{0} = {1}", None, "{0}"),
    "table": ("{0} = dict(inner=[{1}])", "{0}['inner'][0] = {1}", "{0}['inner'][0]"),
    "options": ("{0} = types.SimpleNamespace(lr={1})", "{0}.lr = {1}", "{0}.lr"),
    "model": ("{0} = nn.ParameterList([torch.tensor({1}.)])", "{0}[0].data.fill_({1});", "int({0}[0].item())"),
}


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_leaves_the_ranks_with_what_a_plain_model_expects(notebook, seed):
    chance, expected = random.Random(seed), {kind: Expected(0) for kind in KINDS}
    names = {kind: f"{kind}_{seed}" for kind in KINDS}
    notebook("\n".join(KINDS[kind][0].format(name, 0) for kind, name in names.items()))
    read = ", ".join(KINDS[kind][2].format(name) for kind, name in names.items())
    notebook(f"def read_{seed}(): return {read}")
    notebook.on_ranks(read)
    for value in range(1, 80):
        kind = chance.choice(list(KINDS))
        how = chance.choice(["bound", "in place"] if KINDS[kind][1] else ["bound"])
        change = KINDS[kind][how == "in place"].format(names[kind], value)
        if chance.random() < 0.5:
            notebook(change)
            expected[kind].change(value, how)
            continue
        ranks, changes = chance.choice([[0], [1], [0, 1]]), chance.random() < 0.6
        told = {
            (names[each], word)
            for each in KINDS
            for rank in ranks
            if (word := expected[each].read_on(rank, each == "model"))
        }
        for rank in ranks if changes else ():
            expected[kind].ranks[rank], expected[kind].is_own[rank] = value, True
        source = f"{change if changes else ''}\n{chance.choice([read, f'read_{seed}()'])}"
        values = notebook.on_ranks(source, f"--rank {','.join(map(str, ranks))}")
        assert [values[rank] for rank in ranks] == [tuple(e.ranks[rank] for e in expected.values()) for rank in ranks]
        words = [(name, word) for name in names.values() for word in ("differs", "replaced")]
        assert {pair for pair in words for note in notebook.notes if all(each in note for each in pair)} == told


def test_an_assignment_deep_inside_large_data_is_told(notebook):
    notebook("huge = numpy.zeros(10**6)")
    assert notebook.on_ranks("float(huge[77])") == [0, 0]
    notebook("huge[77] = 1")
    assert notebook.on_ranks("float(huge[77])") == [0, 0]
    assert "huge = copy.deepcopy(huge)" in notebook.said
    notebook.on_ranks("float(huge[77])")
    assert not notebook.notes


def test_a_value_that_is_set_on_a_module_is_told(notebook):
    notebook.write("own_settings.py", "LR = 1")
    notebook("import own_settings")
    assert notebook.on_ranks("own_settings.LR") == [1, 1]
    notebook("own_settings.LR = 2")
    assert notebook.on_ranks("own_settings.LR") == [1, 1]
    assert "run the same line in a %%ddp cell" in notebook.said
