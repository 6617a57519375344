"""Events survive their lines, and those that released recordings hold are read whole."""

import json
import math
import random
import shutil

import msgspec
import pytest
from released import RELEASED

import ddp_notebook as dn
from ddp_notebook._diagnose.faults.metrics import Decided
from ddp_notebook._findings import spans
from ddp_notebook._protocol import codec, events
from ddp_notebook._protocol.channels import Channel, runs_of
from ddp_notebook._protocol.terms import Terms
from ddp_notebook._recording import earlier_versions

LINES = {version: (RELEASED / version / "every.events").read_bytes().splitlines() for version in "12"}


def as_released(value):
    """What versions 1 and 2 wrote for it."""
    if isinstance(value, Terms):
        return value.text
    if isinstance(value, Channel):
        group = f"{'default' if value.group is None else f'group {value.group}'}.{value.generation}"
        pair = "pair {}>{}#{} {}".format(*value.ends, value.tag, group)
        names = {"group": group, "pair": pair, "new_group": f"new_{group}", "spawned": "spawned"}
        return f"{names.get(value.kind, f'{value.kind} {group}')}@{spans(value.members)}"
    if isinstance(value, tuple):
        return list(map(as_released, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    fields = getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", None)
    if fields or isinstance(value, events.Event):
        return {"meeting" if name == "call_id" else name: as_released(getattr(value, name)) for name in fields or ()}
    return value


def holds(old, new):
    if isinstance(old, dict):
        return all(holds(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(holds, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize(("version", "count"), [("1", 22), ("2", 45)])
def test_every_released_event_is_read_whole_and_survives_todays_line(version, count):
    assert len({json.loads(line)[0] for line in LINES[version]}) == count
    for line in LINES[version]:
        event = earlier_versions.from_line(line)
        assert holds(json.loads(line), [event.__struct_config__.tag, as_released(event)])
        assert as_released(codec.from_line(codec.to_line(event))) == as_released(event)


@pytest.mark.parametrize("seed", range(30))
def test_channels_and_terms_are_read_from_their_released_text(seed):
    dice = random.Random(seed)
    members = tuple(sorted(dice.sample(range(12), dice.randint(2, 12))))
    group, runs = dice.choice([None, "7", "a.b@c 1"]), runs_of(members)
    dtypes = dice.choice([(), ("int64",), ("bfloat16", "float32")])
    terms = Terms(dtypes, dice.choice([None, 0, 12]), dice.choice([None, 0, 3]), dice.choice(["", "PREMUL_SUM"]))
    assert Channel("group", runs).members == members
    for channel in (
        *(Channel(kind, runs, group, seed) for kind in ("group", "any", "model")),
        Channel("pair", runs_of(members[:2]), group, seed, members[1::-1], dice.randint(-1, 99)),
        Channel("new_group", runs, group or "1", seed),
        Channel("spawned", runs),
    ):
        call = events.Called(channel, 1, "send", "send", 0, terms=dice.choice([terms, Terms(members=members)]))
        assert earlier_versions.from_line(json.dumps(["Called", as_released(call)]).encode()) == call


@pytest.mark.parametrize("text", ["", "null", "é\n", "a file named \udce9", "\\", type("Word", (str,), {})("loss")])
@pytest.mark.parametrize("number", [None, 0.1, math.inf, -math.inf, math.nan])
def test_any_text_and_any_number_survive_their_line(text, number):
    line = codec.to_line(event := Decided("stop", text, 2**70, number, ()))
    assert line.count(b"\n") == 1
    assert repr(codec.from_line(line)) == repr(event)


def test_no_two_events_share_a_tag():
    tags = [kind.__struct_config__.tag for kind in codec.kinds()]
    assert len(tags) == len(set(tags)) > 40


@pytest.fixture
def recording(tmp_path):
    return shutil.copytree(RELEASED / "1" / "recording", tmp_path / "recording")


def append(recording, line):
    with open(recording / "rank-1.events", "a") as file:
        file.write(line + "\n")


def test_an_event_from_a_later_release_is_skipped_with_a_note(recording):
    assert codec.from_line(b'{"event":"Overheated","degrees":90}') == events.Unknown("Overheated")
    findings = dn.load(recording).findings
    append(recording, '["Overheated",{"degrees":90}]')
    trial = dn.load(recording)
    assert trial.findings == findings
    assert "Overheated were skipped" in trial.notes[0]


@pytest.mark.parametrize("channel", ["", "default", "default.1@", "default.1@0-999999999999", "default.1@3-1"])
def test_a_channel_that_no_release_wrote_is_damage(recording, channel):
    call = {"channel": channel, "number": 1, "operation": "barrier", "primitive": "barrier", "site": 0}
    append(recording, json.dumps(["Called", call]))
    with pytest.raises(ValueError, match=r"rank-1\.events is damaged"):
        dn.load(recording)


@pytest.mark.parametrize("line", [b"[]", b"{", b'{"event":"Beat"}', b'{"event":"Beat","site":"1"}', b'{"event":1}'])
def test_a_line_that_no_release_wrote_is_refused(line):
    with pytest.raises(ValueError) as raised:  # noqa: PT011
        codec.from_line(line)
    assert not isinstance(raised.value, msgspec.MsgspecError)
