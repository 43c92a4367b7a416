"""Turns the configs of shardtune, TRL, PEFT and bitsandbytes into flags, with values that JSON can hold."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

from ._config import Config
from ._errors import UsageError
from ._flags import ALIASES, NONE_IS_NO_LIMIT

Flags = dict[str, Any]

# The method that is called decides these. transformers leaves them false, or derives them.
DECIDED_BY_THE_CALL = ("do_train", "do_eval")
LORA_FLAGS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    "trainable_token_indices": "lora_trainable_token_indices",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
# These describe where a config came from, or are derived from the model.
IDLE_LORA_FIELDS = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"}
IDLE_LORA_FIELDS |= {"inference_mode", "fan_in_fan_out", "runtime_config"}
INT8_DEFAULTS: dict[str, list[Any]] = {
    "llm_int8_threshold": [6.0],
    # The head is never quantised.
    "llm_int8_skip_modules": [None, [], ["lm_head"]],
    "llm_int8_enable_fp32_cpu_offload": [False],
    "llm_int8_has_fp16_weight": [False],
}


def config_flags(args: Any, config_class: type[Config]) -> Flags:
    given = args._given() if isinstance(args, Config) else _foreign_values(args, config_class)
    flags: Flags = {}
    for written, value in given.items():
        name = ALIASES.get(written, written)
        if name in DECIDED_BY_THE_CALL or (value is None and name not in NONE_IS_NO_LIMIT):
            continue
        value = plain(value, written)
        if flags.setdefault(name, value) != value:
            raise UsageError(f"{name} is given twice, once as {written}, with different values")
    if isinstance(flags.get("model_init_kwargs"), dict):
        quantization = flags["model_init_kwargs"].pop("quantization_config", None)
        add(flags, quantization_flags(quantization), "model_init_kwargs")
    return {name: value for name, value in flags.items() if value not in ([], {})}


def check_config(args: Any, config_class: type[Config]) -> None:
    names = {cls.__name__ for cls in type(args).__mro__}
    is_plain = type(args).__name__ == "TrainingArguments"
    others = names & {"SFTConfig", "DPOConfig", "KTOConfig"} - {config_class.__name__}
    if not (is_plain or config_class.__name__ in names or ("TrainingArguments" in names and not others)):
        raise UsageError(f"args must be shardtune's or TRL's {config_class.__name__}, not {type(args).__name__}")


def _foreign_values(args: Any, config_class: type[Config]) -> dict[str, Any]:
    """Returns the values in one of TRL's configs that are not the binary's defaults."""
    ours = {field.name: field.default for field in dataclasses.fields(config_class)}
    # The fields that a script's own subclass adds are the script's business.
    library_class = next(cls for cls in type(args).__mro__ if cls.__module__.startswith(("trl.", "transformers.")))
    theirs = _defaults(library_class)
    unknown = [name for name in theirs if name not in ours and not name.startswith("_")]
    if changed := [name for name in unknown if getattr(args, name) != theirs[name]]:
        raise UsageError(f"shardtune has no flag for {', '.join(changed)} of {type(args).__name__}; leave it unset")

    # An attribute that was added later, such as num_processes, counts too. transformers derives mixed_precision.
    names = [name for name in vars(args) if name in ours and name != "mixed_precision"]
    values = {name: getattr(args, name) for name in names}
    if dataclasses.is_dataclass(accelerator := values.get("accelerator_config")):
        defaults = _defaults(type(accelerator))
        values["accelerator_config"] = {k: v for k, v in vars(accelerator).items() if v != defaults.get(k)}
    return {name: value for name, value in values.items() if value != ours[name]}


def _defaults(cls: Any) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
    }


def lora_flags(config: Any) -> Flags:
    if config is None:
        return {}
    if plain(getattr(config, "peft_type", None), "peft_config") != "LORA":
        raise UsageError(f"peft_config must be PEFT's LoraConfig, not {type(config).__name__}: only LoRA is trained")
    defaults = _defaults(type(config))
    others = [name for name in defaults if name not in {*LORA_FLAGS, *IDLE_LORA_FIELDS, "task_type"}]
    if changed := [name for name in others if getattr(config, name) != defaults[name]]:
        raise UsageError(
            f"a new adapter cannot honour {', '.join(changed)} of peft_config. Pass get_peft_model(model, peft_config) "
            "as the model instead: an adapter that exists may have patterns, chosen layers and its own initial weights"
        )
    # PEFT's defaults are not those of TRL's flags, so every field is given.
    flags = {flag: plain(getattr(config, name, None), name) for name, flag in LORA_FLAGS.items()}
    if isinstance(flags["lora_trainable_token_indices"], dict):
        raise UsageError("trainable_token_indices must be a list of ids, which serves the embedding and the head")
    if flags["lora_trainable_token_indices"] == []:
        flags["lora_trainable_token_indices"] = "none"
    flags |= {"use_peft": True, "lora_task_type": plain(config.task_type, "task_type")}
    return {name: value for name, value in flags.items() if value not in (None, [])}


def quantization_flags(config: Any) -> Flags:
    if config is None:
        return {}
    values = plain(config, "quantization_config")
    if not isinstance(values, dict) or values.get("quant_method", "bitsandbytes") != "bitsandbytes":
        raise UsageError(f"quantization_config must be a BitsAndBytesConfig, not {type(config).__name__}")
    if changed := [name for name, fine in INT8_DEFAULTS.items() if values.get(name, fine[0]) not in fine]:
        raise UsageError(f"{', '.join(changed)} of quantization_config cannot be honoured; leave it unset")
    if not values.get("load_in_4bit"):
        return {"load_in_8bit": True} if values.get("load_in_8bit") else {}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": values.get("bnb_4bit_quant_type", "fp4"),
        "use_bnb_nested_quant": values.get("bnb_4bit_use_double_quant", False),
    }


def add(flags: Flags, more: Flags, source: str) -> None:
    """Adds the flags that the argument `source` stands for, unless the config gives one of them another value."""
    for name, value in more.items():
        if flags.setdefault(name, value) != value:
            raise UsageError(f"{source} and the config's {name} disagree; give only one of them")


def plain(value: Any, name: str) -> Any:
    """Returns a copy of `value` that has only JSON's types."""
    if isinstance(value, enum.Enum):
        return plain(value.value, name)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, name) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, name) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(plain(item, name) for item in value)
    if hasattr(value, "to_dict"):
        return plain(value.to_dict(), name)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), name)
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    raise UsageError(f"{name} holds a {type(value).__name__}, which cannot be given to another process")
