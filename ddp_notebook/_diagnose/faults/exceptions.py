"""`exception`: the first real one, wherever it was hiding, with what merely followed folded beneath it."""

import dataclasses
import re

from ddp_notebook._diagnose.faults import reduction, wording
from ddp_notebook._diagnose.faults.base import Collecting, Fault, Inquiry, Role
from ddp_notebook._diagnose.state.history import History, RankHistory
from ddp_notebook._findings import Finding, name_ranks
from ddp_notebook._protocol.events import Called, Destroying, Failure, Idle

_MAX_FINDINGS = 5
_MAX_AFTERMATH = 300
_OF_A_FAILURE = ("exception", "killed", "wrong-device", "undecided")
INSPECT = "To look around at the moment it is raised, run the trial again with --pdb (pdb=True)."
_ADVICE = (
    (
        r"'(?:Distributed)?DataParallel' object has no attribute '(\w+)'",
        r"The wrapper passes on only forward. Your own model is inside it, so use its module.\1, as in "
        r"model.module.\1. Train through the wrapper itself, or the gradients are not averaged.",
    ),
    (
        r'Unexpected key\(s\) in state_dict: "((?:module\.|_orig_mod\.)+)',
        r"The state dict was taken from a wrapper, so its keys start with '\1'. Save the state_dict() of the model "
        r"inside, or take that off each key before loading, with key.removeprefix('\1').",
    ),
    (
        r'Missing key\(s\) in state_dict: "((?:module\.|_orig_mod\.)*(?:module|_orig_mod))\.',
        r"The state dict is the bare model's, and the wrapper's keys start with '\1.'. Load it before wrapping, or "
        r"with model.\1.load_state_dict(state).",
    ),
    (
        r"You set `devices=(\w+)` and `num_nodes=(?!1`)(\w+)`.* does not match",
        r"The Trainer was built for \2 machines, which is not what the trial has. Run the trial with nnodes=\2 and "
        r"nprocs=\1 (--nnodes \2 -n \1), or change the Trainer.",
    ),
    (
        r"You set `(devices|num_nodes)=(\w+)`.* does not match",
        r"The Trainer was built with \1=\2, which is not what the trial has. Give the function a world_size parameter "
        r"and the Trainer devices=world_size, or run the trial with as many ranks as the Trainer has devices (nprocs).",
    ),
    (
        r"You requested gpu: \[[\d, ]*?(\d+)\](?s:.*)only has",
        r"The Trainer asks for GPUs up to number \1. Give it fewer devices, or the trial as many ranks (nprocs).",
    ),
    (
        r"mixed torch.Tensor and DTensor",
        "Under FSDP or tensor parallelism a parameter is a DTensor, and is whole only inside its module's forward. "
        "Call the sharded module itself, register another method with register_fsdp_forward_method, and load a full "
        "state dict with set_model_state_dict.",
    ),
    (
        r"does not require grad and does not have a grad_fn",
        "Look for a detach, a no_grad or a collective on the way to the loss. The output of dist.all_gather has no "
        "gradient; that of torch.distributed.nn.functional.all_gather has.",
    ),
    (
        r"expect_autograd_hooks_",
        "With static_graph=True, DDP learns the graph from its first backward pass, which must not be under no_sync(). "
        "Leave static_graph out, or run the first micro-batch outside no_sync().",
    ),
    (
        r"Global rank (\d+) is not part of group",
        r"src and dst are ranks of the whole job, even with group=, and rank \1 is not in the group. For a rank of the "
        r"group, pass dist.get_global_rank(group, \1).",
    ),
    (
        r"Group rank (\d+) is not part of group|invalid root rank: (\d+)",
        "A rank of the whole job was given where one within the group is meant. Pass dist.get_group_rank(group, rank), "
        "or use src= and dst=, which take ranks of the whole job.",
    ),
    (
        r"invalid tensor size at index|output tensor size must be equal to world_size times",
        "A gather takes tensors of one size from every rank, and has room for exactly those. Gather the lengths first "
        "and pad to the longest, or use dist.all_gather_object.",
    ),
    (
        r"Missing key in checkpoint state_dict|Size mismatch between saved",
        "If the checkpoint is from another number of ranks, it lacks what each rank saved for itself, such as a "
        "loader's position. Load only the model and the optimizer from it, which are divided anew, or resume on as "
        "many ranks as saved it. Otherwise the model has changed since.",
    ),
    (
        r"DataLoader worker .* is killed by signal: (Killed|Bus error)|DataLoader worker .* exited unexpectedly",
        "A worker is most often killed for want of memory, or of room in /dev/shm (docker run --shm-size). Use fewer "
        "workers. With num_workers=0, an error of its own shows at its line.",
    ),
    (r"^EOFError", "A rank has no terminal to read input from. Pass the answer in as an argument instead."),
    (r"(cannot|Can't) pickle", "Find the part that cannot be pickled with %ddp_check on the object that is sent."),
    (
        r"CUDA out of memory|CUDA error: out of memory",
        "If the batch is too large, make it smaller and accumulate gradients, or use autocast or activation "
        "checkpointing. If the model and its optimizer are, shard them with FSDP: DDP keeps a whole copy on each GPU, "
        "so more ranks do not help. If it grows with the steps, keep loss.item() and not loss. The notebook's own "
        "tensors, and ranks that share a GPU, take from the same memory.",
    ),
    (
        r"device-side assert|illegal memory access",
        "A GPU reports a failed kernel late, so the cause may be before this line. It is most often an index or a "
        "label out of range. Run the trial with --device pretend, which raises at the line itself.",
    ),
    (
        r"invalid device ordinal",
        "Choose the GPU by the local rank, which starts from 0 on each machine. A trial has one GPU for each rank, "
        "unless the machine has more.",
    ),
    (r"^NameError", "Check the name's spelling, and that it is defined before this line. In a notebook, run its cell."),
    (r"^ModuleNotFoundError", "Install the module, or put its folder on sys.path, where the ranks run."),
)


