"""Says how to go on after a cell has cost live ranks their process group, or a rank."""

import dataclasses
from collections.abc import Mapping, Sequence

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._payload.targets import FILLED_IN
from ddp_notebook._protocol.cells import Stale


def new_group(by_rank: Sequence[Sequence[Stale]]) -> str:
    """A new wrapper gives every rank the weights of rank 0, and nothing else of its."""
    said = ["The ranks keep their variables, and have a new default group."]
    found = {each.path: each for stale in by_rank for each in stale}
    shared = [each for each in found.values() if all(each.path in (it.path for it in stale) for stale in by_rank)]
    uneven = [each for each in shared if not all(each in stale for stale in by_rank)]
    if others := [f"{each.path} ({each.kind})" for each in found.values() if each.kind]:
        said.append(f"These hold an old group, and must be made anew: {', '.join(others)}.")
    if lines := [each.rewrap for each in found.values() if each.rewrap]:
        lines += [f"{each.path}.zero_grad()" for each in uneven if each.rewrap]
        copied = [each.path for each in uneven if not each.rewrap and not each.kind]
        for path in copied:
            lines.append(f"torch.distributed.broadcast_object_list(_state := [{path}.state_dict()])")
            lines.append(f"{path}.load_state_dict(_state.pop())")
        too = f", and give all of them rank 0's {wording.listing(copied)}, in which they now differ" if copied else ""
        said.append(f"Make each wrapper anew on every rank{too}: import torch; {'; '.join(lines)}")
    return "\n".join(said)


def of_the_dead(dead: Mapping[int, Sequence[str]], size: int, when: str) -> Finding:
    """`dead` has the variables that each had."""
    lost = [name for name in dict.fromkeys(name for names in dead.values() for name in names) if name not in FILLED_IN]
    living = [rank for rank in range(size) if rank not in dead]
    fix = "Start new ranks, with %ddp_start or ddp_notebook.start."
    if living:
        fix = (
            f"The variables of {name_ranks(living)} are still there. Save what you need with %%ddp --rank {living[0]}, "
            "and then start new ranks with %ddp_start."
        )
    message = f"{wording.sentence(name_ranks(dead))} died in {when}, and can run no more cells."
    message += f" The variables that were lost: {wording.listing(lost)}." if lost else ""
    return Finding("killed", "error", message, fix, ranks=tuple(sorted(dead)))


def with_the_dead(findings: Sequence[Finding], death: Finding) -> tuple[Finding, ...]:
    told = next((each for each in findings if each.kind == "killed" and set(each.ranks) & set(death.ranks)), None)
    if told is None:
        return *findings, death
    both = dataclasses.replace(told, message=f"{told.message}\n{death.message}", fix=f"{told.fix}\n{death.fix}")
    return tuple(both if each is told else each for each in findings)
