"""Logs as a terminal would leave them, in colour and within bounds."""

import io
import random

import pytest
from display_samples import deadlock
from tqdm import tqdm

from ddp_notebook._display import colours, screen, terminal
from ddp_notebook._results.live import Output


def shown(*writes, height=10):
    display = screen.Screen(height)
    for text in writes:
        display.write(text)
    return [str(line) for line in display.lines]


def test_carriage_return_redraws_the_line():
    assert shown("start\n 10%\r 50%\r", "100%\r\nend") == ["start", "100%", "end"]


def test_nested_tqdm_bars_leave_one_line():
    stream = io.StringIO()
    for _ in tqdm(range(3), desc="epoch", file=stream, mininterval=0):
        for _ in tqdm(range(5), desc="batch", file=stream, mininterval=0, leave=False):
            pass
    (line,) = (line for line in shown(stream.getvalue()) if line.strip())
    assert line.startswith("epoch: 100%")
    assert "3/3" in line


def test_lines_erased_by_cursor_moves_are_drawn_over():
    assert shown("one\ntwo", "\r\x1b[2K\x1b[1A\x1b[2Kuno\ndos") == ["uno", "dos"]


def test_where_writes_are_cut_makes_no_difference():
    rng = random.Random(0)
    pieces = ["word ", "\n", "\r", "\x1b[31m", "\x1b[0m", "\x1b[A", "\x1b[2K", "é"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=25))
        cut = rng.randrange(len(text))
        assert shown(text[:cut], text[cut:], height=50) == shown(text, height=50)


def test_colour_carries_over_to_the_next_line():
    second = shown("\x1b[1;31mred\nstill red\x1b[0m plain")[1]
    assert colours.to_html(second) == '<span style="font-weight:bold;color:#e0443e">still red</span> plain'


@pytest.mark.parametrize(("code", "colour"), [("38;5;196", "#ff0000"), ("38;2;1;2;300", "#0102ff"), ("92", "#2c9c4b")])
def test_extended_colours(code, colour):
    assert colours.to_html(f"\x1b[{code}mx") == f'<span style="color:{colour}">x</span>'


def test_broken_codes_and_markup_stay_text():
    assert colours.to_html("\x1b[38;5m<b>\x00\ud800\x1b]0;title\x07") == r"&lt;b&gt;\x00\ud800"


def test_a_million_lines_leave_their_end_and_a_count():
    log = "".join(f"{number}\n" for number in range(1_000_000))
    assert screen.ending(log, 2).splitlines() == ["… 999,998 earlier lines", "999998", "999999"]


def test_a_huge_line_is_cut_and_counted():
    (line,) = shown(*["x" * 1_000_000] * 100)
    assert line == "x" * screen.WIDEST_LINE + f" … and {100_000_000 - screen.WIDEST_LINE:,} more characters"


def test_outside_a_notebook_lines_are_whole_and_prefixed_by_rank(capsys):
    view, trial = terminal.TerminalView(), deadlock(2)
    view.update(trial, [Output(0, "one ha"), Output(1, "a\n\x1b[31mb\x1b[0m\n10%\r"), Output(0, "lf\n")])
    view.update(trial, [Output(1, "100%\n"), Output(0, "no newline")])
    view.close(trial)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:5] == ["[rank 1] a", "[rank 1] b", "[rank 0] one half", "[rank 1] 100%", "[rank 0] no newline"]
    assert "train on 2 ranks deadlocked after 3.2 s: 1 finding" in lines[5:]
