"""`nothing-ran`: every rank ended well, and none took an optimizer step that was expected of it."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry, Role
from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Idle

_MOST_TELLING = ("trainer", "exit", "loader")
_UNKNOWN = Idle(
    "exit",
    "The code ran to its end, and stepped no torch.optim optimizer.",
    "Check that the training loop is reached and has data. Weights that are updated by hand are not counted: for "
    "those, leave out steps and bound the loop yourself.",
)


class NothingRan(Collecting[Idle]):
    role = Role.LAST_RESORT
    hears = (Idle,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history = self.history
        if not inquiry.has_ended_well(history) or any(record.steps for record in history.ranks):
            return []
        reasons = {
            rank: idle
            for rank, record in enumerate(history.ranks)
            if (idle := _reason(history, record, self.heard[rank]))
        }
        asked = history.asked.steps
        first = min(reasons.values(), key=lambda idle: _MOST_TELLING.index(idle.cause), default=_UNKNOWN)
        if not asked and (not reasons or first.cause == "loader"):
            return []
        frames = first.frames[::-1] or (() if history.asked.is_script else history.asked.frames[::-1])
        opening = "The Trainer took no optimizer step" if first.cause == "trainer" else "No optimizer step was taken"
        opening += f", of the {asked} that were asked for" if asked and asked > 1 else ""
        looked = history.looked_for_gpus if first.cause == "exit" else None
        return [
            Finding(
                "nothing-ran",
                "error" if asked or first.cause == "trainer" else "warning",
                f"{opening}. {first.why}" + (f"\nAt {frames[0]}:{wording.quote(frames)}" if frames else ""),
                f"{wording.pretend_after(looked.frames, history.asked)}\nIf that is not why: {first.fix}"
                if looked
                else first.fix,
                ranks=tuple(rank for rank in range(len(history.ranks)) if reasons.get(rank, _UNKNOWN).why == first.why),
                locations=wording.locations([frames]),
            )
        ]


def _reason(history: History, record: RankHistory, heard: list[Idle]) -> Idle | None:
    told = list(heard)
    if history.asked.is_script and record.exited and not record.returned:
        fix = "See the end of the rank's log for why it did."
        told.append(Idle("exit", "The script left by os._exit.", fix, record.sites.get(record.beat.site, ())))
    return min(told, key=lambda idle: _MOST_TELLING.index(idle.cause), default=None)
