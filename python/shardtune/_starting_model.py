"""Turns a trainer's `model` and `processing_class` into the flags that name the model that a job starts from."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from . import _loaded_model, _tokenizers
from ._arguments import Flags
from ._datasets import is_path
from ._errors import UsageError
from ._saved_model import ADAPTER_CONFIG
from ._staging import Staging


def is_adapter(folder: str | Path) -> bool:
    return Path(folder, ADAPTER_CONFIG).expanduser().is_file()


def name_of(model: Any) -> str:
    return os.fsdecode(model) if is_path(model) else str(model.config._name_or_path)


def weights_in(flags: Flags) -> str:
    """Returns the adapter or model that holds the weights with which this job starts."""
    return str(flags.get("adapter_name_or_path") or flags["model_name_or_path"])


def model_flags(model: Any, processing_class: Any, flags: Flags, staging: Staging, keeps: bool) -> Flags:
    """`flags` are the config's. With `keeps`, what is written outlasts the call."""

    def finish(folder: Path) -> str:
        return str(staging.keep(folder) if keeps else folder)

    if is_path(model):
        named = _named_flags(os.fsdecode(model))
        if processing_class is None:
            return named
        base, revision = named["model_name_or_path"], _revision(flags)
        changes = _tokenizers.as_flags(processing_class, weights_in(named), revision)
        if changes is not None:
            # As in TRL, the config's tokens and template win over the tokenizer's.
            overruled = {*flags, "chat_template"} if "chat_template_path" in flags else set(flags)
            return named | {name: value for name, value in changes.items() if name not in overruled}
        folder = staging.path("model")
        folder.mkdir()
        _tokenizers.link_model(base, revision, folder)
        processing_class.save_pretrained(folder)
        staged = {"model_name_or_path": finish(folder)}
        if "adapter_name_or_path" in named:
            # The binary would prefer the tokenizer in the adapter's own folder.
            adapter = staging.path("adapter")
            adapter.mkdir()
            for path in Path(named["adapter_name_or_path"]).expanduser().iterdir():
                if path.name.startswith(("adapter_", "generation_config.")):
                    shutil.copyfile(path, adapter / path.name)
            processing_class.save_pretrained(adapter)
            staged["adapter_name_or_path"] = finish(adapter)
        return staged

    folder = staging.path("model")
    _loaded_model.save_base(model, folder)
    save_tokenizer(model, processing_class, folder)
    saved = {"model_name_or_path": finish(folder)}
    if _loaded_model.is_peft_model(model):
        adapter = staging.path("adapter")
        _loaded_model.save_adapter(model, adapter)
        _name_base(adapter, saved["model_name_or_path"])
        return saved | {"adapter_name_or_path": finish(adapter)}
    if flags.get("use_peft") or "adapter_name_or_path" in flags:
        return saved
    return saved | _loaded_model.freezing_flags(model)


def save_tokenizer(loaded_model: Any, processing_class: Any, folder: Path) -> None:
    if processing_class is None:
        _tokenizers.copy_own(name_of(loaded_model), getattr(loaded_model.config, "_commit_hash", None), folder)
    else:
        processing_class.save_pretrained(folder)


def _named_flags(name: str) -> Flags:
    if not is_adapter(name):
        return {"model_name_or_path": name}
    base = json.loads(Path(name, ADAPTER_CONFIG).expanduser().read_bytes()).get("base_model_name_or_path")
    if not base:
        raise UsageError(f"the adapter {name} names no base; pass the base as model, and it as adapter_name_or_path")
    return {"model_name_or_path": base, "adapter_name_or_path": name}


def _revision(flags: Flags) -> str | None:
    kwargs = flags.get("model_init_kwargs")
    revision: str | None = kwargs.get("revision") if isinstance(kwargs, dict) else None
    return revision or flags.get("model_revision")


def _name_base(adapter: Path, base: str) -> None:
    """PEFT names the model that the base was once loaded from, and writes sets in an order that varies by process."""
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": base}
    for name in ("target_modules", "exclude_modules"):
        if isinstance(config.get(name), list):
            config[name].sort()
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    (adapter / "README.md").unlink(missing_ok=True)
