"""A rank's part in a comparison. Unlike a probe, it may change the run, and remarks on it when it does."""

from ddp_notebook._frameworks import FRAMEWORKS
from ddp_notebook._measuring.checkpoints import SaveRestorer, SaveWatcher
from ddp_notebook._measuring.log import StepLog
from ddp_notebook._measuring.noise import NoiseTape
from ddp_notebook._measuring.progress import ProgressMeasurer
from ddp_notebook._measuring.steps import CollectiveMeasurer, StepMeasurer
from ddp_notebook._measuring.switching_off import LayerSwitch
from ddp_notebook._measuring.tapes import Playing, Recording
from ddp_notebook._protocol.measures import Measure
from ddp_notebook._taps.collectives import collectives
from ddp_notebook._taps.steps import steps


def install(measure: Measure) -> None:
    """After the probes, and before the step limit."""
    log = StepLog(measure).start()
    StepMeasurer(log).start()
    if collectives.is_up:
        CollectiveMeasurer(log).start()
    if measure.break_at:
        progress = ProgressMeasurer(log).start()
        (SaveWatcher if measure.role == "unbroken" else SaveRestorer)(log, progress).start()
        for framework in FRAMEWORKS if measure.breaks_trainers else ():
            framework.break_training(
                str(measure.file("checkpoint", role="unbroken")),
                None if measure.role == "resumed" else lambda: steps.count == measure.break_at,
            )
    else:
        if measure.switches_off:
            LayerSwitch(log).start()
        (Recording if measure.role == "ranks" else Playing)(log).start()
        if measure.role != "in turn" and measure.keeps_noise:
            NoiseTape(log).start()
