"""The `spawn` transport: a dry run of `torch.multiprocessing.spawn` that moves nothing to shared memory."""

import contextlib
import io
import os
import pickle
import shutil
from multiprocessing import context, reduction
from typing import Any

from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import SendFault, Survey, Visit
from ddp_notebook._check.transports import importability
from ddp_notebook._check.transports.pickling import Pickle
from ddp_notebook._files import descriptors
from ddp_notebook._internals import torch_pickling

_BAD_DESCRIPTOR = "ValueError: bad value(s) in fds_to_keep"
_LAUNCHER_DESCRIPTORS = 8  # pipes and the resource tracker, for two processes
_PAGE = 4096
_SHARED_MEMORY = "/dev/shm"


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number

    def detach(self) -> int:
        return os.dup(self.number)


class _Launcher:
    """Stands in for the `Popen` that multiprocessing's reducers hand their descriptors to."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.handed: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.handed.append(descriptor)
        return descriptor


_SNIPPET = """\
import operator
import signal

import torch.multiprocessing

# Spawn can hang when its child fails early, so give it a minute. The child only receives the object.
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(60)
try:
    torch.multiprocessing.spawn(operator.is_, args=({obj},), nprocs=1)
finally:
    signal.alarm(0)"""


class Spawn(Pickle):
    name = "spawn"
    snippet = _SNIPPET
    starts_afresh = True

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        real = reduction.ForkingPickler(io.BytesIO())
        self.table = real.dispatch_table
        self.override = getattr(real, "reducer_override", None)  # as the module of a fix cell installs
        self._launcher = _Launcher()
        self._passed: set[int] = set()
        self._storages: dict[int, tuple[Any, Visit]] = {}

    @classmethod
    def prepare(cls, root: object) -> int:
        return len(descriptors.all_open())

    def judge_name(self, module: str, name: str) -> SendFault | None:
        return None if module == __name__ else importability.missing(module, name, inherits=True)

    def leave_process_state(self) -> None:
        self.survey.keep.append(torch_pickling.forget_process_group())

    def reduce(self, obj: Any) -> Any:
        self._launcher.handed.clear()
        value = super().reduce(obj)
        for descriptor in self._launcher.handed:
            self._pass_on(descriptor, self.visits[id(obj)])
        return value

    def stub(self, visit: Visit) -> bool:
        obj = visit.obj
        if torch_pickling.is_dense(obj):
            if obj.is_cpu or not obj.is_leaf:  # for a GPU's leaf tensor, the reducer would open an IPC handle
                self.reduce(obj)
        elif torch_pickling.is_storage(obj):
            if (storage := torch_pickling.untyped(obj)).device.type in ("cuda", "meta"):
                self.reduce(storage)  # raises
        elif torch_pickling.is_tensor(obj) and type(obj) in self.table and obj.is_cuda and obj.is_leaf:
            visit.swapped = True
            return True
        else:
            return super().stub(visit)
        visit.swapped = True
        storage = torch_pickling.storage_of(obj)
        if storage.device.type == "cpu" and storage.nbytes():
            key = torch_pickling.identity(storage)
            if key not in self._storages:
                self._storages[key] = storage, visit
                descriptor = torch_pickling.shared_descriptor(storage)
                if descriptor is not None and torch_pickling.shares_by_descriptor():
                    self._pass_on(descriptor, visit)
        return True

    def _pass_on(self, descriptor: int, visit: Visit) -> None:
        if descriptor in self._passed:
            visit.fail(SendFault("bad-descriptor", _BAD_DESCRIPTOR, detail="is also passed for another object"))
        elif descriptor < 0:
            visit.fail(SendFault("bad-descriptor", _BAD_DESCRIPTOR, detail="is closed"))
        else:
            self._passed.add(descriptor)
            try:
                os.fstat(descriptor)
            except OSError as error:
                visit.fail(SendFault("bad-descriptor", f"OSError: {error}", detail="is closed"))

    def send(self, obj: object) -> None:
        earlier = context.get_spawning_popen()
        context.set_spawning_popen(self._launcher)  # type: ignore[arg-type]
        try:
            super().send(obj)
            if self._storages:
                self._find_temporaries()
                self._check_limits()
        finally:
            context.set_spawning_popen(earlier)

    def _find_temporaries(self) -> None:
        """A storage that is freed with the pickler has lost its descriptor by the time the child starts."""
        if not torch_pickling.shares_by_descriptor():
            return
        counts = []
        for visit in list(self.visits.values()):
            if visit.reduction and not visit.swapped and self._makes_tensors(visit):
                with contextlib.suppress(Exception):  # a hook that works only once has been judged already
                    references = self.call(Visit(visit.obj), self._fresh_storages)
                    counts.append((visit, sum(reference.expired() for reference in references)))
        several = sum(count for _, count in counts) > 1
        error = _BAD_DESCRIPTOR if several else "RuntimeError: unable to resize file <filename not specified>"
        for visit, count in counts:
            if count:
                visit.fail(SendFault("temporary-tensor", error))

    def _makes_tensors(self, visit: Visit) -> bool:
        """Whether its reduce value leads to a tensor other than through its attributes."""
        seen = {id(visit.obj), *(id(value) for _, value in anatomy.parts(visit.obj))}
        pending = list(visit.contents())
        for _ in range(100_000):
            if not pending:
                return False
            part = pending.pop()
            if id(part) not in seen and (inner := self.visits.get(id(part))):
                seen.add(id(part))
                if torch_pickling.is_tensor(part) or torch_pickling.is_storage(part):
                    break
                pending += inner.contents()
        return True

    def _fresh_storages(self, owner: object) -> list[Any]:
        """Reduce `owner` again and let go, since the survey keeps alive all that the first reduction made."""
        references, visits, known = {}, self.visits, self._storages

        class Probe(pickle.Pickler):
            dispatch_table = self.table

            def persistent_id(self, obj: Any) -> int | None:
                if obj is not owner and id(obj) in visits:
                    return 0
                if not (torch_pickling.is_dense(obj) or torch_pickling.is_storage(obj)):
                    return None
                storage = torch_pickling.storage_of(obj)
                key = torch_pickling.identity(storage)
                if key not in known and storage.device.type == "cpu" and storage.nbytes():
                    references[key] = torch_pickling.weak_reference(storage)
                return 0

        Probe(io.BytesIO(), self.protocol).dump(owner)
        return list(references.values())

    def _check_limits(self) -> None:
        unshared = [(storage, visit) for storage, visit in self._storages.values() if not storage.is_shared()]
        if torch_pickling.shares_by_descriptor():
            import resource

            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            room = limit - self.kernel_state - _LAUNCHER_DESCRIPTORS
            if limit >= 0 and len(unshared) > max(room, 0):
                detail = (
                    f"{len(unshared):,} storages need a descriptor each, and the limit of {limit:,} leaves {room:,}"
                )
                fault = SendFault("descriptor-limit", "OSError: [Errno 24] Too many open files", detail=detail)
                self.survey.exceeded_limits.append((fault, room, {id(visit.obj): 1 for _, visit in unshared}))
        if os.path.isdir(_SHARED_MEMORY):
            sizes = {id(visit.obj): -(-storage.nbytes() // _PAGE) * _PAGE for storage, visit in unshared}
            free = shutil.disk_usage(_SHARED_MEMORY).free
            if (needed := sum(sizes.values())) > free:
                detail = f"its tensors need {needed / 2**20:,.1f} MiB of /dev/shm, and {free / 2**20:,.1f} MiB is free"
                fault = SendFault("shared-memory-limit", "No space left on device, or a bus error", detail=detail)
                self.survey.exceeded_limits.append((fault, free, sizes))
