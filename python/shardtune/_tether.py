"""A script that becomes the binary, after asking Linux to send it SIGTERM when its parent dies.

    python _tether.py PARENT_PID BINARY WORD...

A job whose notebook has died therefore saves and stops. `preexec_fn` could do the same, but can deadlock in a process
that has threads.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    # A background process inherits an ignored SIGINT, and that is how the trainer asks the job to stop.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
    # That signal never comes if the parent died before it was asked for.
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[2], sys.argv[2:])
