"""One record for each way of training in parallel. Probes hear of them all through `training`."""

from ddp_notebook._parallelisms.base import Parallelism
from ddp_notebook._parallelisms.ddp import Ddp
from ddp_notebook._parallelisms.deepspeed import DeepSpeed
from ddp_notebook._parallelisms.dtensor import DTensors
from ddp_notebook._parallelisms.fsdp1 import Fsdp1
from ddp_notebook._parallelisms.local_sgd import LocalSgd
from ddp_notebook._parallelisms.models import training
from ddp_notebook._parallelisms.unwrapped import Unwrapped
from ddp_notebook._parallelisms.zero import Zero

# They are asked in this order, so the last gets what no other has claimed.
PARALLELISMS: tuple[type[Parallelism], ...] = (DeepSpeed, Ddp, Zero, LocalSgd, DTensors, Fsdp1, Unwrapped)
training.kinds = PARALLELISMS

__all__ = ["PARALLELISMS", "training"]
