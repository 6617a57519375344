"""The one stream. Work runs at once unless a collective is ahead of it, and the host waits only when it reads."""

import _thread
import collections
import os
import sys
import threading

import torch

queue = collections.deque()
aborted = threading.Event()
_changed = threading.Condition()

syncs = 0  # tests read it
is_capturing = False  # tests set it
failed_kernel = None
is_failure_seen = False  # from then on, every launch fails too


def enqueue(job):
    with _changed:
        queue.append(job)
        if len(queue) == 1:
            _thread.start_new_thread(_drain, ())


def synchronize(device=None):
    global syncs
    if is_capturing:
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
    syncs += 1
    with _changed:
        _changed.wait_for(lambda: not queue)
    raise_if_failed()


def raise_if_failed():
    global is_failure_seen
    if failed_kernel is not None:
        is_failure_seen = True
        raise torch.AcceleratorError(
            "CUDA error: device-side assert triggered\n"
            "CUDA kernel errors might be asynchronously reported at some other API call."
        )


def _drain():
    while True:
        _run(queue[0])
        with _changed:
            queue.popleft()
            _changed.notify_all()
            if not queue:
                return


def _run(job):
    global failed_kernel
    try:
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C.DisableTorchFunction():
            job()
    except Exception as error:
        if "Timed out" in str(error):
            print("Watchdog caught collective operation timeout", file=sys.stderr)
            os.abort()
        elif "gloo" in str(error):  # NCCL does not notice that a peer on its machine has gone
            aborted.wait()
        else:
            failed_kernel = failed_kernel or error
