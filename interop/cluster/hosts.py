"""Two test hosts: network namespaces joined by one veth pair, with no route to anything else."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from support.harness import RunFailed, run

LINK = "link0"
# Only a hang takes this long, even on a busy machine.
TIMEOUT_SECONDS = 120


class Finished(NamedTuple):
    status: int
    output: str


class Process:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log
        )

    def output(self) -> str:
        return os.pread(self.log.fileno(), 1 << 20, 0).decode(errors="replace")

    def finish(self) -> Finished:
        try:
            return Finished(self.popen.wait(TIMEOUT_SECONDS), self.output())
        except subprocess.TimeoutExpired as expired:
            raise RunFailed(f"it did not end within {TIMEOUT_SECONDS} s:\n{self.output()[-2000:]}") from expired

    def succeed(self) -> str:
        status, output = self.finish()
        if status != 0:
            raise RunFailed(f"it exited with {status}:\n{output[-2000:]}")
        return output


class Host:
    def __init__(self, number: int) -> None:
        self.name = f"shardtune-{os.getpid()}-{number}"
        self.address = f"192.0.2.{number + 1}"

    def ip(self, words: str) -> str:
        return run(["ip", "-n", self.name, *words.split()])

    def wait_for_link(self) -> None:
        """The kernel takes up to a second to see a carrier, and until then MPI passes the link over."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "state UP" not in self.ip(f"link show {LINK}") and time.monotonic() < deadline:
            time.sleep(0.05)

    def start(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> Process:
        self.wait_for_link()
        # The hosts share a kernel, so MPI's transport would find a way round the link unless it is told not to.
        own = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": LINK, "NCCL_HOSTID": self.name}
        return Process(["ip", "netns", "exec", self.name, *command], os.environ | own | dict(env), cwd)

    def bytes_sent(self) -> int:
        return int(run(["ip", "netns", "exec", self.name, "cat", f"/sys/class/net/{LINK}/statistics/tx_bytes"]))

    def listeners(self) -> str:
        return run(["ip", "netns", "exec", self.name, "ss", "-Hltn"])

    def pids(self) -> list[int]:
        return [int(pid) for pid in run(["ip", "netns", "pids", self.name]).split()]

    def kill_leftovers(self) -> list[int]:
        """Kills what is still running here after a moment, all of which this check started."""
        deadline = time.monotonic() + 3
        while (left := self.pids()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return left


@contextlib.contextmanager
def two_hosts() -> Iterator[list[Host]]:
    hosts = [Host(0), Host(1)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            run(["ip", "netns", "add", host.name])
            cleanup.callback(run, ["ip", "netns", "delete", host.name])
            cleanup.callback(host.kill_leftovers)
        hosts[0].ip(f"link add {LINK} type veth peer name {LINK} netns {hosts[1].name}")
        for host in hosts:
            for words in (f"address add {host.address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                host.ip(words)
        yield hosts
