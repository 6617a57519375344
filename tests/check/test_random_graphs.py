"""Random object graphs with planted culprits, held against the real transports."""

import collections
import random
import threading
import weakref

import check_objects as c
import pytest
from real_transports import arrives, check

pytestmark = pytest.mark.slow

SUSPECTS = [
    threading.Lock,
    threading.RLock,
    lambda: (number for number in (1, 2)),
    lambda: c.closure_over(1),
    lambda: weakref.ref(c.Box),
    lambda: {1: 2}.keys(),
    lambda: c.Unloadable(size=1),
    lambda: c.Refusing(size=1),
    lambda: c.CodedError(1, "one"),
    c.Injecting,
]
HOLDERS = [
    list,
    tuple,
    collections.deque,
    lambda parts: {f"key {number}": part for number, part in enumerate(parts)},
    lambda parts: collections.OrderedDict(enumerate(parts)),
    lambda parts: {c.Box(parts=parts): "a key"},
    lambda parts: {c.Frozen(parts)},
    lambda parts: [*range(100), *parts],
    lambda parts: c.Box(**{f"_part{number}"[number % 2 :]: part for number, part in enumerate(parts)}),
    lambda parts: c.Box(parts=parts).method,
    lambda parts: c.Forgetful(kept=parts[0], cache=parts[1:]),
    lambda parts: c.Pair(parts[0], parts[1:]),
    c.Slotted,
    c.ByArguments,
    c.partial_of,
]


def build(seed, keep=None):
    """The same graph for the same seed. Of the suspects, only those numbered in `keep` are planted."""
    chance, root, suspects, made = random.Random(seed), c.Box(), [], []

    def grow(depth):
        roll = chance.random()
        if roll < 0.07:
            suspects.append(chance.choice(SUSPECTS)())
            return suspects[-1] if keep is None or len(suspects) - 1 in keep else None
        if roll < 0.15:
            return chance.choice([root, *made])
        if depth == 0 or roll < 0.3:
            return chance.choice([None, 1, 2.5, "text", b"bytes"])
        made.append(chance.choice(HOLDERS)([grow(depth - 1) for _ in range(chance.randint(1, 3))]))
        return made[-1]

    root.first, root.second = grow(4), grow(4)
    return root, suspects


@pytest.mark.parametrize(
    ("transport", "seeds"), [("pickle", 80), ("deepcopy", 80), ("yaml", 80), ("cloudpickle", 20), ("spawn", 12)]
)
def test_exactly_the_suspects_that_the_real_transport_refuses_are_blamed(transport, seeds):
    outcomes = collections.Counter()
    for seed in range(seeds):
        root, suspects = build(seed)
        guilty = {n for n in range(len(suspects)) if not arrives(build(seed, keep={n})[0], transport)}
        report = check(root, transport)
        blamed = {id(eval(path, {"obj": root})) for finding in report.findings for path in finding.paths}
        assert blamed == {id(suspects[n]) for n in guilty}, f"seed {seed}:\n{report}"
        assert report.ok == arrives(root, transport), f"seed {seed}:\n{report}"
        assert len(report.findings) <= len(guilty)
        outcomes[report.ok] += 1
    assert outcomes.keys() == {True, False}
