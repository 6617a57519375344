"""One file for each way of sending an object. Each fills a `Survey` by running the real thing."""

from ddp_notebook._check.transports.base import Transport
from ddp_notebook._check.transports.checkpoint import TorchSave
from ddp_notebook._check.transports.cloud import Cloudpickle
from ddp_notebook._check.transports.deepcopy import Deepcopy
from ddp_notebook._check.transports.fork import Fork
from ddp_notebook._check.transports.pickling import Pickle
from ddp_notebook._check.transports.spawn import Spawn
from ddp_notebook._check.transports.yaml_dump import Yaml

TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind for kind in (Spawn, Pickle, Cloudpickle, Deepcopy, Yaml, TorchSave, Fork)
}
