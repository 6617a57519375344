"""The kernel's side of guarding files: it owns a trial's store, and at the end keeps or undoes what was written."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from ddp_notebook._files import children, nodes, stores, upkeep
from ddp_notebook._files.journal import Undoes
from ddp_notebook._findings import Finding
from ddp_notebook._payload.outbound import GuardHooks
from ddp_notebook._results import files as results
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial.options import Options


class Writes:
    def __init__(self, options: Options, *, has_trainer: bool) -> None:
        self.name = stores.new_name()
        self.nodes: list[nodes.StoreNode] = []
        # Those of the trial's own that may still listen when it has ended. Where they are not known, any may.
        self.ports: list[int] | None = None if options.nodes or options.is_live else []
        self._is_local = not options.nodes
        self._always = options.files == "undo" or (options.files == "auto" and options.steps is not None)
        self._is_automatic, self._is_compared = options.files == "auto", options.is_compared
        self.has_trainer = has_trainer
        self._report = stores.StoreReport()
        self._silent: list[nodes.StoreNode] = []

    @property
    def undoes(self) -> Undoes:
        is_on_damage = self._is_automatic and (self.has_trainer or self._is_compared)
        return "always" if self._always else "on damage" if is_on_damage else "never"

    @property
    def _is_due(self) -> bool:
        return stores.is_due(self.undoes, self._report.files) or self._report.remote.must_undo

    def undo_whatever_was_asked(self) -> None:
        self._always = True

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """The ranks must be gone when it ends, or at rest."""
        with stores.outlived(stores.named(self.name)) if self._is_local else contextlib.nullcontext():
            try:
                yield
            finally:
                self._close()

    def told_in(self, trial: Trial) -> Trial:
        files = self._report.files
        findings = [_not_undone(results.left_alone(files.left, files.folder))] if files.left else []
        if self._silent and self.undoes != "never":
            prefixes = ", ".join(node.prefix for node in self._silent)
            command = upkeep.restoring(self.name)
            findings.append(_not_undone(f"{prefixes} gave no answer. To be sure of its files, run there: {command}"))
        remote = self._report.remote.notes(is_undone=self._is_due, own_ports=self.ports)
        return dataclasses.replace(
            trial,
            files=files,
            findings=(*trial.findings, *findings),
            notes=(*trial.notes, *self._report.notes, *remote),
            unwatched=(*trial.unwatched, *map(results.in_doubt, files.doubts if self.undoes != "never" else ())),
        )

    def _close(self) -> None:
        if self._is_local:
            self._report = nodes.answer(self.undoes, stores.named(self.name))
            return
        self._report, self._silent = nodes.ask(self.nodes, self.undoes, self.name)
        if (files := self._report.files) and not files.undone and self._is_due:
            followed, silent = nodes.ask(files._nodes, "follow", self.name)
            self._report = dataclasses.replace(self._report, files=followed.files)
            self._silent += silent


@contextlib.contextmanager
def of_pickling_hooks() -> Iterator[GuardHooks]:
    """Guards the children that pack, if there are any. A hook may write for the ranks, so it is undone last."""
    with contextlib.ExitStack() as exits:
        yield functools.cache(lambda: exits.enter_context(children.undone()).enter)


def _not_undone(message: str) -> Finding:
    return Finding("not-undone", "warning", message, "Look at those files before you go on with the real run.")
