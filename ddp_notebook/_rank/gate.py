"""Keeps a live rank out of a collective that its peers see otherwise. In gloo that can abort the process."""

import contextlib

import torch.distributed as dist

from ddp_notebook._diagnose.state import ledger
from ddp_notebook._protocol.events import Called

_SLOTS = 64  # for each channel, so that the store does not grow


class Gate:
    """The first rank to come leaves its terms in the store, and waits for nobody."""

    def __init__(self, store: dist.Store) -> None:
        self._store = dist.PrefixStore("ddp_notebook gate", store)
        self._seen: dict[str, str] = {}
        self._hears_anyone = False  # its receives can then be paired with no send

    def admit(self, call: Called) -> None:
        self._hears_anyone |= call.channel.kind == "any"
        if len(call.channel.members) < 2 or (self._hears_anyone and call.primitive == "recv"):
            return
        primitive, terms = ledger.terms(call)
        key, number = f"{call.channel!r}/{call.number % _SLOTS}", f"{call.number}: "
        first = own = f"{number}{primitive} {terms.text}"
        with contextlib.suppress(RuntimeError):  # the store's machine is gone
            first = self._seen[key] = self._store.compare_set(key, self._seen.get(key, ""), own).decode()
        if first != own and first.startswith(number):
            raise RuntimeError(f"This rank makes collective {own.strip()}, and a peer {first.strip()}.")
