"""`unloaded-state`: a load that left a model or an optimizer as it was, and memory that nothing filled."""

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.suspicions import Suspected, Suspicion
from ddp_notebook._findings import Location, Severity


class UnloadedState(Suspicion):
    kind = "unloaded-state"
    signs = ("unmatched", "unfilled", "unread")

    def holds(self, event: Suspected, ranks: list[int]) -> bool:
        """Ranks that load an empty dict may be about to get rank 0's state."""
        return event.sign == "unfilled" or bool(event.others) or 0 in ranks

    def word(self, event: Suspected, frames: tuple[Location, ...]) -> tuple[Severity, str, str]:
        where = f"{wording.at(frames)}.{wording.quote(frames)}"
        if event.sign == "unfilled":
            return (
                "error",
                f"Nothing filled {event.listing} after to_empty{where}\nThe model ran on whatever that memory held.",
                "Initialise or load every parameter and buffer after to_empty. A state dict lacks the buffers that "
                "were registered with persistent=False, so compute those again, and tie shared weights again.",
            )
        if event.sign == "unread":
            return (
                "error",
                f"The optimizer's state is in the checkpoint, and was not loaded{where}\nA distributed checkpoint "
                f"fills only the keys that it is given, and a new optimizer has none, so {event.others[0]} started "
                f"afresh without {event.listing}.",
                "Save and load it through torch.distributed.checkpoint.state_dict, which makes the keys:\n"
                '    dcp.load(state := {"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=path)\n'
                '    set_optimizer_state_dict(model, optimizer, state["optimizer"])',
            )
        given = f"keys such as {', '.join(event.others[:3])}" if event.others else "no keys"
        return (
            "error" if event.others else "warning",
            f"load_state_dict loaded nothing{where}\nThe state dict has {given}, and the model wants {event.listing}. "
            "strict=False hides that.",
            f"{_rename(event)} Then leave strict=True, or look at the missing_keys that the call returns.",
        )


def _rename(event: Suspected) -> str:
    for wanted in event.names:
        for given in event.others:
            if wanted.endswith(f".{given}"):
                return f"Load it into the model's .{wanted.removesuffix(f'.{given}')}, which has these keys."
            if given.endswith(f".{wanted}"):
                prefix = given.removesuffix(wanted)
                return f"Take {prefix!r} off each key, with key.removeprefix({prefix!r})."
    return "Pick the model's own state out of the checkpoint, under the names that the model has."
