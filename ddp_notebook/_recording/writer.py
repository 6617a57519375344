"""Watches a script inside a job that another launcher started. The script keeps its process, signals and exit code."""

import contextlib
import faulthandler
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import uuid
from collections.abc import Sequence
from pathlib import Path

from ddp_notebook import _probes
from ddp_notebook._environment.versions import versions
from ddp_notebook._internals import lookup
from ddp_notebook._payload.targets import Script
from ddp_notebook._probes import pulse
from ddp_notebook._probes.progress import StepCount
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Event, Exited, Interrupted, Returned, Started
from ddp_notebook._recording import tape, tee
from ddp_notebook._stacks import dumps, failures, reporting, threads

DEFAULT_PARENT = "ddp_notebook_records"


def default_folder() -> Path:
    """Every rank of a job arrives at the same one by itself."""
    variables = os.environ
    restarts = variables.get("TORCHELASTIC_RESTART_COUNT", "0")
    ending = "" if restarts == "0" else f"-restart-{restarts}"
    if "SLURM_JOB_ID" not in variables:
        return Path(DEFAULT_PARENT, _launch_name() + ending)
    if requeued := variables.get("SLURM_RESTART_COUNT"):  # such a job keeps its id
        ending = f"-requeue-{requeued}{ending}"
    step = f"slurm-{variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID', 0)}{ending}"
    if "TORCHELASTIC_RUN_ID" not in variables:
        return Path(DEFAULT_PARENT, step)
    # One step can hold several launches, together or in turn.
    folders = (Path(DEFAULT_PARENT, step + f"-launch-{number}" * (number > 1)) for number in itertools.count(1))
    return next(filter(_claim, folders))


def _launch_name() -> str:
    variables = os.environ
    if variables.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return variables["TORCHELASTIC_RUN_ID"].replace(os.sep, "-")
    if variables.get("WORLD_SIZE") == variables.get("LOCAL_WORLD_SIZE"):
        return f"job-{os.getppid()}"
    return f"port-{variables.get('MASTER_PORT', 0)}"


def _claim(folder: Path) -> bool:
    """Whether the folder is this launch's. Of launches that reach it at once, one rename wins."""
    mark = f".{_launch_name()}-on-{os.environ.get('MASTER_PORT')}-of-{os.environ.get('WORLD_SIZE')}"
    (draft := folder.with_name(f".{uuid.uuid4().hex}")).mkdir(parents=True)
    (draft / mark).touch()
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
    return (folder / mark).exists() and not tape.RankFiles(folder, int(os.environ["RANK"])).header.exists()


def record(script: Script, argv: Sequence[str], folder: Path) -> None:
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    size = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1)
    files = tape.RankFiles(folder.resolve(), rank)
    header = tape.Header(
        tape.FORMAT,
        tape.VERSION,
        rank,
        size,
        socket.gethostname(),
        script.module or os.path.basename(script.path),
        versions(),
    )
    outbox.open_to(_tolerating_a_full_disk(tape.Tape(files, header)))
    if rank == 0:
        print(f"ddp_notebook: recording. Afterwards: ddp_notebook.load({str(folder)!r})", file=sys.stderr, flush=True)
    _copy_output_to(files.log)
    faulthandler.register(signal.SIGTERM, dumps.enable(files.stack), chain=True)
    os.register_at_fork(after_in_child=_leave_the_stack_file_alone)
    heart = pulse.Pulse()
    lookup.report_to(outbox.unwatched)
    _probes.start()
    StepCount().start()
    reporting.watch_threads()
    threading.Thread(target=_beat, args=(heart,), name=threads.SIDE_THREAD, daemon=True).start()
    outbox.send(Started("cpu"))
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        script(*argv)
    except BaseException as error:  # the user's code ran
        _report(error)
        raise
    _report(SystemExit())


def _report(error: BaseException) -> None:
    first, later = failures.unwind(error)
    code = reporting.exit_code(first) if isinstance(first, SystemExit) else 1
    _probes.finish(failed=bool(code))
    if isinstance(first, KeyboardInterrupt):
        outbox.send(threads.stacks_at(first), Interrupted())
    elif code:
        reporting.report(first, "run")
    else:
        if isinstance(first, SystemExit):
            reporting.report_early_exit(first)
        outbox.send(Returned("None"))
    reporting.report_cleanup(later)
    outbox.send(Exited(code))


def _beat(heart: pulse.Pulse) -> None:
    import torch

    is_on_gpu = False
    while threading.main_thread().is_alive():
        if not is_on_gpu and (is_on_gpu := torch.cuda.is_initialized()):
            outbox.post(Started("cuda"))
        heart.beat()
        time.sleep(pulse.INTERVAL)


def _tolerating_a_full_disk(recording: tape.Tape) -> outbox.Deliver:
    def deliver(events: list[Event]) -> None:
        try:
            recording.write(events)
        except OSError as error:
            outbox.close()
            with contextlib.suppress(OSError):
                print(f"ddp_notebook: the recording ends here, and the job goes on: {error}", file=sys.stderr)

    return deliver


def _copy_output_to(log: Path) -> None:
    pipes = {1: os.pipe(), 2: os.pipe()}
    readers = [reader for reader, _ in pipes.values()]
    command = [sys.executable, "-I", "-S", tee.__file__, str(log), *map(str, readers)]
    subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=readers).returncode = 0  # it outlives us by design
    for descriptor, (reader, writer) in pipes.items():
        os.dup2(writer, descriptor)
        os.close(reader)
        os.close(writer)


def _leave_the_stack_file_alone() -> None:
    """A DataLoader ends its workers with SIGTERM, which must not read as the rank's own end."""
    faulthandler.unregister(signal.SIGTERM)
    faulthandler.disable()
