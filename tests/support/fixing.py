"""One kernel for many fix cells. In it, `holds_there(job, transport, claim)` really sends the object."""

import contextlib
import copy
import io
import multiprocessing
import os
import pickle
import subprocess
import sys

_START = """\
names = %who_ls
[globals().pop(name) for name in names]
import collections, copy, functools, multiprocessing, os, queue, sqlite3, sys, threading, types, weakref
import torch, ddp_notebook
from types import SimpleNamespace as Box
from fixing import holds_there"""


@contextlib.contextmanager
def kernel_in(folder):
    from live_kernel import Kernel

    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)]))
    with Kernel(folder, env={"PYTHONPATH": path}) as kernel:
        yield kernel


def start(kernel, source):
    """Forget the variables, and run the cells of `source`."""
    for cell in (_START, *source.split("# %%")):
        kernel.run(cell)


def cell_for(kernel, transport):
    kernel.run(f"report = ddp_notebook.check(job, name='job', transport={transport!r})")
    return kernel.value("report.fix_cell")


def holds_there(job, transport, claim):
    code = f"assert {claim}"
    if transport == "spawn":
        child = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {"job": job}))
        child.start()
        child.join()
        return child.exitcode == 0
    if transport == "cloudpickle":
        import cloudpickle

        loader = [sys.executable, "-c", f"import pickle, sys; job = pickle.load(sys.stdin.buffer); {code}"]
        return subprocess.run(loader, input=cloudpickle.dumps(job)).returncode == 0
    if transport == "checkpoint":
        import torch

        torch.save(job, file := io.BytesIO())
        arrived = torch.load(io.BytesIO(file.getvalue()))
    elif transport == "yaml":
        import yaml

        arrived = yaml.dump(job)
    else:
        arrived = copy.deepcopy(job) if transport == "deepcopy" else pickle.loads(pickle.dumps(job))
    return bool(eval(claim, {"job": arrived, "torch": sys.modules["torch"]}))
