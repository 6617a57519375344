"""Copies a recorded rank's stdout and stderr to their usual places, and to its log.

It is a process of its own, so that the last words of a rank that crashes are kept. It is run as a
plain script, and needs only the standard library.
"""

import contextlib
import os
import select
import signal
import sys

MAX_BYTES = 256 * 2**20  # when the log gets there, it starts again


def main(path: str, stdout: int, stderr: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # it ends when the rank does
    targets = {stdout: 1, stderr: 2}
    with open(path, "wb", buffering=0) as log:
        while targets:
            for source in select.select(list(targets), [], [])[0]:
                data = os.read(source, 65_536)
                with contextlib.suppress(OSError):
                    if log.tell() > MAX_BYTES:
                        log.truncate(log.seek(0))
                    log.write(data)
                if not data:
                    del targets[source]
                with contextlib.suppress(OSError):
                    while data:
                        data = data[os.write(targets[source], data) :]


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
