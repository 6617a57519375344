"""A rank's part in comparing whole loops. Unlike a probe, it may change the run, and remarks on it when it does."""

from ddp_notebook._frameworks import FRAMEWORKS
from ddp_notebook._measuring.notebook import Notebook
from ddp_notebook._measuring.steps import Steps
from ddp_notebook._measuring.tapes import Playing, Recording
from ddp_notebook._probes import Probes
from ddp_notebook._probes.collectives import Collectives
from ddp_notebook._protocol.measures import Measure


def install(measure: Measure, probes: Probes | None) -> None:
    """After the probes, and before the steps are counted."""
    notebook = Notebook(measure)
    Steps(notebook).install(probes.probe(Collectives) if probes else None)
    if measure.role == "ranks":
        Recording(notebook).install()
    elif measure.role in ("joined", "in turn"):
        Playing(notebook).install()
    else:
        for framework in FRAMEWORKS:
            framework.break_training(
                str(measure.file("checkpoint", role="unbroken")),
                None if measure.role == "resumed" else lambda: notebook.number == measure.break_at,
            )
