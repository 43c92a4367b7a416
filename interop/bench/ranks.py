"""Runs a Python module once for each rank, with torchrun's variables, and ends when one fails or all are done.

    python -m bench.ranks RANKS MODULE ARGUMENTS...

torchrun gives each rank a session of its own. These stay in one process group, so that one signal stops them all.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    ranks = int(sys.argv[1])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    common = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks), OMP_NUM_THREADS=str(threads))
    environments = [os.environ | common | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(ranks)]
    command = [sys.executable, "-m", *sys.argv[2:]]
    children = [subprocess.Popen(command, env=env, preexec_fn=die_with_parent) for env in environments]
    for _ in children:
        _, status = os.wait()
        if status:
            sys.exit(f"a rank ended with {os.waitstatus_to_exitcode(status)}")


if __name__ == "__main__":
    main()
