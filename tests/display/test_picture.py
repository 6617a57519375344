"""The tree: what it opens on, and that whatever users name things stays text."""

import random
from xml.etree import ElementTree

import graphviz
import pytest
from display_samples import LOCK, report, tree

from ddp_notebook import _display
from ddp_notebook._display import picture
from ddp_notebook._display.folding import Folding
from ddp_notebook._display.picture import LOOKS
from ddp_notebook._errors import WrongCall
from ddp_notebook._results.report import Report


def words(svg):
    return [text.text.replace("\xa0", " ") for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def drawn(*rows):
    return words(_display.svg(Report("obj", (LOCK,), (tree(*rows),))))


def test_it_opens_on_the_culprit_with_healthy_branches_folded():
    texts = words(_display.svg(report()))
    assert {"! trainer", "Trainer · 440 MB", "! .logger", "✕ .lock", "+ 31 more · 440 MB"} <= set(texts)
    assert not any(".setting" in text for text in texts)


def test_the_legend_gives_every_status_a_sign_and_a_colour_of_its_own():
    assert len({look.sign for look in LOOKS.values()}) == len({look.fill for look in LOOKS.values()}) == 7
    assert {f"{look.sign} {look.meaning}" for look in LOOKS.values()} <= set(words(_display.svg(report())))


def test_a_shared_object_is_drawn_once_with_a_link():
    graph = report().graph()
    assert isinstance(graph, graphviz.Digraph)
    assert "trainer.logger.owner is trainer" in graph.source
    assert words(_display.svg(report())).count("! trainer") == 1


def test_layout_prints_nothing(capfd):
    _display.svg(report())
    assert capfd.readouterr() == ("", "")


def test_a_healthy_object_shows_its_heaviest_children():
    children = [(0, f".part{n}", "fine", {"tensor_bytes": n}) for n in range(100)]
    texts = drawn((None, "obj", "fine"), *children)
    assert "✓ .part99" in texts
    assert "✓ .part0" not in texts


def test_many_culprits_of_one_finding_hide_no_other():
    many = [(0, f"[{n}]", "culprit", {"finding": 0}) for n in range(5000)]
    texts = drawn((None, "obj", "holds-culprit"), *many, (0, ".last", "culprit", {"finding": 1}))
    assert "✕ .last  #2" in texts
    assert "+ 4,994 more, not all fine" in texts


def test_a_very_deep_path_shows_its_ends():
    texts = drawn(
        (None, "obj", "holds-culprit"), *((n, ".next", "holds-culprit") for n in range(2000)), (2000, ".end", "culprit")
    )
    assert {"! obj", "✕ .end", "… 1,994 levels"} <= set(texts)


def test_folding_unfolding_and_searching():
    folding = Folding(report().trees[0])
    (match,), _ = folding.search("LINEAR")
    folding.reveal(match)
    assert folding.shown == {0, 1, 2, 3, 4}
    folding.fold(3)
    assert folding.shown == {0, 1, 2, 3}
    while folding.hidden(0):
        folding.unfold(0)
    assert len(folding.shown) == 34
    assert folding.search("trainer.logger.lock") == ([2], "")
    assert folding.search("my_trainer.module.logger.lock") == ([2], "logger.lock")
    assert folding.search("trainer.logger.7") == ([], "")


def test_odd_names_stay_text():
    rng = random.Random(0)
    pieces = [*"<>&\"'\\]{}|;é世", "\\N", "\\G", "\\l", "</b>", "&amp;", "-->", "]]>", "a"]
    for _ in range(100):
        label, kind = ("".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(2))
        texts = drawn((None, "obj", "holds-culprit"), (0, label, "culprit", {"type": kind, "links": ((label, 0),)}))
        assert {f"✕ {label}", kind} <= set(texts)


@pytest.mark.parametrize(
    "label", ["", "\x00\x07\n", "\ud800", "x" * 100_000], ids=["empty", "control", "surrogate", "long"]
)
def test_names_that_break_graphviz_are_drawn(label):
    texts = drawn((None, "obj", "holds-culprit"), (0, label, "culprit", {"type": label}))
    assert sum(text.startswith("✕") for text in texts) == 2  # the node, and the legend


def test_an_unchecked_transport_is_refused():
    with pytest.raises(WrongCall, match="Choose from: spawn"):
        report().graph("yaml")


def test_random_trees_with_links_draw_every_shown_node_once():
    rng = random.Random(0)
    for _ in range(60):
        size = rng.randint(2, 60)
        rows = [(None, "obj", "holds-culprit")]
        for index in range(1, size):
            links = tuple((".link", rng.randrange(size)) for _ in range(rng.choice([0, 0, 1, 3])))
            parent = rng.choice([index - 1] * 3 + [rng.randrange(index)])
            rows.append((parent, f".n{index}", rng.choice(list(LOOKS)), {"links": links, "finding": index % 5}))
        folding = Folding(tree(*rows))
        for _ in range(4):
            rng.choice([folding.unfold, folding.unfold, folding.fold])(rng.choice(sorted(folding.shown)))
        drawing = ElementTree.fromstring(picture.lay_out(picture.graph(folding)))
        ids = [group.get("id") for group in drawing.findall(".//{*}g") if "node" in group.get("class", "")]
        assert sorted(int(each[1:]) for each in ids if each.startswith("n")) == sorted(folding.shown)
