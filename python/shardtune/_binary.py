"""Finds the binary, and writes its command line."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._arguments import Flags
from ._errors import ShardtuneError
from ._flags import MAY_HOLD_SECRET, ONLY_IN_A_FILE


@dataclasses.dataclass(repr=False)
class Command:
    words: list[str]
    stdin: bytes = b""
    variables: dict[str, str] = dataclasses.field(default_factory=dict)


def find_binary() -> Path:
    """Returns SHARDTUNE_BIN, or else the binary of this package's own wheel. PATH may have another version."""
    if given := os.environ.get("SHARDTUNE_BIN"):
        candidates = [Path(given)]
    else:
        packages = Path(__file__).parents[1]
        # `pip install --target` moves the binary here after it has recorded another place.
        candidates = [packages / "bin/shardtune"]
        for wheel in importlib.metadata.distributions(name="shardtune", path=[str(packages)]):
            candidates += [Path(str(file.locate())) for file in wheel.files or [] if file.name == "shardtune"]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    raise ShardtuneError(
        f"there is no shardtune binary at {candidates[-1]}; install the wheel, or name a binary in SHARDTUNE_BIN"
    )


def command(words: Sequence[str], flags: Flags) -> Command:
    """Other users can read a command line, so values that may be secret go through a pipe."""
    piped = {name: value for name, value in flags.items() if name in MAY_HOLD_SECRET | ONLY_IN_A_FILE}
    words = [*words, *(f"--{name}={_text(value)}" for name, value in flags.items() if name not in piped)]
    if not piped:
        return Command(words)
    return Command([*words, "--config=/dev/stdin"], json.dumps(piped, ensure_ascii=False).encode())


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value)
