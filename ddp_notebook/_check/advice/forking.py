"""What a forked process inherits in a state that it cannot use."""

from ddp_notebook._check.advice.case import Advice, Case, code

_AFTER_FORK = "Create it inside the rank or worker, and fork without it."


def _cuda_initialised(case: Case) -> Advice:
    why = "This process has already used CUDA, and a forked child of it cannot, whatever it is given."
    fix = "Restart the kernel and leave all CUDA calls to the ranks, or use %ddp_trial, which does not fork it."
    return Advice(why, fix)


def _cuda_tensor(case: Case) -> Advice:
    why = "It lives on a GPU, which a forked child cannot reach."
    return Advice(why, case.change("Keep it on the CPU, and move it inside the rank or worker", "{}.cpu()"))


def _held_lock(case: Case) -> Advice:
    why = "A lock is held. A child gets it locked, without the thread that would release it, and waits on it for ever."
    fix = "Release it before forking, or give each child its own:"
    holder, name = case.target.parent, case.target.step.attribute
    if holder is None or not name or case.first.is_handle:
        return Advice(why, "Release it before forking, or create the object in each child.")
    maker = "RLock" if "RLock" in type(case.obj).__name__ else "Lock"
    return Advice(
        why,
        fix
        + code(f"os.register_at_fork(after_in_child=lambda: setattr({holder.path}, {name!r}, threading.{maker}()))"),
    )


def _started_threads(case: Case) -> Advice:
    why = "Its threads are running, and fork copies no threads. Work that a child hands to it is never done."
    return Advice(why, _AFTER_FORK)


def _torch_threads(case: Case) -> Advice:
    why = (
        "torch has started its thread pool in this process. In a forked child, a parallel tensor operation was tried, "
        "and hung. DataLoader workers are safe, as they use one thread."
    )
    return Advice(
        why, "Make this the first line of the function that each rank runs:" + code("torch.set_num_threads(1)")
    )


def _shared_handle(case: Case) -> Advice:
    why = f"All children would share this open {case.fault.detail} and its position, so their reads and writes mix."
    return Advice(why, "Keep its address, and open it on first use in each rank or worker.")


ADVISERS = {
    "cuda-initialised": _cuda_initialised,
    "cuda-tensor": _cuda_tensor,
    "held-lock": _held_lock,
    "started-threads": _started_threads,
    "torch-threads": _torch_threads,
    "shared-handle": _shared_handle,
}
