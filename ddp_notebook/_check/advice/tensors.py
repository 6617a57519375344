"""Tensors that a transport refuses, alone or in their numbers."""

from ddp_notebook._check.advice.case import Advice, Case, code, titled
from ddp_notebook._check.blame.graph import GraphNode
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._internals import torch_pickling

_FILE_SYSTEM = 'torch.multiprocessing.set_sharing_strategy("file_system")'


def _computed_again(place: GraphNode) -> str:
    """The function of torch's whose hook sets this attribute before each forward pass."""
    siblings = anatomy.namespace(place.parent.obj).get("_parameters", {}) if place.parent else {}
    makers = {"_g": "weight_norm", "_orig": "spectral_norm or pruning"}
    return next((maker for suffix, maker in makers.items() if place.step.attribute + suffix in siblings), "")


def relied_on_by(place: GraphNode) -> str:
    """A method that uses a tensor which is computed only once, so that gradients pass through its one graph."""
    if place.parent is None or not place.step.attribute or _computed_again(place):
        return ""
    kind: type = type(place.parent.obj)
    name = place.step.attribute
    return "" if definitions.is_reassigned(kind, name) else definitions.reader(kind, name)


def _non_leaf(case: Case) -> Advice:
    why = "It is the result of an operation that autograd recorded, and its graph cannot be copied."
    if maker := _computed_again(case.target):
        why += f" {maker} computes it again in each forward pass, so detaching it loses nothing."
    elif torch_pickling.views_a_leaf(case.obj) or relied_on_by(case.target):
        why += " Gradients reach a parameter through it, and would not if it were detached."
        return Advice(why, "Do not store it: compute it in forward, or in a property.")
    return Advice(why, case.change("Detach it; for a loss that you keep, store loss.item()", "{}.detach()"))


def _temporary(case: Case) -> Advice:
    why = "is freed before the child starts, and its shared memory goes with it."
    if anatomy.is_from(case.obj, "torch", "Generator"):
        fix = "Create and seed it inside the rank, and send the object without it."
        return Advice(
            f"Its state is a temporary tensor that {why}", fix + "\nOr share memory by file name:" + code(_FILE_SYSTEM)
        )
    hook = definitions.users_method(type(case.obj), *definitions.HOOKS)
    maker = f"Its {titled(hook)}" if hook else "Pickling it"
    fix = "Keep the new tensors on the object, send them as lists or arrays, or share memory by file name:"
    return Advice(f"{maker} makes a tensor that {why}", fix + code(_FILE_SYSTEM), (hook and definitions.locate(hook),))


def _descriptor_limit(case: Case) -> Advice:
    why = f"Spawn keeps a file descriptor open for each tensor's storage: {case.fault.detail}. Most are here."
    if type(case.obj) in (list, tuple) and all(anatomy.is_from(item, "torch", "Tensor") for item in case.obj):
        fix = case.change("Put them in one tensor if their shapes agree", "torch.stack({})")
        return Advice(why, fix + "\nOr share memory by file name:" + code(_FILE_SYSTEM))
    return Advice(why, "Raise the limit (ulimit -n), or share memory by file name:" + code(_FILE_SYSTEM))


def _shared_memory_limit(case: Case) -> Advice:
    why = f"Spawn moves every tensor to shared memory: {case.fault.detail}. Most of that is here."
    return Advice(
        why,
        "Load it inside the rank, or give /dev/shm more room; in Docker, with --shm-size.",
    )


def _unsupported_dtype(case: Case) -> Advice:
    why = f"This torch cannot restore raw bytes of its type under {case.transport.name}: a tiny sample failed as well."
    if not anatomy.is_from(case.obj, "torch", "Tensor"):
        return Advice(why, case.change("Send a tensor in place of the storage", "torch.tensor({}, dtype=torch.uint8)"))
    return Advice(
        why,
        case.change("Send its bytes, and view them as the real dtype on the other side", "{}.view(torch.uint8)"),
    )


ADVISERS = {
    "unsupported-dtype": _unsupported_dtype,
    "non-leaf-tensor": _non_leaf,
    "temporary-tensor": _temporary,
    "descriptor-limit": _descriptor_limit,
    "shared-memory-limit": _shared_memory_limit,
}
