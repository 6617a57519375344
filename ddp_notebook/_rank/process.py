"""Makes a forked process what a fresh one under torchrun would be."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import multiprocessing
import os
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ddp_notebook import _frameworks, _remote
from ddp_notebook._code import sources
from ddp_notebook._environment import machine
from ddp_notebook._files import guard
from ddp_notebook._internals import interpreter, patching, rich_live, torch_compiler
from ddp_notebook._payload import seeds, settings
from ddp_notebook._protocol import state
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._rank.group import DefaultGroup
from ddp_notebook._remote import wandb_runs


def prepare(launch: Launch, scratch: str) -> guard.FileGuard:
    sys.argv = [""]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    multiprocessing.set_start_method(None, force=True)
    if sys.platform == "linux" and launch.settings is not None:  # a script gets Python's own default
        multiprocessing.set_start_method("fork")  # only forked DataLoader workers know a cell's classes
    _let_the_user_choose_start_method()
    interpreter.keep_multiprocessing_files_in(scratch)
    _frameworks.announce_rank()
    rich_live.install()
    _read_users_modules_afresh()
    if launch.modules:
        sys.meta_path.insert(0, _ShippedModules(launch.modules))
    seeds.apply(launch.start, int(os.environ.get("RANK", 0)))
    _share_cores(launch.processes)
    return _protect_the_users_work(launch, scratch)


@contextlib.contextmanager
def loading(launch: Launch, group: DefaultGroup) -> Iterator[None]:
    """Modules that the target imports set things that the caller may have changed since, so the caller's come last."""
    seed = torch.initial_seed()
    warnings.filterwarnings("ignore", module=r"ddp_notebook\._payload\.")  # rebuilding objects repeats their warnings
    yield
    if launch.settings is None:
        return
    settings.apply(launch.settings)
    if launch.start.number is None and launch.start.states == state.States():
        return
    imported = str(torch.initial_seed()).encode()
    if not group.rank and group.size > 1:
        group.store.set("imported seed", imported.decode())
    # A module that seeds each rank in its own way means them to differ.
    if torch.initial_seed() != seed and (not group.rank or group.store.get("imported seed") == imported):
        seeds.apply(launch.start, group.rank)


def _protect_the_users_work(launch: Launch, scratch: str) -> guard.FileGuard:
    installed = guard.install(torch_compiler.skip_with_callees, lists=True)
    guard_remote_writes(launch, installed, scratch)
    if launch.wandb_config:
        wandb_runs.carry_on(json.loads(launch.wandb_config))
    return installed


def guard_remote_writes(launch: Launch, files: guard.FileGuard, scratch: str) -> None:
    """A comparison's last run may keep its files, but it is a rehearsal all the same."""
    store, undoes = files.plan.store, files.plan.undoes
    trackers = os.path.join(scratch if launch.is_live else store, "remote")
    undoes = "always" if undoes != "never" and launch.is_quiet else undoes
    _remote.guard(_remote.RemotePolicy(store, trackers, undoes, launch.is_quiet))


def _let_the_user_choose_start_method() -> None:
    for module in (multiprocessing, torch.multiprocessing):
        patching.wrap((module, "set_start_method"), lambda choose, method, force=False: choose(method, force=True))


def _share_cores(processes: int) -> None:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(chosen) if chosen.isdigit() and int(chosen) else max(machine.cores() // processes, 1)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)


def _read_users_modules_afresh() -> None:
    """Cached bytecode is trusted by size and whole seconds, so it can hide a quick edit."""

    def get_code(cached: Any, self: Any, fullname: str) -> Any:
        path = self.get_filename(fullname)
        return self.source_to_code(self.get_data(path), path) if sources.is_users(path) else cached(self, fullname)

    patching.wrap((importlib.machinery.SourceFileLoader, "get_code"), get_code)


class _ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The user's own modules, on a machine that does not have their files."""

    def __init__(self, modules: Mapping[str, tuple[str, str]]) -> None:
        self._modules = modules

    def find_spec(self, fullname: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self._modules:
            return None
        file = self._modules[fullname][0]
        spec = importlib.util.spec_from_loader(fullname, self, origin=file, is_package=file.endswith("__init__.py"))
        if spec is not None:
            spec.has_location = True
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        file, text = self._modules[module.__name__]
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
