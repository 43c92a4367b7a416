"""The folder `_inputs` in the output folder, where objects in memory become files.

It lies there because a model may not fit in /tmp, and because checkpoints and adapters need their base to stay.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

FOLDER = "_inputs"
TEMPORARY = "temporary-"
CHUNK_BYTES = 1 << 20


class Staging:
    def __init__(self, output_dir: Path, stack: contextlib.ExitStack) -> None:
        self._root, self._stack = output_dir / FOLDER, stack
        self._temporary: Path | None = None
        self._new_models: list[Path] = []

    def path(self, name: str) -> Path:
        """Returns a path that lasts until the call ends. Nothing is written to disk before one is asked for."""
        if self._temporary is None:
            self._temporary = self._stack.enter_context(_temporary_folder(self._root))
        return self._temporary / name

    def keep(self, folder: Path) -> Path:
        """Moves a model to a lasting folder that is named after its contents, so a later call finds the same path."""
        kept = self._root / f"{folder.name}-{_digest(folder)}"
        if not kept.exists():
            folder.rename(kept)
            self._new_models.append(kept)
        return kept

    def discard_new_models(self) -> None:
        for folder in self._new_models:
            shutil.rmtree(folder)


@contextlib.contextmanager
def staging(output_dir: Path) -> Iterator[Staging]:
    with contextlib.ExitStack() as stack:
        yield Staging(output_dir, stack)


@contextlib.contextmanager
def _temporary_folder(root: Path) -> Iterator[Path]:
    """Each user of `root` holds a shared lock on it. One who is alone there removes what killed processes left."""
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    root.mkdir(parents=True, exist_ok=True)
    lock = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for abandoned in root.glob(f"{TEMPORARY}*"):
                shutil.rmtree(abandoned)
        # Some file systems have no locks, and then nothing is removed.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=root) as folder:
            yield Path(folder)
    finally:
        os.close(lock)
        # Only empty folders go.
        with contextlib.suppress(OSError):
            for empty in created or [root]:
                empty.rmdir()


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(os.fsencode(f"{path.relative_to(folder)} {path.stat().st_size} "))
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
            continue
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()[:16]
