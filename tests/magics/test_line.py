"""Telling a magic's flags from its target."""

import inspect
import subprocess

import pytest

import ddp_notebook
from ddp_notebook._api import flags
from ddp_notebook._errors import WrongCall
from ddp_notebook._magics import checks, comparisons, line, reproductions, trials

PARSERS = {
    "ddp_check": checks._CHECK,
    "ddp_trial": trials._TRIAL,
    "ddp_compare": comparisons._COMPARE,
    "ddp_repro": reproductions._REPRO,
}
SCOPE = line.Scope({"a": 1, "x": 2, "train": print, "n": 4})


@pytest.mark.parametrize(
    ("typed", "options", "target"),
    [
        ("train -n 3", {"nprocs": 3}, "train"),
        ("-n3 --timeout=1.5 train --no-watch", {"nprocs": 3, "timeout": 1.5, "watch": False}, "train"),
        ("--pdb train(a, b=' -n 2', c=a -x) --profile", {"pdb": True, "profile": True}, "train(a, b=' -n 2', c=a -x)"),
        ("train({'a': 1}) -n {n}  # it's a comment", {"nprocs": 4}, "train({'a': 1})"),
        ("-n $n", {"nprocs": 4}, ""),
        ("-n 2 job.py -n 7 --lr 1", {"nprocs": 2}, "job.py -n 7 --lr 1"),
        ("--nodes 'ssh one' \"ssh two\" train(a, x)", {"nodes": ["ssh one", "ssh two"]}, "train(a, x)"),
        ("--nodes env --nodes env train --master-addr one", {"nodes": ["env", "env"], "master_addr": "one"}, "train"),
        ("--nodes 'ssh one' train('a b')", {"nodes": ["ssh one"]}, "train('a b')"),
    ],
)
def test_trial_flags_stand_on_either_side_of_the_target(typed, options, target):
    assert line.parse(PARSERS["ddp_trial"], typed, SCOPE, scripts=True) == (options, target)


@pytest.mark.parametrize(
    "typed", ["a --transport spawn yaml", "-t spawn yaml a", "-t spawn -t yaml a", "a --transport=spawn -t yaml"]
)
def test_several_transports(typed):
    assert line.parse(PARSERS["ddp_check"], typed, SCOPE) == ({"transport": ["spawn", "yaml"]}, "a")


@pytest.mark.parametrize(
    ("magic", "function"), [("ddp_trial", "trial"), ("ddp_compare", "compare"), ("ddp_repro", "reproduce")]
)
def test_every_keyword_argument_has_a_flag(magic, function):
    parameters = inspect.signature(getattr(ddp_notebook, function)).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert {flag.dest for flag in PARSERS[magic].flags.values()} == keywords


def test_a_call_is_taken_apart_and_not_made(capsys):
    call = line.target("train(a, *[x], **{'sep': n})", SCOPE)
    assert (call.target, call.args, call.kwargs, call.form) == (print, (1, 2), {"sep": 4}, "call")
    assert capsys.readouterr().out == ""


def test_a_script_takes_its_arguments_as_a_shell_would():
    call = line.target("'my job.py' --name 'a b' --size {n} # comment", SCOPE)
    assert (call.target, call.args) == ("my job.py", ("--name", "a b", "--size", "4"))


@pytest.mark.parametrize(
    "typed",
    [
        r"~/job.py ~ ~/a --out=~/b --out ~/'c d' out=~/e",
        r"""job.py '~/a' "~" \~/b a~/b ~no_such_user ~db.host""",
        r"my\ runs\ \(1\)/job.py --name a\ b 'a\ b'",
        r"job.py $HOME/a --out=${HOME}/b",
    ],
)
def test_a_scripts_line_is_split_and_expanded_as_bash_does(typed, monkeypatch):
    monkeypatch.setenv("HOME", "/home/my self")
    # bash leaves the ~ of --out=~/b alone, which nobody means, and splits a variable's value.
    for_bash = typed.replace("--out=~", '--out="$HOME"').replace("$HOME/", '"$HOME"/').replace("${HOME}", '"$HOME"')
    expected = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {for_bash}"], text=True).splitlines()
    options, source = line.parse(PARSERS["ddp_trial"], f"-n 2 {typed}", SCOPE, scripts=True)
    call = line.target(source, SCOPE)
    assert (options, [call.target, *call.args]) == ({"nprocs": 2}, expected)


def test_a_flags_path_may_hold_a_tilde_and_an_escaped_space(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    options, source = line.parse(PARSERS["ddp_check"], r"--against ~/my\ runs/a.json x", SCOPE)
    assert (options, source) == ({"against": "/home/me/my runs/a.json"}, "x")


@pytest.mark.parametrize(
    ("leading", "argv", "named"),
    [({}, ["--steps=2", "--lr", "1", "--pdb"], ["--steps, --pdb"]), ({"steps": 5}, ["--steps", "2"], [])],
)
def test_our_flags_after_a_scripts_name_are_pointed_out_unless_we_got_them_too(leading, argv, named):
    notes = flags.given_to_script(PARSERS["ddp_trial"], leading, ["job.py", *argv])
    assert [note.partition(" went to the script")[0] for note in notes] == named


@pytest.mark.parametrize(
    ("source", "name"), [("a.b[0]", "a.b[0]"), ("a, x", "(a, x)"), ("(a, x)", "(a, x)"), ("a or x", "(a or x)")]
)
def test_paths_can_follow_any_expression(source, name):
    assert line.as_name(source) == name


def test_a_rank_in_a_call_is_explained():
    with pytest.raises(WrongCall, match="Leave it out: each rank fills in"):
        line.target("train(rank, a)", SCOPE)


def test_an_error_inside_the_users_code_keeps_its_traceback():
    scope = line.Scope({"build": lambda: undefined_name})  # noqa: F821
    with pytest.raises(NameError):
        scope.evaluate(line.expression("build()"))