class Exceptions(Collecting[Idle]):
    role = Role.CAUSE
    hears = (Idle,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history, explained, desync = self.history, inquiry.explained, inquiry.desync
        has_cause = bool(inquiry.endings)  # for the errors of DDP's reducer
        failures = {
            rank: record.failure
            for rank, record in enumerate(history.ranks)
            if record.failure
            and not record.failure.disconnected
            and rank not in explained
            and not (has_cause and reduction.is_reducers_error(record.failure))
        }
        calls: dict[int, Called | Destroying] = {}
        if desync:
            quits = {rank: each for rank in desync.left if (each := history.ranks[rank].quit(desync.call_id[0]))}
            calls = {**desync.calls, **quits}
        hidden = {rank: call.handling for rank, call in calls.items() if call.handling and rank not in failures}
        alike: dict[tuple[object, ...], list[int]] = {}
        failures |= hidden
        for rank in history.in_order_of_failure(failures):
            alike.setdefault((failures[rank].type, failures[rank].frames), []).append(rank)
        findings = []
        for ranks in list(alike.values())[:_MAX_FINDINGS]:
            finding = finding_of(failures[ranks[0]], ranks)
            if lack := _for_want_of_gpus(history, failures[ranks[0]]):
                finding = dataclasses.replace(finding, fix=lack)
            empty = next((idle for idle in self.heard[ranks[0]] if idle.cause == "loader"), None)
            if empty and not history.ranks[ranks[0]].steps:
                finding = _after_an_empty_loader(finding, empty)
            if ranks[0] in hidden:
                finding = _behind(finding, calls[ranks[0]], history.ranks[ranks[0]])
            findings.append(finding)
        return findings


class Aftermath(Fault):
    """Folds the failures that no finding is about beneath the first. With no finding, they are all there is."""

    role = Role.CAUSE

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history, findings = self.history, inquiry.endings
        told = {rank for finding in findings if finding.kind in _OF_A_FAILURE for rank in finding.ranks}
        rest = {
            rank: record.failure for rank, record in enumerate(history.ranks) if record.failure and rank not in told
        }
        if not rest:
            return []
        own = []
        if not findings:
            first = history.in_order_of_failure(rest)[0]
            own.append(finding_of(rest.pop(first), [first]))
        # Addresses and ports would keep like errors apart.
        texts = {rank: re.sub(r"\[[\d.:a-f]+\]:\d+", "", f"{f.type}: {f.message}") for rank, f in rest.items()}
        lines = [f"{name_ranks(ranks)}: {text[:_MAX_AFTERMATH]}" for text, ranks in wording.sides(texts).items()]
        holder = own or next(found for fault, found in inquiry.found.items() if found and fault.role is not Role.ASIDE)
        holder[0] = dataclasses.replace(holder[0], aftermath="\n".join(lines[:_MAX_FINDINGS]))
        return own


class CleanupErrors(Fault):
    """Errors in `finally` blocks and exit handlers: beside the real failure, never in its place."""

    def find(self, inquiry: Inquiry) -> list[Finding]:
        history, told = self.history, inquiry.endings
        alike: dict[tuple[object, ...], tuple[Failure, list[int]]] = {}
        for rank, record in enumerate(history.ranks):
            for failure in (entry.failure for entry in record.raised if entry.phase == "cleanup"):
                # An exception that was stuck behind a collective comes out once more when its rank is stopped.
                if not any(rank in each.ranks and _is_about(each, failure) for each in told):
                    alike.setdefault((failure.type, failure.frames), (failure, []))[1].append(rank)
        return [
            dataclasses.replace(
                finding_of(failure, ranks, "While cleaning up, "),
                severity="warning",
                fix="Make this `finally` block or exit handler safe to run however far the training got.",
            )
            for failure, ranks in list(alike.values())[:_MAX_FINDINGS]
        ]


def _after_an_empty_loader(finding: Finding, empty: Idle) -> Finding:
    frames = empty.frames[::-1]
    return dataclasses.replace(
        finding,
        message=f"{finding.message}\nBefore that, its DataLoader gave no batch{wording.at(frames)}.",
        fix=f"The rank's share of the data may be smaller than a batch. {empty.fix} {INSPECT}",
        locations=(*finding.locations, *frames[:1]),
    )


def _behind(finding: Finding, call: Called | Destroying, record: RankHistory) -> Finding:
    if isinstance(call, Called):
        entered, why = call.operation, "which its peers never match"
        fix = "keep collectives out of `finally` and `except` blocks"
    else:
        entered, why = "destroy_process_group", "in which NCCL waits for peers that are waiting for this rank"
        fix = "call destroy_process_group only after the work has ended well, not in `finally`"
    return dataclasses.replace(
        finding,
        message=f"{finding.message}\nOn its way out, the rank entered {entered}{wording.at(record.at(call.site))}, "
        f"{why}. In a real job that hides the exception for ever.",
        fix=f"Mend the exception, and {fix}. {INSPECT}",
    )


def _for_want_of_gpus(history: History, failure: Failure) -> str:
    """A guard looks for GPUs, and then exits, or raises with words about them."""
    if history.ranks[0].device not in ("cpu", ""):
        return ""
    looked, last = history.looked_for_gpus, failure.frames[-1:]
    if looked and looked.is_demand:
        return f"The code needs a GPU. {wording.how_to_pretend(history.asked)}"
    is_guard = failure.type == "SystemExit" or re.search(
        r"(?i)cuda|gpu", failure.message + "".join(f.source for f in last)
    )
    return wording.pretend_after(looked.frames, history.asked) if looked and is_guard else ""


def _is_about(finding: Finding, failure: Failure) -> bool:
    return finding.raised == failure.type and finding.locations[:1] == failure.frames[-1:]


def finding_of(failure: Failure, ranks: list[int], opening: str = "") -> Finding:
    frames = failure.frames[::-1]
    said = f"{failure.type}: {failure.message}" if failure.message else failure.type
    if failure.type == "SystemExit":
        code = failure.message if failure.message.lstrip("-").isdigit() else f"1 ({failure.message})"
        message = f"{wording.sentence(name_ranks(ranks))} exited with code {code}{wording.at(frames)}."
        fix = "Raise an exception instead of calling exit, or see the rank's log for why it did."
        return Finding("killed", "error", message + wording.quote(frames), fix, (), tuple(sorted(ranks)), frames)
    headline, _, rest = said.partition("\n")
    who = name_ranks(ranks) if ranks else "a process"  # a log may not say which
    where = f"\nAt {frames[0]}:{wording.quote(frames)}" if frames else ""
    advice = next((f"{match.expand(text)} " for pattern, text in _ADVICE if (match := re.search(pattern, said))), "")
    return Finding(
        "exception",
        "error",
        wording.sentence(f"{opening}{who} raised {headline}") + (f"\n{rest}" if rest else "") + where,
        advice + INSPECT,
        ranks=tuple(sorted(set(ranks))),
        locations=wording.locations([frames]),
        traceback=failure.traceback,
        raised=failure.type,
    )
