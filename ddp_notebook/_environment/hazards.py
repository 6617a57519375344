"""Settings that are known to break distributed training."""

from collections.abc import Iterator

from ddp_notebook._environment.facts import Facts, size
from ddp_notebook._findings import Finding
from ddp_notebook._frameworks import FRAMEWORKS

_LITTLE_SHARED_MEMORY = 256 * 2**20  # Docker's default is 64 MiB
_FEW_DESCRIPTORS = 1024
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA, on Linux
Hazard = tuple[str, str]  # the message and its fix


def find(facts: Facts) -> Iterator[Finding]:
    for message, fix in (*_limits(facts), *_gpus(facts), *_variables(facts), *_libraries(facts)):
        yield Finding("environment", "warning", message, fix)


def _limits(facts: Facts) -> Iterator[Hazard]:
    if facts.shared_memory and facts.shared_memory[0] < _LITTLE_SHARED_MEMORY:
        yield (
            f"/dev/shm has only {size(facts.shared_memory[0])} free. DataLoader workers, spawn and NCCL pass tensors "
            "through it, and die with a bus error when it is full.",
            "Start the container with --shm-size=8g or --ipc=host.",
        )
    if (
        facts.descriptors
        and 0 <= facts.descriptors[0] < _FEW_DESCRIPTORS
        and facts.sharing_strategy == "file_descriptor"
    ):
        yield (
            f"The descriptor limit is {facts.descriptors[0]}, and each tensor that is sent to another process takes "
            "one.",
            'Raise it with ulimit -n, or call torch.multiprocessing.set_sharing_strategy("file_system").',
        )
    threads = facts.variables.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > facts.cores:
        yield (
            f"OMP_NUM_THREADS={threads} gives every rank more threads than the {facts.cores} cores there are.",
            "Set it to the cores divided by the ranks.",
        )


def _gpus(facts: Facts) -> Iterator[Hazard]:
    if facts.cuda_initialised and facts.start_method == "fork":
        yield (
            'CUDA is initialised here, so a forked child that uses it fails with "Cannot re-initialize CUDA".',
            "Restart the kernel before you use a launcher that forks, or use spawn. Trials are not affected.",
        )
    visible = facts.variables.get("CUDA_VISIBLE_DEVICES")
    listed = (visible or "").replace(" ", "").split(",")
    if len(set(listed)) < len(listed):
        yield f"CUDA_VISIBLE_DEVICES={visible} names a GPU twice, which CUDA refuses.", "Name each GPU once."
    if not facts.gpus:
        return
    if not facts.cuda:
        yield "This machine has GPUs, but this torch was built without CUDA.", "Install a CUDA build of torch."
    elif visible in ("", "-1"):
        yield "CUDA_VISIBLE_DEVICES hides every GPU.", "Unset it, and restart the kernel."
    driver, needed = facts.gpus[0].driver.partition(".")[0], _OLDEST_DRIVER.get(facts.cuda.partition(".")[0], 0)
    if driver.isdecimal() and int(driver) < needed:
        yield (
            f"The GPU driver is version {driver}, and CUDA {facts.cuda} needs {needed} or later.",
            "Update the driver, or install a torch that was built for an older CUDA.",
        )


def _variables(facts: Facts) -> Iterator[Hazard]:
    variables = facts.variables
    if variables.get("TORCH_DISTRIBUTED_DEBUG") == "DETAIL" and facts.torch.startswith("2.13."):
        yield (
            "TORCH_DISTRIBUTED_DEBUG=DETAIL can crash DDP's constructor on torch 2.13 with gloo.",
            "Use TORCH_DISTRIBUTED_DEBUG=INFO.",
        )
    left = [name for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE") if name in variables]
    if left and "TORCHELASTIC_RUN_ID" not in variables:
        yield (
            f"No launcher started this process, yet it has {', '.join(left)} set. Lightning, accelerate and "
            "transformers take it for a rank, and wait for peers that never come.",
            "Remove them from os.environ, or set them only inside the ranks.",
        )
    if variables.get("SLURM_NTASKS", "1") != "1" and "ipykernel" in facts.imported:
        yield (
            f"SLURM_NTASKS={variables['SLURM_NTASKS']} makes Lightning expect that Slurm has started the other ranks.",
            "Run the notebook with one task, or remove the variable.",
        )
    port = variables.get("MASTER_PORT", "0")
    if not port.isdecimal() or int(port) > 65535:
        yield f"MASTER_PORT={port} is not a port.", "Give a number from 1024 to 65535."
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if variables.get(name) and not _names_an_interface(name, variables[name], facts.interfaces):
            yield (
                f"{name}={variables[name]} names no network interface of this machine, so no process group can start.",
                f"Unset it, or choose from: {', '.join(facts.interfaces)}.",
            )
    if variables.get("CUDA_LAUNCH_BLOCKING") == "1":
        yield "CUDA_LAUNCH_BLOCKING=1 slows every step, and can hang NCCL.", "Set it only while you hunt a CUDA error."
    if variables.get("TOKENIZERS_PARALLELISM", "").lower() in ("1", "true") and facts.start_method == "fork":
        yield (
            "TOKENIZERS_PARALLELISM=true can deadlock forked DataLoader workers that use a fast tokenizer.",
            "Set it to false.",
        )


def _libraries(facts: Facts) -> Iterator[Hazard]:
    if not facts.backends:
        yield "This torch has no torch.distributed backend, so DDP cannot run.", "Install an official build of torch."
    for framework in FRAMEWORKS:
        yield from framework.hazards(facts.imported)


def _names_an_interface(variable: str, value: str, interfaces: tuple[str, ...]) -> bool:
    """Gloo takes whole names. NCCL takes prefixes, whole names after `=`, and names to avoid after `^`."""
    if variable.startswith("GLOO"):
        return all(name in interfaces for name in value.split(","))
    wanted = value.lstrip("=").split(",")
    matches = (name in wanted if value.startswith("=") else name.startswith(tuple(wanted)) for name in interfaces)
    return value.startswith("^") or any(matches)
