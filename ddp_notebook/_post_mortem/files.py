"""Tells logs and dumps from other files, and explains the job that left them."""

import codecs
import os
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import count
from ddp_notebook._post_mortem import flight_recorder, verdict
from ddp_notebook._post_mortem.job import OutsideJob
from ddp_notebook._post_mortem.logs import reading, sifting
from ddp_notebook._results import saved
from ddp_notebook._results.trial import Trial

OnProgress = Callable[[float], None]

_HEAD_BYTES, _DEEPEST, _MOST_ENTRIES = 4096, 4, 200_000
_LOGS_NAME = re.compile(r"(?i)(^|[._-])(logs?|out|err|txt|std(out|err)|[oe]\d+)([._-]?\d+)?(\.gz)?$|^slurm-")
_JSON = re.compile(rb'\W{0,4}\{\s*"(?!log")')  # but Docker keeps a log as lines of it
_DUMPS_KEY = re.compile(rb'(?:"|\x00|\x8c.)(?:entries|pg_config|pg_status|nccl_comm_state|comm_lib_version)')
_SLURM_JOB = re.compile(r"(?:slurm|job)[-_.]?(\d+(?:_\d+)?)\.(?:out|err|log)")
_ATTEMPT = re.compile(r"(.*)/attempt_(\d+)/")


def explain_file(path: Path, on_progress: OnProgress) -> Trial | None:
    """None if it is neither a dump nor a log. A text file of any name is a log if it reads like one."""
    if path.exists() and not path.is_file():
        raise WrongCall(f"{path} is a pipe or a device. Save what it gives to a file, and name that.")
    head, is_named_so = _head(path), bool(_LOGS_NAME.search(path.name))
    if saved.begins_as_ours(head):
        return None
    if is_dump(path):
        return _explain(path, [], [path], [], on_progress)
    is_text = b"\x00" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_named_so and (_JSON.match(head) or not (is_text or path.suffix == ".gz")):
        return None
    return _explain(path, [path], [], [], on_progress, must_show_something=not is_named_so)


def explain_folder(folder: Path, on_progress: OnProgress) -> Trial | None:
    logs, dumps = [], []
    for file in sorted(_files_in(folder)):
        is_log = _LOGS_NAME.search(file.name) and file.name != "requirements.txt"
        if re.search(r"\d(\.[a-z]+)?$", file.name) and is_dump(file):
            dumps.append(file)
        elif is_log:
            logs.append(file)
    notes: list[str] = []
    logs = _of_the_newest_job(logs, notes)
    return _explain(folder, logs, dumps, notes, on_progress) if logs or dumps else None


def _explain(
    path: Path,
    logs: list[Path],
    dumps: list[Path],
    notes: list[str],
    on_progress: OnProgress,
    *,
    must_show_something: bool = False,
) -> Trial | None:
    job = OutsideJob(path.absolute().name, notes=notes)
    if logs:
        job.sources.append("its log" if len(logs) == 1 else count(len(logs), "log"))
        sifting.Sifting(job, reading.read(logs, on_progress), logs).run(has_dumps=bool(dumps))
        if must_show_something and not (
            job.size or job.findings or job.oom_kill or (job.blank and job.blank.traceback)
        ):
            return None
    if dumps:
        job.sources.append(count(len(dumps), "Flight Recorder dump"))
        flight_recorder.read(job, dumps, on_progress)
    job.notes.append(
        "Nothing watched this job, so faults that raise no error, such as replicas that drift, cannot show."
    )
    return verdict.reach(job)


def _head(file: Path) -> bytes:
    with file.open("rb") as raw:
        return raw.read(_HEAD_BYTES)


def is_dump(file: Path) -> bool:
    head = _head(file)[:512]
    return bool((head.startswith(pickle.PROTO) or _JSON.match(head)) and _DUMPS_KEY.search(head))


def _files_in(folder: Path) -> Iterator[Path]:
    seen = 0
    for parent, folders, names in os.walk(folder):
        is_deep = len(Path(parent).relative_to(folder).parts) >= _DEEPEST
        folders[:] = (
            [] if is_deep else [name for name in folders if not name.startswith(".") and name != "site-packages"]
        )
        if (seen := seen + len(names) + len(folders)) > _MOST_ENTRIES:
            raise WrongCall(f"{folder} holds over {_MOST_ENTRIES:,} files. Name the folder of one job's logs or dumps.")
        yield from (file for name in names if not name.startswith(".") and (file := Path(parent, name)).is_file())


def _of_the_newest_job(logs: list[Path], notes: list[str]) -> list[Path]:
    """Slurm names a file after its job, and torchrun makes a folder for each attempt."""
    jobs = {file: found[1] for file in logs if (found := _SLURM_JOB.match(file.name))}
    if len(set(jobs.values())) > 1:
        newest = max(jobs, key=lambda file: (file.stat().st_mtime, file.name))
        notes.append(
            f"The folder has logs of {len(set(jobs.values()))} jobs. This is the newest, that of {newest.name}."
        )
        return [file for file in jobs if jobs[file] == jobs[newest]]
    attempts = {file: (found[1], int(found[2])) for file in logs if (found := _ATTEMPT.match(file.as_posix()))}
    last = dict(sorted(attempts.values()))
    if earlier := {file for file, (run, attempt) in attempts.items() if attempt < last[run]}:
        notes.append("torchrun started the job more than once. This is its last attempt.")
    return [file for file in logs if file not in earlier]
