"""What a smoke test lived through, and which of the user's lines it did not reach."""

from ddp_notebook._display import files
from ddp_notebook._display.blocks import Block, Table, Text
from ddp_notebook._display.wording import clip
from ddp_notebook._findings import count
from ddp_notebook._results.trial import STAGES, Stage, Trial

_MOST_LINES = 8
_WORDS: dict[Stage, str] = {
    "last-batch": "the last batch",
    "epoch-end": "the epoch's end",
    "evaluation": "evaluation",
    "save": "a save",
    "next-epoch": "the next epoch's start",
}


def blocks(trial: Trial) -> list[Block]:
    if not trial.lived:
        return []
    words = _WORDS | {"steps": count(trial.steps, "step")}
    told: list[Block] = [Text(f"Lived through: {', '.join(words[stage] for stage in trial.lived)}.")]
    if trial.outcome != "finished":  # what comes after a failure is no news
        return told
    if missed := [words[stage] for stage in STAGES if stage not in trial.lived]:
        told.append(Text(f"Not reached: {', '.join(missed)}.", "quiet"))
    if trial.unreached:
        rows = [
            (Text(f"{clip(files.short(place.file), 60)}, line {place.line}"), Text(clip(place.source, 80), code=True))
            for place in trial.unreached[:_MOST_LINES]
        ]
        told.append(Table(["did not run", "collective, save or load"], rows))
    if len(trial.unreached) > _MOST_LINES:
        told.append(Text(f"… and {count(len(trial.unreached) - _MOST_LINES, 'other line')}, in .unreached", "quiet"))
    return told
