"""Drafts a reproduction, verifies and minimises it when asked, and writes its folder."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ddp_notebook._reproduce import documents, including, minimising, saving, verifying
from ddp_notebook._reproduce.drafting import Draft, Drafter
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial import template

_MOST_NAMED = 12  # of more files, only their folders are
_SECONDS_TO_VERIFY = 600  # beside the time that the ranks are given


@dataclass(frozen=True)
class Export:
    folder: Path
    repo: str | None
    verify: bool
    minimise: bool
    budget: float
    include: tuple[Path, ...]


def write(result: Report | Trial | Comparison, request: Export, say: Callable[[str], None]) -> tuple[Path, str]:
    """The notebook's path, and what to tell the user."""
    badges = documents.badges(request.repo)
    say("reading the history")
    drafter = Drafter(result, including.read(request.include))
    draft, remarks = drafter.draft(), list[str]()
    saving.require_room(request.folder, [*draft.program.files, documents.NOTEBOOK, documents.ISSUE])
    if request.verify or request.minimise:
        # torchrun and each of its ranks import torch anew, and with the templates they would outgrow a small machine.
        with template.set_aside() if draft.program.seconds else contextlib.nullcontext():
            draft, remarks = _verified(drafter, draft, request, say)
    account = drafter.account(draft, badges, remarks)
    binder = documents.binder(draft.around.pins)
    files = draft.program.files | {
        documents.ISSUE: documents.issue(account),
        documents.BINDER: binder,
    }
    if documents.is_gist(request.repo):
        files[documents.GISTS_BINDER] = binder
    files |= {documents.PICTURE: account.picture.svg} if account.picture else {}
    files[documents.NOTEBOOK] = documents.notebook(draft.program, draft.around.pins, account, files)
    saving.save(request.folder, files)
    count = len(draft.kept.statements)
    names = sorted(files if len(files) <= _MOST_NAMED else {re.sub(r"/.*", "/", name) for name in files})
    lines = [
        f"Wrote {request.folder}: {', '.join(names)}",
        *([f"It keeps {count} statement{'s' * (count != 1)} of this kernel's history."] if count else []),
        *account.remarks,
        *documents.lists(account),
        *(f"    {line}" for line in account.redacted),
        *(["To add text files, such as a configuration, pass include= (--include PATH)."] if account.left_out else []),
        "Nothing was uploaded. Read the files before you share them: no detector finds every secret.",
    ]
    return request.folder / documents.NOTEBOOK, "\n".join(lines)


def _verified(drafter: Drafter, draft: Draft, request: Export, say: Callable[[str], None]) -> tuple[Draft, list[str]]:
    if draft.program.gpus and draft.program.gpus > torch.cuda.device_count():
        return draft, ["Not verified: this machine has too few GPUs."]
    seconds = _SECONDS_TO_VERIFY + draft.program.seconds
    verdict = verifying.verify(draft.program, drafter.failure, seconds, lambda doing: say(f"verifying, {doing}"))
    if not request.minimise:
        return draft, [verdict.text]
    if not verdict.same:
        return draft, [verdict.text, "Not minimised, since the failure did not appear."]
    draft, told = minimising.minimise(drafter, draft, request.budget, say)
    return draft, [verdict.text, told]
