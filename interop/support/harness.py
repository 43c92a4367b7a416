"""What the checks share: the binary under test, a way to run it, and a tally of verdicts."""

import contextlib
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

BINARY = os.environ.get("SHARDTUNE_BIN", "shardtune")
INTEROP = Path(__file__).resolve().parents[1]


class RunFailed(Exception):
    """The binary failed or hung."""


def fresh_seed() -> int:
    """A new seed on each run; SHARDTUNE_SEED repeats an earlier one."""
    seed = int(os.environ.get("SHARDTUNE_SEED", random.randrange(10**6)))
    print(f"SHARDTUNE_SEED={seed}", flush=True)
    return seed


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardtune-") as folder:
        yield Path(folder)


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def run(
    command: Sequence[str], env: Mapping[str, str] | None = None, cwd: Path | None = None, timeout: float = 300
) -> str:
    """Run a command that must succeed, and return all that it printed."""
    try:
        done = subprocess.run(
            command, env=env, cwd=cwd, timeout=timeout, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except subprocess.TimeoutExpired as expired:
        raise RunFailed(f"{shlex.join(command)}\ndid not end within {timeout} s") from expired
    if done.returncode != 0:
        raise RunFailed(f"{shlex.join(command)}\nexited with {done.returncode}:\n{done.stdout[-2000:]}")
    return done.stdout


def sft_command(**flags: object) -> list[str]:
    return [BINARY, "sft", *(word for name, value in flags.items() for word in (f"--{name}", str(value)))]


def sft(**flags: object) -> str:
    return run(sft_command(**flags))


class Tally:
    """Prints verdicts, and goes on after a failure so that one run shows them all."""

    def __init__(self) -> None:
        self.passed = self.failed = 0

    def expect(self, holds: bool, claim: str, quiet: bool = False) -> None:
        self.passed += holds
        self.failed += not holds
        if not (holds and quiet):
            print("ok  " if holds else "FAIL", claim, flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Counts an exception inside the block as one failure."""
        try:
            yield
        except Exception as error:
            self.expect(False, f"{what}: {type(error).__name__}: {error}")

    def exit(self) -> None:
        print(f"{self.passed} passed, {self.failed} failed")
        sys.exit(1 if self.failed > 0 or self.passed == 0 else 0)
