"""Trained weights on disk: an export, or the checkpoint of a stopped run. docs/checkpoints.md has the records."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import UsageError

EXPORT_RECORD = "shardtune_export.json"
STATE = "shardtune_state.json"
CHECKSUMS = "checksums.json"
ADAPTER_CONFIG = "adapter_config.json"
# These files of a checkpoint serve only to resume it.
TRAINING_FILES = ("exp_avg", "reference_", STATE, "trainer_state.json")
MODEL_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", ADAPTER_CONFIG)
CARD = "README.md"


class SavedModel(os.PathLike):  # type: ignore[type-arg]
    """What `trainer.model` is when no loaded model holds the trained weights. It is the path of their folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._weights = _weight_checksums(folder)

    @property
    def folder(self) -> Path:
        if _weight_checksums(self._folder) != self._weights:
            raise UsageError(
                f"{self._folder} no longer holds this trainer's model. If another run has used that output_dir, the "
                "model is in a previous-N folder there"
            )
        return self._folder

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"SavedModel({str(self._folder)!r})"

    # A type checker would take any attribute for valid if it saw this method.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(
                f"trainer.model is a folder and has no {name}. Load it with AutoModelForCausalLM.from_pretrained("
                "trainer.model.folder), or an adapter with AutoPeftModelForCausalLM"
            )

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Copies the model or adapter, with its tokenizer. It replaces only a model that was copied there before."""
        target = Path(save_directory).expanduser().absolute()
        if target.exists() and target.samefile(self.folder):
            return
        record = self._record()
        replaced = _replaceable_files(target, is_adapter=ADAPTER_CONFIG in record["files"])
        if (target / CARD).exists() and CARD not in replaced:
            record["files"].pop(CARD, None)

        target.mkdir(parents=True, exist_ok=True)
        # The copy is whole before any file of the earlier model goes.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as partial:
            for name in record["files"]:
                Path(partial, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.folder / name, Path(partial, name))
                # The user may have edited a config or the card since the run.
                if not name.endswith(".safetensors"):
                    record["files"][name] = _checksum(Path(partial, name))
            Path(partial, EXPORT_RECORD).write_text(json.dumps(record, indent=2) + "\n")
            for name in replaced:
                (target / name).unlink()
            for name in [EXPORT_RECORD, *record["files"]]:
                (target / name).parent.mkdir(exist_ok=True)
                Path(partial, name).replace(target / name)

    def _record(self) -> dict[str, Any]:
        """Returns the record of a copy. Like a merged model's, it has no run."""
        is_export = (self.folder / EXPORT_RECORD).exists()
        source, files = _read_json(self.folder / (EXPORT_RECORD if is_export else STATE)), _checksums(self.folder)
        names = [name for name in files if _stays_inside(name) and not name.startswith(TRAINING_FILES)]
        if not (self.folder / CARD).exists():
            names = [name for name in names if name != CARD]
        copied = {name: files[name] for name in names}
        return {"format_version": 1, "base": source.get("base"), "run": None, "is_copy": True, "files": copied}


def check_holds_no_model(target: Path, besides: Collection[str] = ()) -> None:
    present = {path.name for pattern in MODEL_FILES for path in target.glob(pattern)}
    if foreign := sorted(present - set(besides)):
        raise UsageError(f"{target} holds another model's {', '.join(foreign)}; move it, or choose another folder")


def _replaceable_files(target: Path, is_adapter: bool) -> list[str]:
    """Returns the files of an earlier copy in `target`. Fails if saving there would lose anything else."""
    earlier = _read_json(target / EXPORT_RECORD) if (target / EXPORT_RECORD).exists() else {}
    if earlier.get("run"):
        raise UsageError(f"{target} holds the result of another run; choose another folder")
    files = earlier.get("files", {})
    # An adapter must not replace a whole model, which may be its base.
    is_replaceable = earlier.get("is_copy") and (ADAPTER_CONFIG in files) == is_adapter
    present = [name for name in files if is_replaceable and _stays_inside(name) and (target / name).is_file()]
    check_holds_no_model(target, besides=present)
    unchanged = [name for name in present if _checksum(target / name) == files[name]]
    if edited := sorted(set(present) - {*unchanged, CARD}):
        raise UsageError(f"{', '.join(edited)} in {target} changed after saving; move it, or choose another folder")
    return unchanged


def _checksum(path: Path) -> dict[str, int]:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc32 = zlib.crc32(chunk, crc32)
    return {"bytes": path.stat().st_size, "crc32": crc32}


def _checksums(folder: Path) -> Any:
    """Returns what an export or a checkpoint records of each of its files."""
    if (folder / EXPORT_RECORD).exists():
        return _read_json(folder / EXPORT_RECORD)["files"]
    return _read_json(folder / CHECKSUMS) if (folder / CHECKSUMS).exists() else {}


def _weight_checksums(folder: Path) -> dict[str, Any]:
    return {name: checksum for name, checksum in _checksums(folder).items() if name.endswith(".safetensors")}


def _stays_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
