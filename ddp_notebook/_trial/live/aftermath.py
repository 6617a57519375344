"""Words what a cell has cost live ranks: a process group, or a rank."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from ddp_notebook._diagnose.faults import stall, wording
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._payload.targets import FILLED_IN


def new_group(stale: Iterable[tuple[str, str]]) -> str:
    said = ["The ranks keep their variables, and have a new default group."]
    kinds = dict(stale)
    if wrappers := [path for path, kind in kinds.items() if kind == "DistributedDataParallel"]:
        lines = "; ".join(f"{path} = torch.nn.parallel.DistributedDataParallel({path}.module)" for path in wrappers)
        said.append(f"Make each wrapper anew, on every rank. Its optimizer can stay: {lines}")
    if others := [f"{path} ({kind})" for path, kind in kinds.items() if path not in wrappers]:
        said.append(f"These hold an old group, and must be made anew: {', '.join(others)}.")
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


def needs_gpus(history: History, chosen: Collection[int]) -> Finding:
    frames = next(filter(None, (stall.position(history.ranks[rank]) for rank in chosen)), ())
    return Finding(
        "exception",
        "error",
        f"The cell needs CUDA{wording.at(frames)}, and these ranks have no GPU.{wording.quote(frames)}",
        'Start ranks with pretend GPUs: %ddp_start --device pretend (device="pretend").',
        ranks=tuple(chosen),
        locations=wording.locations([frames]),
    )
