"""Pieces of logs, in the forms that Python, torch and its launchers print. All of the values are made up."""

TORCH = "/opt/env/lib/python3.12/site-packages/torch"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4411"
TIMED_OUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 4000ms for recv "
    "operation to complete"
)


def by(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" if line else "\n" for line in text.splitlines())


def steps(ranks=4, numbers=range(3)):
    return "".join(by(rank, f"step {step} loss 1.{rank}") for step in numbers for rank in range(ranks))


def traceback(error="KeyError: 'labels'", line=31, source="loss = criterion(out, batch['labels'])", inside=""):
    return (
        'Traceback (most recent call last):\n  File "/home/ada/train.py", line 60, in <module>\n    main()\n'
        f'  File "/home/ada/train.py", line {line}, in main\n    {source}\n    ^^^^^^^^\n{inside}{error}\n'
    )


def waiting(error=CLOSED, operation="all_reduce", line=35):
    inside = f'  File "{TORCH}/distributed/distributed_c10d.py", line 2806, in {operation}\n    work.wait()\n'
    return traceback(error, line, f"dist.{operation}(total)", inside)


def watchdog(rank, number=4812, operation="ALLREDUCE", elements=6553600, group="0(default_pg)", in_group=None):
    own = rank if in_group is None else in_group
    work = f"WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000)"
    said = f"[Rank {own}] Watchdog caught collective operation timeout: {work} ran for 600011 ms before timing out."
    head, name = f"[rank{rank}]:[E1229 03:14:07.51 ProcessGroupNCCL.cpp:685]", f"[PG ID 0 PG GUID {group} Rank {own}]"
    return (
        f"{head} {said}\n{head} {name}  failure detected by watchdog at work sequence id: {number} PG status: \n"
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {name} Process group watchdog thread terminated with exception: {said}\n"
    )


def summary(codes, ended=(), first_rank=0, host="gpu1"):
    """What torchrun prints when the local ranks in `codes` have failed, and it has ended those in `ended`."""
    head = "1229 03:14:09.100000 77 torch/distributed/elastic/multiprocessing/api.py:897]"
    pids = {local: 9000 + first_rank + local for local in (*codes, *ended)}
    cause = next(iter(codes))
    text = "".join(f"W{head} Sending process {pids[local]} closing signal SIGTERM\n" for local in ended)
    text += f"E{head} failed (exitcode: {codes[cause]}) local_rank: {cause} (pid: {pids[cause]}) of binary: python\n"
    text += (
        f'Traceback (most recent call last):\n  File "{TORCH}/distributed/launcher/api.py", line 269, in launch_agent\n'
    )
    text += "    raise ChildFailedError(\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    text += "=====\ntrain.py FAILED\n-----\nFailures:\n"
    for index, (local, code) in enumerate(codes.items()):
        text += f"[{index}]:\n  host      : {host}\n  rank      : {first_rank + local} (local_rank: {local})\n"
        text += f"  exitcode  : {code} (pid: {pids[local]})\n  error_file: <N/A>\n  traceback : see the docs\n"
    return text + "=====\n"
