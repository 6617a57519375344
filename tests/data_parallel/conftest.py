import collections

import pytest
import torch

from ddp_notebook._probes.counting import Counter
from ddp_notebook._rank.strategies import run_one_process


class Run:
    """A host that keeps what it is told."""

    def __init__(self):
        self.findings, self.notes, self.logs = [], [], collections.defaultdict(str)
        self.found, self.note = self.findings.append, self.notes.append

    def write(self, replica, text):
        self.logs[replica] += text


@pytest.fixture
def run():
    """Runs a target in this process, as a trial's process would."""

    def start(target, args=(), kwargs=None, *, strategy="dp", replicas=2, device="cpu"):
        host = Run()
        options = {"strategy": strategy, "replicas": replicas, "device": torch.device(device), "host": host}
        host.value = run_one_process(target, args, kwargs or {}, Counter(), **options)
        return host

    return start
