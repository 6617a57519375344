"""The kernel's side of guarding files: it owns a trial's store, and at the end keeps or undoes what was written."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from ddp_notebook._files import guard, nodes, store, stores, undoing
from ddp_notebook._files.changes import Files
from ddp_notebook._findings import Finding
from ddp_notebook._results import files as results
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial.options import Options


class Writes:
    def __init__(self, options: Options, *, has_trainer: bool) -> None:
        self.name = stores.new_name()
        self.nodes: list[nodes.Node] = []
        self._is_local = not options.nodes
        self._always = options.files == "undo" or (options.files == "auto" and options.steps is not None)
        self._is_automatic, self._is_compared = options.files == "auto", options.is_compared
        self.has_trainer = has_trainer
        self._files, self._notes = Files(), list[str]()
        self._silent: list[nodes.Node] = []

    @property
    def _on_damage(self) -> bool:
        return self._is_automatic and (self.has_trainer or self._is_compared)

    @property
    def may_undo(self) -> bool:
        return self._always or self._on_damage

    def undo_whatever_was_asked(self) -> None:
        self._always = True

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """The ranks must be gone when it ends."""
        with stores.owning(stores.named(self.name)) if self._is_local else contextlib.nullcontext():
            try:
                yield
            finally:
                self._close()

    def told_in(self, trial: Trial) -> Trial:
        findings = [_not_undone(results.left_alone(self._files.left, self._files.folder))] if self._files.left else []
        if self._silent and self.may_undo:
            prefixes = ", ".join(node.prefix for node in self._silent)
            findings.append(_not_undone(f"No files were put back through {prefixes}, which gave no answer."))
        notes = (*trial.notes, *self._notes)
        return dataclasses.replace(trial, files=self._files, findings=(*trial.findings, *findings), notes=notes)

    def _close(self) -> None:
        if self._is_local:
            self._files = stores.close(stores.named(self.name))
            self._notes = stores.tidy(has_grown=bool(self._files))
        else:
            self._files, self._notes, self._silent = nodes.ask(self.nodes, "close", self.name)
        if self._files and (self._always or (self._on_damage and (self._files.changed or self._files.removed))):
            if self._is_local:
                self._files = undoing.undo(stores.named(self.name))
            else:
                self._files, _, silent = nodes.ask(self._files._nodes, "undo", self.name)
                self._silent += silent


@contextlib.contextmanager
def of_pickling_hooks() -> Iterator[Callable[[], object]]:
    """Yields what starts guarding in the child that packs. A hook may write for the ranks, so it is undone last."""
    folder = stores.named(stores.new_name())
    with stores.owning(folder):
        try:
            yield lambda: guard.install(guard.Watch(str(folder), str(folder), is_strict=True))
        finally:
            if stores.close(folder) and not undoing.undo(folder).left:
                store.remove(folder)


def _not_undone(message: str) -> Finding:
    return Finding("not-undone", "warning", message, "Look at those files before you go on with the real run.")
