"""Finds what made the pickler run out of stack, by retracing its steps without recursion."""

from collections.abc import Iterator
from typing import Any

from ddp_notebook._check.survey import SendFault, Visit, describe, fault_from
from ddp_notebook._check.transports import chains
from ddp_notebook._check.transports.reducing import PickleReducer

_BOTTOMLESS = 12_000  # levels; no Python pickles this deep with its default limits


def explain(transport: PickleReducer, root: object, error: BaseException) -> None:
    """Swap out the objects whose own hooks recurse or, failing that, the deepest chain."""
    chain, found_others = _deepest(transport, root)
    if found_others:
        return
    if not chain:
        raise error
    seen: dict[int, int] = {}
    for position, visit in enumerate(chain):
        if (start := seen.setdefault(id(visit), position)) != position:
            looped = next(link for link in chain[start:] if link.reduction)
            transport.reject(looped, fault_from(error, cause="reduce-cycle"))
            return
    head = chain[chains.head(chain)]
    chains.cut(chain, transport.visits)
    if head.swapped:  # it was cut before, and its parts go on from there
        head.parts = ()
    transport.reject(head, SendFault("too-deep", describe(error)))


def _deepest(transport: PickleReducer, root: object) -> tuple[list[Visit], bool]:
    remembered: set[int] = set()
    chain: list[Visit] = []
    deepest: list[Visit] = []
    pending = [iter([root])]
    found_others = descending = False
    while pending and len(chain) < _BOTTOMLESS:
        for obj in pending[-1]:
            if type(obj) not in transport.atoms and id(obj) not in remembered:
                known = id(obj) in transport.visits
                visit = transport.visit(obj)
                found_others |= not known and visit.fault is not None and "RecursionError" in visit.fault.error
                chain.append(visit)
                pending.append(_in_order(visit, remembered))
                descending = True
                break
        else:
            if descending and len(chain) > len(deepest):
                deepest = chain.copy()
            descending = False
            pending.pop()
            del chain[-1:]
    return chain or deepest, found_others


def _in_order(visit: Visit, remembered: set[int]) -> Iterator[Any]:
    """Pickle remembers an object once it can be created: after its arguments, and before its state."""
    contents = visit.contents()
    early = 0
    if not visit.swapped:
        early = (
            visit.reduction.early if visit.reduction else len(contents) if type(visit.obj) in (tuple, frozenset) else 0
        )
    yield from contents[:early]
    remembered.add(id(visit.obj))
    yield from contents[early:]
