"""The real transports, as the oracle for the check. Each raises if the object does not arrive."""

import copy
import io
import multiprocessing
import os
import pickle
import subprocess
import sys

import cloudpickle
import yaml

import ddp_notebook


def _spawn(obj):
    child = multiprocessing.get_context("spawn").Process(target=id, args=(obj,))
    child.start()
    child.join()
    if child.exitcode:
        raise ChildProcessError(child.exitcode)


def _cloudpickle(obj):
    loader = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"]
    subprocess.run(loader, input=cloudpickle.dumps(obj), check=True, capture_output=True, cwd=os.path.dirname(__file__))


def _checkpoint(obj):
    import torch

    file = io.BytesIO()
    torch.save(obj, file)
    torch.load(io.BytesIO(file.getvalue()))


SEND = {
    "spawn": _spawn,
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "cloudpickle": _cloudpickle,
    "deepcopy": copy.deepcopy,
    "yaml": yaml.dump,
    "checkpoint": _checkpoint,
}


def arrives(obj, transport):
    try:
        SEND[transport](obj)
    except Exception:
        return False
    return True


def check(obj, transport="spawn", **options):
    """The check, run where the cloudpickle oracle runs, so that both can import the tests' modules."""
    before = os.getcwd()
    os.chdir(os.path.dirname(__file__) if transport == "cloudpickle" else before)
    try:
        return ddp_notebook.check(obj, transport=transport, **options)
    finally:
        os.chdir(before)


def first_paths(report):
    return sorted(finding.paths[0] for finding in report.findings)


def paste(finding, **names):
    """Runs the first block of code in a finding's fix."""
    lines = finding.fix.split("\n")[1:]
    end = next((n for n, line in enumerate(lines) if line and not line.startswith("    ")), len(lines))
    exec("\n".join(line[4:] for line in lines[:end]), names)
