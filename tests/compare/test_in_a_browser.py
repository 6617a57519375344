"""The plot, and a reproduction that has not been trusted, as Chromium draws them."""

import browsers
import pytest

from ddp_notebook._display import curves
from ddp_notebook._reproduce import documents
from ddp_notebook._reproduce.program import Program
from ddp_notebook._results.comparison import Comparison, Difference, Point

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not browsers.chromium(), reason="needs Chromium")]
BOXES = """() => [...document.querySelectorAll("svg, text")].map(each => each.getBoundingClientRect().toJSON())"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with browsers.jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


def plot(low, high):
    points = (Point(1, (low, low), (high, low)), Point(1000, (high, low), (low, float("nan"))))
    return curves.image(Comparison("train", {}, first_difference=Difference(1000, "loss"), _points=points))


@pytest.mark.parametrize(("low", "high"), [(0.5, 2), (-1.234e-5, -1.233e-5), (-0.0001234, 1e100), (1, 1 + 1e-9)])
def test_every_label_is_whole_and_clear_of_the_others(lab, low, high):
    with lab.browser.new_page() as page:
        page.set_content(plot(low, high).svg)
        picture, *labels = page.evaluate(BOXES)
    for label in labels:
        assert picture["left"] <= label["left"] < label["right"] <= picture["right"]
        assert picture["top"] <= label["top"] < label["bottom"] <= picture["bottom"]
        is_beside = [label["right"] <= other["left"] or other["right"] <= label["left"] for other in labels]
        is_above = [label["bottom"] <= other["top"] or other["bottom"] <= label["top"] for other in labels]
        assert sum(not (beside or above) for beside, above in zip(is_beside, is_above, strict=True)) == 1


def test_a_reproductions_picture_shows_before_it_is_trusted(lab):
    account = documents.Account("it fails", "findings", "", plot(1, 2), "", "", [], [], [], [])
    (lab.folder / "theirs.ipynb").write_text(documents.notebook(Program(("1 / 0",)), {}, account, {}))
    notebook = lab.open("theirs.ipynb")
    picture = notebook.output(2).locator("img")
    picture.scroll_into_view_if_needed()
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 500
    notebook.close()
