"""Keeps a run that undoes from changing anything remote. It meets each family of clients at its lowest layer."""

import dataclasses
import json
import os
from pathlib import Path

from ddp_notebook._remote import aws, comet, connections, file_systems, http, hub, mlflow_runs, trackio, wandb_runs
from ddp_notebook._remote.diversion import VARIABLE, Diversion, RemotePolicy

__all__ = ["RemotePolicy", "guard", "guard_as_inherited", "guard_data", "is_ours"]

_STARTUP = str(Path(__file__).with_name("startup"))
_installed: list[Diversion] = []


def guard(policy: RemotePolicy) -> None:
    """For this process and every Python that it starts. Live ranks call it again with each new store."""
    if not _installed:
        for name in () if VARIABLE in os.environ else (*wandb_runs.VARIABLES, *mlflow_runs.VARIABLES):
            os.environ.pop(name, None)  # they are the caller's. In a rank's child, they lead to the rank's own run.
        _installed.append(Diversion(policy))
        wandb_runs.confine(_installed[0])
        mlflow_runs.confine(_installed[0])
    diversion = _installed[0]
    diversion.follow(policy)
    if policy.undoes == "never" and not policy.is_quiet:
        return
    if not diversion.has_all_guards:
        diversion.has_all_guards = True
        for family in (connections, aws, file_systems, hub, comet, trackio):
            family.install(diversion)
        http.install([hub.Hub(diversion), comet.CometApi(diversion), mlflow_runs.MlflowApi(diversion)])
    os.environ[VARIABLE] = json.dumps(dataclasses.asdict(policy))
    if _STARTUP not in (path := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, path)))


def guard_data(folder: str) -> None:
    """For this process alone: writes to buckets and the Hub go to `folder`.

    Trackers are left out. Their guards replace public functions, which could then not be pickled by their names.
    """
    diversion = Diversion(RemotePolicy(folder, folder, "always", is_quiet=True))
    for family in (aws, file_systems, hub):
        family.install(diversion)
    http.install([hub.Hub(diversion)])


def is_ours(path: str) -> bool:
    """Whether a local file only stands for something remote."""
    return any(path.startswith((str(each.journal.folder), each.policy.trackers)) for each in _installed)


def guard_as_inherited() -> None:
    if VARIABLE in os.environ:
        guard(RemotePolicy(**json.loads(os.environ[VARIABLE])))
