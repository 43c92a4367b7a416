"""Runs the binary, and passes on its output and the user's interrupts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Callable

from ._binary import Command, find_binary
from ._errors import SIGNALLED, ShardtuneError, error_for
from ._tail import Tail

POLL_SECONDS = 0.05
ERROR_LABEL = "error: "


class Process:
    """The binary writes to files without names and not to pipes, so it never waits for Python."""

    def __init__(self, command: Command, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        self._stdout, self._stderr = Tail(stdout), Tail(stderr)
        self._error = ""
        self.was_asked_to_stop = False
        self.was_interrupted = False
        tether = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_tether.py")), str(os.getpid())]
        self._child = subprocess.Popen(
            [*tether, str(find_binary()), *command.words],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | command.variables,
            # A terminal and Jupyter interrupt a whole process group. The launcher would get their signal and ours, and
            # a second one ends the job without a checkpoint.
            start_new_session=True,
        )

    def _send(self, text: bytes) -> None:
        assert self._child.stdin is not None
        # A binary that refuses its command line does not read this.
        with contextlib.suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(text)

    def has_ended(self) -> bool:
        """Waits a moment for the end."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(POLL_SECONDS)
        return self._child.returncode is not None

    def stop(self) -> None:
        """Asks the job to save and stop, once however often it is called."""
        if not self.was_asked_to_stop:
            self.was_asked_to_stop = True
            self._child.send_signal(signal.SIGINT)

    def _interrupt(self, *_: object) -> None:
        if self.was_interrupted:
            self._child.send_signal(signal.SIGINT)
        self.was_interrupted = True
        self.stop()

    def new_output(self) -> str:
        return self._stdout.new_lines()

    def new_notes(self) -> str:
        """Returns what is new on standard error, but for the final error, which is kept for the exception."""
        notes = ""
        for line in self._stderr.new_lines().splitlines(keepends=True):
            if self._error or line.startswith(ERROR_LABEL):
                self._error += line
            else:
                notes += line
        return notes

    def error(self, reason: str | None = None) -> ShardtuneError | None:
        """Returns the failure of a process that has ended. `reason` is the journal's."""
        status = self._child.returncode
        message = self._error.removeprefix(ERROR_LABEL).strip() or reason
        if status < 0:
            name = signal.Signals(-status).name
            # A stop signal has its usual effect until the launcher has started the ranks.
            if name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
                return error_for(f"stopped by {name}", SIGNALLED - status)
            return ShardtuneError(f"shardtune was killed by {name}", SIGNALLED - status)
        return error_for(message or f"shardtune ended with status {status}", status) if status else None


@contextlib.contextmanager
def start(command: Command) -> Iterator[Process]:
    """Inside the block Ctrl-C raises nothing and goes to the process. The process does not outlive the block."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = Process(command, stdout, stderr)
        try:
            with _handling_sigint(process._interrupt):
                process._send(command.stdin)
                yield process
        finally:
            process.stop()
            process._child.wait()


@contextlib.contextmanager
def _handling_sigint(handler: Callable[..., None]) -> Iterator[None]:
    """Python delivers signals only to the main thread, and a program's own handler stays in place."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def run(command: Command, hides: tuple[str, ...] = ()) -> str:
    """Runs a command, and returns its standard output. `hides` has the labels of the messages that are not shown."""
    with start(command) as process:
        has_ended = False
        while not has_ended:
            has_ended = process.has_ended()
            lines = process.new_notes().splitlines(keepends=True)
            sys.stderr.writelines(line for line in lines if not line.startswith(hides))
        if process.was_interrupted:
            raise KeyboardInterrupt
        if error := process.error():
            raise error
        return process.new_output()
