"""Hand-built results for the display's tests, so that they need no ranks and can be as large or odd as they like."""

from ddp_notebook._findings import Finding, Location
from ddp_notebook._results.report import Node, Report, Tree
from ddp_notebook._results.trial import Collective, Rank, Stack, StepTime, Trial

LOCK = Finding(
    "unpicklable",
    "error",
    "trainer.logger.lock  (lock)\nA lock belongs to one process: cannot pickle '_thread.lock' object.",
    "leave it out:\n    def __getstate__(self):\n        return {**self.__dict__, 'lock': None}",
    paths=("trainer.logger.lock",),
    transports=("spawn",),
)
BARRIER = Location("In[5]", 22, "dist.barrier()", "train")
FORWARD = Location("In[5]", 21, "evaluator(batch)", "train")


def tree(*rows, transport="spawn"):
    """Each row is `(parent, label, status)`, and may end in a dict of further fields."""
    nodes = []
    for parent, label, status, *fields in rows:
        path = label if parent is None else nodes[parent].path + label
        nodes.append(Node(parent, label, path, **{"type": "Thing", "status": status, **(fields or [{}])[0]}))
    return Tree(transport, tuple(nodes))


def report():
    rows = [
        (None, "trainer", "holds-culprit", {"type": "Trainer", "tensor_bytes": 440_000_000}),
        (0, ".logger", "holds-culprit", {"links": ((".owner", 0),)}),
        (1, ".lock", "culprit", {"type": "lock", "finding": 0}),
        (0, ".model", "fine", {"tensor_bytes": 440_000_000}),
        (3, ".encoder", "fine", {"type": "Linear", "tensor_bytes": 440_000_000}),
        *((0, f".setting{number}", "fine") for number in range(30)),
    ]
    return Report("trainer", (LOCK,), (tree(*rows),))


def deadlock(size=4, odd=0, per_node=None):
    """One rank broadcasts where all the others wait in a barrier."""

    def rank(number):
        where, operation = (FORWARD, "broadcast") if number == odd else (BARRIER, "barrier")
        library = [Location(f"/env/site-packages/torch/file{n}.py", n, "", "call") for n in range(8)]
        agreed = [Collective("default", n, "all_reduce", "float32[8]", FORWARD) for n in range(1, 14)]
        data, waiting = (0.05, 0.001) if number == odd else (0.002, 0.049)
        return Rank(
            number,
            "stopped",
            "cpu",
            node=f"gpu{number // per_node}" if per_node else "",
            seconds=3.2,
            memory=300_000_000 + 1000 * number,
            location=where,
            log=f"rank {number} began\n",
            stacks=(Stack("main", (where, *library)),),
            collectives=(*agreed, Collective("default", 14, operation, "", where, parted=True)),
            steps=tuple(StepTime(n, data, 0.02 + n % 3 / 500, waiting) for n in range(1, 41)),
        )

    finding = Finding("collective-mismatch", "error", "Deadlock at collective 14", "validate on every rank.")
    return Trial("train", "ddp", "gloo on the CPU", "deadlocked", tuple(map(rank, range(size))), (finding,), 3.2)
