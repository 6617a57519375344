"""The moments in a rank's own life at which listeners report what they hold, or start afresh."""

from ddp_notebook._taps.listeners import Signal, Tap


class RunTap(Tap):
    name = "run"

    def __init__(self) -> None:
        self.ended: Signal[[bool]] = Signal(self)  # the user's code, or a live rank's cell; True if it failed
        self.closing: Signal[[bool]] = Signal(self)  # after that, unless the rank waits for another cell
        self.cell_began: Signal[[]] = Signal(self)  # it is watched as closely as the start of a trial
        self.groups_lost: Signal[[]] = Signal(self)  # a live rank gives up its process groups


run = RunTap()
