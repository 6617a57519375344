"""Turns `seed=` into the ranks' random start, and a start into a short value that repeats it."""

import contextlib
import hashlib
import numbers
import re
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._files import stores
from ddp_notebook._payload import seeds
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.state import Start, States

STATES_KEPT = 1000
# The ranks' own entropy, then the name of a copy of the caller's state, which is too long for any seed to hold.
_TOKEN = re.compile(r"r([0-9a-f]{8})(?:-([0-9a-f]{10}))?")


def require_seed(seed: object) -> None:
    is_number = isinstance(seed, numbers.Integral) and not isinstance(seed, bool) and 0 <= int(seed) < 2**32
    if not (seed is None or is_number or (isinstance(seed, str) and _TOKEN.fullmatch(seed))):
        raise WrongCall(f"seed is a whole number from 0 to 2**32 - 1, or an earlier trial's .seed, not {seed!r}.")


def choose(*, is_script: bool, entropy: int | None = None) -> str:
    """A script is a whole program, so the caller's seeds are no part of it."""
    token = f"r{seeds.new_entropy() if entropy is None else entropy:08x}"
    if is_script or (states := seeds.capture()) == States():
        return token
    data = wire.dumps(states)
    name = hashlib.sha256(data).hexdigest()[:10]
    _remembered.clear()
    _remembered[name] = states
    with contextlib.suppress(OSError):  # the trial itself does not need the file
        _save(_folder() / name, data)
    return f"{token}-{name}"


def start_of(seed: int | str) -> Start:
    if not (token := isinstance(seed, str) and _TOKEN.fullmatch(seed)):
        return Start(number=int(seed))
    entropy, name = int(token[1], 16), token[2]
    if not name:
        return Start(entropy)
    try:
        return Start(entropy, _remembered.get(name) or wire.loads(States, (_folder() / name).read_bytes()))
    except (OSError, ValueError):
        raise WrongCall(
            f"seed={seed!r} stands for a random state that is no longer in {_folder()}, or is from another machine. "
            "Give a number, such as seed=7, to repeat a run anywhere."
        ) from None


_remembered: dict[str, States] = {}  # the last one


def _save(file: Path, data: bytes) -> None:
    if file.exists():
        file.touch()
        return
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(data)
    if len(saved := list(file.parent.iterdir())) > STATES_KEPT * 1.1:
        for old in sorted(saved, key=lambda each: each.stat().st_mtime)[:-STATES_KEPT]:
            old.unlink()


def _folder() -> Path:
    return stores.home() / "seeds"
