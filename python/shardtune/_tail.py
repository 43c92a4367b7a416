"""Follows a file as it grows, like `tail -f`."""

from __future__ import annotations

import os
from typing import IO

CHUNK_BYTES = 1 << 20


class Tail:
    def __init__(self, file: IO[bytes], offset: int = 0) -> None:
        self.file = file
        self._offset = offset
        self._incomplete = b""

    def new_lines(self) -> str:
        """Returns the lines that were completed since the last call."""
        chunks = [self._incomplete]
        # The writer may share this file's position, which `pread` leaves alone.
        while chunk := os.pread(self.file.fileno(), CHUNK_BYTES, self._offset):
            self._offset += len(chunk)
            chunks.append(chunk)
        lines, newline, self._incomplete = b"".join(chunks).rpartition(b"\n")
        return (lines + newline).decode(errors="replace")
