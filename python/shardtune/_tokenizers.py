"""Gives a model the user's `processing_class`, or a loaded model its own tokenizer."""

from __future__ import annotations

import fnmatch
import json
import shutil
from pathlib import Path
from typing import Any

from ._arguments import Flags
from ._errors import UsageError

TOKENIZER_FILES = ["tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
TOKENIZER_FILES += ["chat_template.*", "additional_chat_templates*", "*processor_config.json"]
MODEL_FILES = ["*.json", "model*.safetensors"]
OLD_WEIGHTS = ["pytorch_model*.bin"]


def as_flags(processing_class: Any, model: str, revision: str | None) -> Flags | None:
    """Returns the flags that turn the tokenizer of `model` into this one, or None if no flags can."""
    try:
        own = type(processing_class).from_pretrained(model, revision=revision)
        differs = _splitting(own) != _splitting(processing_class)
    except Exception:
        # The model has no tokenizer of this class, and each release of transformers fails in its own way.
        return None
    if differs:
        return None
    pairs = {"chat_template": (own, processing_class)}
    pairs |= dict.fromkeys(("eos_token", "pad_token"), (_tokenizer(own), _tokenizer(processing_class)))
    flags = {name: getattr(new, name) for name, (old, new) in pairs.items() if getattr(new, name) != getattr(old, name)}
    # An export gets a pad token if it has none, and nothing is padded.
    if "pad_token" in flags and flags["pad_token"] is None:
        del flags["pad_token"]
    return flags if all(isinstance(value, str) for value in flags.values()) else None


def _tokenizer(processing_class: Any) -> Any:
    return getattr(processing_class, "tokenizer", processing_class)


def _splitting(processing_class: Any) -> object:
    """Returns all that decides a text's ids and that no flag can change."""
    tokenizer = _tokenizer(processing_class)
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    # A call of the tokenizer leaves these two behind.
    backend |= {"padding": None, "truncation": None}
    return backend, tokenizer.special_tokens_map | {"eos_token": None, "pad_token": None}


def copy_own(model: str, revision: str | None, folder: Path) -> None:
    """Copies the tokenizer of a model that is in a folder or on the Hub."""
    remedy = "pass its tokenizer as processing_class"
    if not model:
        raise UsageError(f"the model was not loaded from a folder or from the Hub, so {remedy}")
    try:
        source = _local_folder(model, revision, TOKENIZER_FILES)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot fetch the tokenizer of {model}, so {remedy}: {error}") from error
    for path in filter(_is_of_tokenizer, source.iterdir()):
        if path.is_dir():
            shutil.copytree(path, folder / path.name)
        else:
            shutil.copyfile(path, folder / path.name)


def link_model(model: str, revision: str | None, folder: Path) -> None:
    """Fills `folder` with links to all of a model's files but its tokenizer's."""
    source = _local_folder(model, revision, MODEL_FILES)
    if not any(source.glob("*.safetensors")):
        source = _local_folder(model, revision, OLD_WEIGHTS)
    for path in source.iterdir():
        if _matches(path, MODEL_FILES + OLD_WEIGHTS) and not _is_of_tokenizer(path):
            (folder / path.name).symlink_to(path.absolute())


def _is_of_tokenizer(path: Path) -> bool:
    return _matches(path, TOKENIZER_FILES)


def _matches(path: Path, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in patterns)


def _local_folder(model: str, revision: str | None, patterns: list[str]) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    # Only an object of transformers leads here, and transformers has imported this already.
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=patterns))
