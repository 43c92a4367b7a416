"""What the checks share: the binary under test, ways to run it, seeded sampling, and a tally of results."""

import contextlib
import functools
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

BINARY = os.environ.get("SHARDTUNE_BIN", "shardtune")
INTEROP = Path(__file__).resolve().parents[1]
REPOSITORY = INTEROP.parent
FIXTURES = REPOSITORY / "crates/shardtune/tests/fixtures"
# Whether each long matrix is sampled, as in CI. xtask's --quick sets the variable.
QUICK = os.environ.get("SHARDTUNE_QUICK") == "1"

T = TypeVar("T")


class RunFailed(Exception):
    """The binary failed or hung."""


@functools.cache
def run_seed() -> int:
    """Draws and prints this run's seed. SHARDTUNE_SEED repeats an earlier one."""
    seed = int(os.environ.get("SHARDTUNE_SEED", random.randrange(10**6)))
    print(f"SHARDTUNE_SEED={seed}", flush=True)
    return seed


def sample(cells: Iterable[T], count: int, name: str) -> list[T]:
    """Returns all cells of the matrix `name`, or in a quick run `count` of them, in their order.

    The choice depends only on the run's seed and on `name`, so a part that is run alone makes the same one."""
    cells = list(cells)
    if not QUICK or count >= len(cells):
        return cells
    chosen = random.Random(f"{run_seed()} {name}").sample(range(len(cells)), count)
    print(f"     sampled {count} of {len(cells)} {name}", flush=True)
    return [cells[index] for index in sorted(chosen)]


def named_parts(known: Collection[str], default: Iterable[str] | None = None) -> list[str]:
    """Returns the names on the command line, which must be in `known`. With none, returns `default` or all."""
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"there is no {unknown[0]}; there are {', '.join(known)}")
    return sys.argv[1:] or list(known if default is None else default)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardtune-") as folder:
        yield Path(folder)


def write_rows(path: Path, rows: Iterable[Mapping[str, object]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    return write_rows(path, ({"text": text} for text in texts))


def read_texts(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


def read_log(output: Path) -> list[dict[str, Any]]:
    """Returns the `log_history` of an output folder or a checkpoint."""
    return list(json.loads((output / "trainer_state.json").read_text())["log_history"])


def events(output: Path, kind: str) -> list[dict[str, Any]]:
    """Returns the journal's events of one kind."""
    every = map(json.loads, (output / "events.jsonl").read_text().splitlines())
    return [event for event in every if event["event"] == kind]


def run(
    command: Sequence[str], env: Mapping[str, str] | None = None, cwd: Path | None = None, timeout: float = 300
) -> str:
    """Runs a command that must succeed, and returns all that it printed."""
    try:
        done = subprocess.run(
            command, env=env, cwd=cwd, timeout=timeout, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except subprocess.TimeoutExpired as expired:
        raise RunFailed(f"{shlex.join(command)}\ndid not end within {timeout} s") from expired
    if done.returncode != 0:
        raise RunFailed(f"{shlex.join(command)}\nexited with {done.returncode}:\n{done.stdout[-2000:]}")
    return done.stdout


def flag_words(flags: Mapping[str, object]) -> list[str]:
    """A list gives its flag several values."""
    words = []
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def train_command(command: str, /, **flags: object) -> list[str]:
    """`command` is sft, dpo or kto."""
    return [BINARY, command, *flag_words(flags)]


def train(command: str, /, **flags: object) -> str:
    return run(train_command(command, **flags))


def sft_command(**flags: object) -> list[str]:
    return train_command("sft", **flags)


def sft(**flags: object) -> str:
    return train("sft", **flags)


class Tally:
    """Prints each result, and goes on after a failure so that one run shows them all."""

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


def run_parts(parts: Mapping[str, Callable[[Path, Tally], None]], default: Iterable[str] | None = None) -> None:
    """Runs the parts that the command line names, each in a folder of its own, and exits with their result."""
    tally = Tally()
    for name in named_parts(parts, default):
        with scratch() as folder, tally.attempt(name):
            parts[name](folder, tally)
    tally.exit()
