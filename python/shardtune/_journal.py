"""Reads the events that a job appends to its journal. docs/journal.md has the format."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from ._tail import Tail

Event = dict[str, Any]


class Journal:
    def __init__(self, output_dir: Path, skips_earlier: bool) -> None:
        """With `skips_earlier`, it has only the events of the next job to start."""
        self._path = output_dir / "events.jsonl"
        self._tail: Tail | None = None
        self._has_started = False
        with contextlib.suppress(OSError):
            self._tail = Tail(self._path.open("rb"), self._path.stat().st_size if skips_earlier else 0)

    def new_events(self) -> list[Event]:
        self._reopen_if_replaced()
        events = []
        # `splitlines` would also split at U+2028, which JSON may hold.
        for line in self._tail.new_lines().split("\n") if self._tail else []:
            try:
                event = json.loads(line, object_hook=_decode_float)
            except ValueError:
                # A crash left this line incomplete.
                continue
            self._has_started |= event["event"] == "start"
            if self._has_started:
                events.append(event)
        return events

    def _reopen_if_replaced(self) -> None:
        """A fresh job moves the earlier journal aside before it starts its own."""
        with contextlib.suppress(OSError):
            if self._tail is None or not os.path.samestat(os.fstat(self._tail.file.fileno()), self._path.stat()):
                replacement = Tail(self._path.open("rb"))
                self.close()
                self._tail = replacement

    def close(self) -> None:
        if self._tail is not None:
            self._tail.file.close()


def _decode_float(members: dict[str, Any]) -> Any:
    return float(members["$float"]) if members.keys() == {"$float"} else members
