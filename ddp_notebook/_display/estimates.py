"""An estimate as blocks: whether it fits, the memory over a step, what holds it, and a step's least time."""

from ddp_notebook._display import memory_chart
from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text, Tone, Verbatim
from ddp_notebook._display.wording import clip, duration
from ddp_notebook._findings import count
from ddp_notebook._results.estimate import Estimate, gib

_LEAST_SHARE = 0.01  # of the peak, for a holder to be shown


def outline(estimate: Estimate) -> list[Block]:
    assumed = [Text(note, "quiet") for note in estimate.notes if note not in (*estimate._waste, *estimate._unwatched)]
    has_exited = any(finding.kind == "killed" for finding in estimate.findings)  # only the log says why
    log = [Section("The end of its log", [Verbatim("", estimate.log)], open=has_exited)] if estimate.log else []
    blocks: list[Block] = [_headline(estimate), Findings(estimate.findings)]
    blocks += [Text(gap, "warn") for gap in estimate._unwatched]
    if not estimate.peak:
        return [*blocks, *assumed, *log]
    sizes = {"peak": estimate.peak, "reserved": estimate.reserved, **estimate.parts}
    blocks += filter(None, [memory_chart.image(estimate)])
    blocks += [Table(list(sizes), [list(map(gib, sizes.values()))]), _holders(estimate)]
    if estimate.savings:
        rows = [(each.change, gib(each.peak), each.how) for each in estimate.savings]
        blocks.append(Section("What would lower the peak", [Table(["change", "peak, about", "how"], rows)]))
    if estimate.bounds or estimate._waste:
        times = [(each.what, each.amount, duration(each.seconds), each.at) for each in estimate.bounds]
        table = [Table(["", "amount", "at least", "on"], times)] if times else []
        waste = [Text(note, "warn") for note in estimate._waste]
        blocks.append(Section("Lower bounds on the time of a step", [*table, *waste], open=True))
    return [*blocks, *assumed, *log]


def _headline(estimate: Estimate) -> Headline:
    world_size = estimate.nprocs * estimate.nnodes
    gpus = f"{world_size:,} \N{MULTIPLICATION SIGN} {estimate.gpu}" if estimate.gpu else count(world_size, "GPU")
    need = f"{gib(estimate.peak)}{f' of {gib(estimate.room)}' if estimate.room else ''}{' on each' * (world_size > 1)}"
    has_failed = any(finding.severity == "error" for finding in estimate.findings)
    tone: Tone = "bad" if has_failed else "warn" if estimate.findings or estimate._unwatched else "good"
    if not estimate._fits:
        text = f"does not fit on {gpus}: it needs {'' if estimate._is_whole else 'at least '}{need}"
    elif not estimate._is_whole:
        text = f"{'fails' if has_failed else 'could not be measured'} on {gpus}"
    elif estimate.room is None:
        text = f"needs {need}{' of' if world_size > 1 else ' on'} {gpus}"
    else:
        largest = f" up to {estimate._largest_of}={estimate.largest:,}" if estimate.largest else ""
        text = f"fits on {gpus}{largest}{' only at first' * has_failed}: it needs {need}"
    is_partial = bool(estimate._unwatched) and estimate._fits and estimate._is_whole
    return Headline(f"{estimate.target} {text}{', but not all was measured' * is_partial}", tone)


def _holders(estimate: Estimate) -> Section:
    shown = [each for each in estimate.holders if each.size >= _LEAST_SHARE * estimate.peak]
    columns = {
        "size": [Text(gib(each.size), wraps=False) for each in shown],
        "part": [Text(each.part) for each in shown],
        "module": [Text(clip(each.module, 50), code=True, wraps=False) for each in shown],
        "made at": [Text(clip(str(each.location or ""), 200)) for each in shown],
        "": [Text(clip(each.location.source if each.location else "", 40), code=True) for each in shown],
    }
    return Section(f"What holds most at the peak, on rank {estimate.rank}", [Table.of_columns(columns)], open=True)
