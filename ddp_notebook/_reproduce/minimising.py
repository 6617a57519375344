"""Drops statements from a reproduction for as long as it still fails in the same way."""

import time
from collections.abc import Callable

from ddp_notebook._reproduce import verifying
from ddp_notebook._reproduce.drafting import Draft, Drafter
from ddp_notebook._reproduce.history import Statement


def minimise(drafter: Drafter, draft: Draft, budget: float, say: Callable[[str], None]) -> tuple[Draft, str]:
    """The smallest draft that was seen to fail, and a sentence about it.

    Statements are tried in groups that halve, so a history that is mostly needless goes in a few runs.
    """
    deadline, first, failure = time.monotonic() + budget, draft, drafter.failure

    def without(group: list[Statement]) -> Draft | None:
        """None where the rest would use a name that nothing defines, which takes no run to see."""
        smaller = drafter.draft(among=[s for s in draft.kept.statements if s not in group])
        return smaller if smaller.kept.missing <= first.kept.missing else None

    def progress(_: str) -> None:
        say(f"minimising, {len(draft.kept.statements)} statements left, {deadline - time.monotonic():.0f} s to go")

    groups = [[statement for statement in draft.kept.statements if without([statement])]]
    while groups and time.monotonic() < deadline:
        group = [statement for statement in groups.pop() if statement in draft.kept.statements]
        smaller = without(group) if group else None
        if smaller and verifying.verify(smaller.program, failure, deadline - time.monotonic(), progress).same:
            draft = smaller
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    counts = f"from {len(first.kept.statements)} statements to {len(draft.kept.statements)}"
    out_of_time = f", when its {budget:.0f} s ran out" * (time.monotonic() >= deadline)
    return draft, f"Minimised {counts}{out_of_time}."
