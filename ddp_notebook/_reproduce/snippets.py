"""The code that reproductions are made of. It uses only torch and the standard library."""

INSTALL = """\
# Installs the versions that the failure was seen with, where others are here.
import importlib.metadata
import subprocess
import sys

PINS = {pins}


def is_installed(pin):
    name, version = pin.split("==")
    return any(found.version.split("+")[0] == version for found in importlib.metadata.distributions(name=name))


if missing := [pin for pin in PINS if not is_installed(pin)]:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *missing], check=True)"""

FOLDERS = "import os\n\nfor folder in {folders}:\n    os.makedirs(folder, exist_ok=True)"

DP_START = """\
import torch

assert torch.cuda.device_count() >= {count}, "This failure needs {count} GPUs."
"""
DP_MODULE = "torch.nn.DataParallel(({model}).cuda())({arguments})"
SCRIPT = """\
import runpy
import sys

sys.argv = {argv!r}
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as end:
    if end.code:
        raise"""
SCRIPTS_FOLDER = "import os\nimport sys\n\nsys.path.insert(0, os.path.abspath({folder!r}))\n"
MODULE = SCRIPT.replace("run_path(sys.argv[0]", "run_module(sys.argv[0], alter_sys=True")

RANK = """\
# Each rank runs this file.
import faulthandler
import os
import random
import sys

import torch
import torch.distributed

faulthandler.enable()
{group}{watch}
# The notebook built these objects once, so every rank builds the same ones.
random.seed(0)
torch.manual_seed(0)

{code}

rank, local_rank, world_size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
rank_device = {device}

{seed}
# A rank that hangs prints its stack, and exits. The time counts from its last import, since those can be slow.
faulthandler.dump_traceback_later({seconds}, exit=True)
sys.addaudithook(lambda event, _: event == "import" and faulthandler.dump_traceback_later({seconds}, exit=True))
{run}
{verdict}"""

SEED_NUMBER = """\
# The trial's seed.
random.seed({number})
torch.manual_seed({number})
if "numpy" in sys.modules:
    sys.modules["numpy"].random.seed({number})
"""

SEED_OWN = """\
# The random numbers that this rank had in the trial.
rank_seeds = random.Random(f"{entropy} {{rank}}")
random.seed(rank_seeds.getrandbits(128))
rank_entropy = rank_seeds.getrandbits(128)
if "numpy" in sys.modules:
    sys.modules["numpy"].random.set_state(sys.modules["numpy"].random.MT19937(rank_entropy).state)
torch.manual_seed({torch_seed})
"""
OWN_TORCH_SEED = "rank_seeds.getrandbits(62) | 2**62"

STATES = "repro_seed.json"  # of the libraries that the notebook had seeded
SEED_STATES = f"""\
import base64
import json
import pathlib

rank_states = json.loads(pathlib.Path(__file__).with_name("{STATES}").read_text())
"""
SEED_TORCH = 'torch.set_rng_state(torch.tensor(list(base64.b64decode(rank_states["torch"])), dtype=torch.uint8))\n'
SEED_NUMPY = 'sys.modules["numpy"].random.set_state(rank_states["numpy"])\n'
SEED_PYTHON = 'random.setstate((3, tuple(rank_states["python"][1]), rank_states["python"][2]))\n'

CHECKS = "repro_check"  # the module that holds the assertions

NODES = """\
# One machine plays {nodes}.
rank_node, local_rank = divmod(int(os.environ["RANK"]), {per_node})
os.environ.update(GROUP_RANK=str(rank_node), GROUP_WORLD_SIZE="{nodes}")
os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE="{per_node}")
"""
GPUS_OF_A_NODE = """\
rank_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(int(os.environ["WORLD_SIZE"]))))).split(",")
os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(rank_gpus[rank_node :: int(os.environ["GROUP_WORLD_SIZE"])])
"""

GROUP = """\
torch.distributed.init_process_group(
    "{backend}", os.environ.get("INIT_METHOD"), rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
)
"""

OWN_GROUP_ON_GPUS = '''

def init_process_group(backend=None, *args, device_id=None, start=torch.distributed.init_process_group, **kwargs):
    """The code below starts the group itself. It gets the backend that it asks for, but not its port."""
    ranks = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    start(backend, os.environ.get("INIT_METHOD"), device_id=device_id, **ranks)


torch.distributed.init_process_group = init_process_group
torch.distributed.destroy_process_group = lambda *args, **kwargs: None
'''

OWN_GROUP = """\
# The code below starts or ends the group itself, perhaps on a port or a backend that this machine lacks.
torch.distributed.init_process_group = torch.distributed.destroy_process_group = lambda *args, **kwargs: None
"""

OWN_RANKS = """\
# The code below starts ranks itself. Here each of torchrun's stands in for one of them.
torch.multiprocessing.spawn = torch.multiprocessing.start_processes = lambda fn, args=(), *_, **__: fn(rank, *args)
"""

TRAINING = "repro_training"  # the module that holds the trial's own code for sharing a batch and training on it

SHARE = f'''\
import {TRAINING}


def share(*args, **kwargs):
    """This rank's rows."""
    return {TRAINING}.for_rank((args, kwargs), rank, world_size)


'''

RANK_MODULE = f"""\
rank_model = ({{model}}).to(rank_device)
rank_batch = {TRAINING}.to_device(share({{arguments}}), rank_device)
{TRAINING}.train(rank_model, torch.nn.parallel.DistributedDataParallel(rank_model), rank_batch, {{steps}})"""

TORCHRUN = """\
import os
import re
import subprocess
import sys
import tempfile


def torchrun(ranks, script, **variables):
    \"""This is `torchrun --nproc-per-node`. The ranks meet through files, so no port is open to the network.\"""
    with tempfile.TemporaryDirectory() as rendezvous:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables |= {{"INIT_METHOD": f"file://{{rendezvous}}/ranks", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}}
        variables |= {{"GLOO_SOCKET_IFNAME": loopback, "PYTHON_COLORS": "0"{cpu_only}}}
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={{ranks}}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={{rendezvous}}/agent", "--rdzv-conf=store_type=file"]
        command += ["--local-addr=127.0.0.1", "--monitor-interval=1", script]
        job = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = job.stdout.decode(errors="replace")
    print(log)
    if "Timeout (" in log:
        raise TimeoutError("The ranks hung until the time limit. Their stacks are above.")
    if job.returncode:
        errors = re.findall(r"^\\[rank\\d+\\]: [\\w.]+(?:: .*)?$|^Fatal Python error.*", log, re.MULTILINE)
        raise RuntimeError("\\n".join([f"torchrun exited with {{job.returncode}}.", *errors]))


{runs}"""

ONE_RUN = 'torchrun({ranks}, "{script}")'
TWO_RUNS = """\
with tempfile.TemporaryDirectory() as notes:
    torchrun({ranks}, "{script}", NOTES=notes)
    torchrun({second_ranks}, "{second}", NOTES=notes)"""
