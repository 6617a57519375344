"""NumPy's global generator, where NumPy is in use."""

import importlib
import json
import sys
from typing import Any


def seeded_state() -> str:
    """Empty unless it was seeded, which makes its bit generator lose the sequence that it began with."""
    module: Any = sys.modules.get("numpy.random")
    if module is None or module.mtrand._rand._bit_generator._seed_seq is not None:
        return ""
    return json.dumps(module.get_state(legacy=False), default=lambda array: array.tolist())


def seed(number: int) -> None:
    if module := _module():
        module.seed(number)


def start(state: str, entropy: int) -> None:
    """From `state`, or else from `entropy`. Afterwards it counts as seeded only with a state."""
    if not (module := _module()):
        return
    if state:
        module.seed(0)
        module.set_state(json.loads(state))
    elif hasattr(module, "set_bit_generator"):
        module.set_bit_generator(module.MT19937(entropy))
    else:  # before NumPy 1.24
        module.set_state(module.MT19937(entropy).state)


def _module() -> Any:
    return importlib.import_module("numpy.random") if "numpy" in sys.modules else None
