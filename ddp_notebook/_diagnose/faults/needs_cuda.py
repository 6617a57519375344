"""`undecided`: on pretend GPUs, the code reached something that only real ones can do."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Inquiry, Role
from ddp_notebook._findings import Finding
from ddp_notebook._protocol.events import Event

_MAX_REASON = 300


class NeedsCuda(Event, tag="NeedsCuda", frozen=True):
    """Says so of the exception that follows it."""


class NeedsRealGpus(Collecting[NeedsCuda]):
    role = Role.CAUSE
    hears = (NeedsCuda,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        records = enumerate(self.history.ranks)
        failures = {rank: record.failure for rank, record in records if record.failure and self.heard[rank]}
        if not failures:
            return []
        inquiry.explained |= set(failures)
        first = next(iter(failures.values()))
        frames, reason = first.frames[::-1], first.message.strip().partition("\n")[0][:_MAX_REASON]
        return [
            Finding(
                "undecided",
                "warning",
                f"The code needs a real GPU{wording.at(frames)}, so pretend ones can show nothing past that line."
                f"{wording.quote(frames)}\nIt raised {first.type}: {reason}",
                "This is no fault of your code. Run the trial on a machine with a GPU, where one is enough, or turn "
                "that part off for the trial.",
                ranks=tuple(failures),
                locations=wording.locations([frames]),
                traceback=first.traceback,
            )
        ]
