"""What distributed training depends on in this process, read without initialising CUDA."""

from ddp_notebook._environment import facts, hazards
from ddp_notebook._results.environment import Environment


def environment() -> Environment:
    found = facts.gather()
    return Environment(facts.rows(found), tuple(hazards.find(found)))
