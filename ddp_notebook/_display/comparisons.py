"""A comparison as blocks: one table of what passed and what failed, then why."""

from ddp_notebook._display import curves, files, trials
from ddp_notebook._display.blocks import Block, Findings, Headline, Section, Table, Text, Tone
from ddp_notebook._display.wording import clip
from ddp_notebook._results.comparison import Comparison, Verdict

_TONES: dict[Verdict, Tone] = {
    "passed": "good",
    "failed": "bad",
    "differs": "warn",
    "undecided": "warn",
    "skipped": "quiet",
}


def outline(comparison: Comparison) -> list[Block]:
    rows = comparison.rows
    columns = {
        "run": [Text(row.name) for row in rows],
        "result": [Text(row.verdict, _TONES[row.verdict]) for row in rows],
        "steps": [Text("" if row.steps is None else f"{row.steps:,}") for row in rows],
        "loss": [Text("" if row.loss is None else f"{row.loss:.6g}") for row in rows],
        "gradients": [Text(row.gradients) for row in rows],
        "why": [Text(clip(row.reason, 160)) for row in rows],
    }
    tone: Tone = "bad" if not comparison.ok else "warn" if comparison.findings else "good"
    ddp = comparison.trials.get("ddp")
    ranks = ddp or comparison.trials.get("unbroken")
    is_pretend = any(trial.device == "pretend" and not trial._is_rehearsed for trial in comparison.trials.values())
    runs = [
        Section(
            f"The {name} trial", [Text(trial.placement, "quiet"), *trials.details(trial), *trials.log_endings(trial)]
        )
        for name, trial in comparison.trials.items()
    ]
    return [
        Headline((comparison.summary or comparison.target) + ", on pretend GPUs" * is_pretend, tone),
        Table.of_columns(columns),
        *([Text(f"It ran as {ranks.placement}.", "warn" if is_pretend else "quiet")] if ranks and ranks.ranks else ()),
        Findings(comparison.findings),
        *filter(None, [curves.image(comparison)]),
        *(Text(note, "quiet") for note in comparison.notes),
        *(Text(f"Not watched under DDP: {gap}", "warn") for gap in (ddp.unwatched if ddp else comparison._gaps)),
        *(files.blocks(ddp.files) if ddp else ()),
        *runs,
    ]
