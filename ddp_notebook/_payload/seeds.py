"""The random state that ranks start from: the caller's for a library that they have seeded, else one of their own."""

import base64
import json
import random
import secrets
import sys

from ddp_notebook._internals import numpy_random
from ddp_notebook._protocol.state import Start, States

_LARGEST_CHOSEN = 2**42  # torch seeds itself with 64 random bits, and falls below this once in two million starts


def new_entropy() -> int:
    return secrets.randbits(32)


def capture() -> States:
    import torch

    seed = torch.initial_seed()
    has_torch = min(seed, 2**64 - seed) < _LARGEST_CHOSEN
    numpy = numpy_random.seeded_state()
    # `random` does not tell. Those who seed both others seed it too.
    has_python = has_torch and (bool(numpy) or "numpy" not in sys.modules)
    return States(
        base64.b64encode(bytes(torch.get_rng_state().tolist())).decode() if has_torch else "",
        seed if has_torch else None,
        numpy,
        json.dumps(random.getstate()) if has_python else "",
    )


def apply(start: Start, rank: int) -> None:
    import torch

    # Seeding GPUs' generators is slow even where there can be none.
    seed_torch = torch.manual_seed if torch.backends.cuda.is_built() else torch.default_generator.manual_seed
    if start.number is not None:
        random.seed(start.number)
        seed_torch(start.number)
        numpy_random.seed(start.number)
        return
    own, states = random.Random(f"{start.entropy} {rank}"), start.states
    random.seed(own.getrandbits(128))
    numpy_random.start(states.numpy, own.getrandbits(128))
    # The top bit makes a rank's own seed look as unchosen as it is.
    seed_torch(own.getrandbits(62) | 2**62 if states.torch_seed is None else states.torch_seed)
    if states.torch:
        torch.set_rng_state(torch.frombuffer(bytearray(base64.b64decode(states.torch)), dtype=torch.uint8))
    if states.python:
        version, words, gauss = json.loads(states.python)
        random.setstate((version, tuple(words), gauss))
