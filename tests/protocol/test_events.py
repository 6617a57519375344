"""Events, channels and terms keep the text that released recordings have."""

import json
import random
import shutil

import pytest
from released import RELEASED, keeps

import ddp_notebook as dn
from ddp_notebook import (
    _diagnose,  # noqa: F401 (faults define events of their own)
    _json,
)
from ddp_notebook._protocol import events
from ddp_notebook._protocol.channels import Channel
from ddp_notebook._protocol.terms import Terms

LINES = (RELEASED / "1" / "every.events").read_bytes().splitlines()


def test_the_sample_has_all_22_events_of_the_first_release():
    assert len({json.loads(line)[0] for line in LINES}) == 22


@pytest.mark.parametrize("line", LINES, ids=lambda line: json.loads(line)[0])
def test_a_released_event_is_read_whole_and_written_as_it_was(line):
    assert keeps(json.loads(line), json.loads(events.to_line(events.from_line(line))))


@pytest.mark.parametrize("seed", range(30))
def test_channels_and_terms_survive_their_text(seed):
    dice = random.Random(seed)
    members = tuple(sorted(dice.sample(range(12), dice.randint(2, 12))))
    group = dice.choice([None, "7", "a.b@c 1"])
    for channel in (
        *(Channel(kind, members, group, seed) for kind in ("group", "any", "model")),
        Channel("pair", members[:2], group, seed, members[1::-1], dice.randint(-1, 99)),
        Channel("new_group", members, group or "1", seed),
        Channel("spawned", members),
    ):
        read = Channel.from_text(channel.text)
        assert (read.text, vars(read)) == (channel.text, vars(channel))
    dtypes = dice.choice([(), ("int64",), ("bfloat16", "float32")])
    terms = Terms(dtypes, dice.choice([None, 0, 12]), dice.choice([None, 0, 3]), dice.choice(["", "PREMUL_SUM"]))
    for each in (terms, Terms(members=members)):
        assert Terms.from_text(each.text) == each


@pytest.fixture
def recording(tmp_path):
    return shutil.copytree(RELEASED / "1" / "recording", tmp_path / "recording")


def append(recording, line):
    with open(recording / "rank-1.events", "a") as file:
        file.write(line + "\n")


def test_an_event_from_a_later_release_is_skipped_with_a_note(recording):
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


def test_two_events_cannot_share_a_tag():
    with pytest.raises(TypeError, match="takes the tag of Beat"):
        type("Pulse", (events.Event,), {}, tag="Beat")


def test_calls_that_repeat_keep_their_own_numbers_and_texts():
    rng = random.Random(0)
    texts = ["", "loss", '"number":0', '","number":7,', "\\", "é\n", "%d%b"]
    for _ in range(500):
        channel = Channel("group", (0, 1), rng.choice([None, *texts[1:5]]))
        failure = rng.choice([None, events.Failure("KeyError", rng.choice(texts), "")])
        number, subject = rng.choice([0, 1, 10, rng.getrandbits(70)]), rng.choice(texts)
        call = events.Called(channel, number, "all_reduce", "all_reduce", 1, subject=subject, handling=failure)
        line = events.to_line(call)
        assert json.loads(line) == ["Called", _json.encode(call)]
        assert events.from_line(line) == call
