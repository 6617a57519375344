"""`attach`."""

from ddp_notebook import _display
from ddp_notebook._errors import WrongCall
from ddp_notebook._results.trial import Trial


def attach(pid: int) -> Trial:
    """Say where a job that is running on this machine hangs, and leave it running.

    `pid` is the process id of its launcher, such as torchrun, or of any of its ranks. This reads the ranks' stacks a
    few times, and names the rank that the others wait for. It needs py-spy: pip install "ddp-notebook[attach]".
    """
    if type(pid) is not int or pid <= 0:
        raise WrongCall(f"attach takes a process id, such as 31337, not {pid!r}. `pgrep -af python` lists them.")
    from ddp_notebook._post_mortem import attaching

    with _display.progress_bar(f"Reading the stacks of process {pid}") as on_progress:
        return attaching.explain(pid, on_progress)
