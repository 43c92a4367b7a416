from __future__ import annotations

import copy
import dataclasses
import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from jobs import MODEL, SHORT, TEXTS, shardtune
from shardtune import DPOConfig, KTOConfig, SFTConfig, SFTTrainer, UsageError
from shardtune._arguments import config_flags
from shardtune._binary import command


@pytest.mark.parametrize("method, config", [("sft", SFTConfig), ("dpo", DPOConfig), ("kto", KTOConfig)])
def test_a_config_has_the_flags_and_defaults_of_its_command(method: str, config: Any) -> None:
    table = {flag["name"]: flag for flag in json.loads(shardtune("flags", method, "--json"))}
    del table["config"]
    spellings = {spelling[2:] for flag in table.values() for spelling in flag["spellings"]}
    values = config().to_dict()
    assert table.keys() <= values.keys() <= spellings
    for name, flag in table.items():
        is_list = isinstance(flag["default"], list)
        assert values[name] == (",".join(flag["default"]) if is_list else flag["default"]), name


def test_only_what_the_user_gave_becomes_a_flag() -> None:
    config = SFTConfig(Path("out"), seed=42, max_seq_length=None, run_name=None, report_to=[])
    config.bf16 = True
    given = {"output_dir": "out", "seed": 42, "max_length": None, "bf16": True}
    for same in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert config_flags(same, SFTConfig) == given
    replaced = dataclasses.replace(SFTConfig("out"), packing=True)
    assert config_flags(replaced, SFTConfig) == {"output_dir": "out", "packing": True}


def test_a_subclass_may_add_fields_and_change_defaults() -> None:
    @dataclasses.dataclass
    class Mine(SFTConfig):
        learning_rate: float = 0.5
        my_note: str = "mine"

    assert config_flags(Mine(my_note="other"), SFTConfig) == {"learning_rate": 0.5}


def test_a_misspelt_flag_is_named_with_the_nearest() -> None:
    with pytest.raises(TypeError, match="did you mean learning_rate"):
        SFTConfig(learing_rate=0.1)  # type: ignore[call-arg]
    with pytest.raises(AttributeError, match="did you mean learning_rate"):
        SFTConfig().learing_rate = 0.1  # type: ignore[attr-defined]
    with pytest.raises(TypeError, match="no flag packing"):
        DPOConfig(packing=True)  # type: ignore[call-arg]


def test_two_names_of_a_flag_must_agree() -> None:
    with pytest.raises(UsageError, match="max_length is given twice"):
        SFTTrainer(MODEL, SFTConfig(max_length=8, max_seq_length=9), train_dataset=TEXTS)


def test_a_secret_is_in_no_repr_command_line_or_file() -> None:
    secret = "hf_" + "s" * 34
    config = SFTConfig("out", hub_token=secret, **SHORT)
    line = command(["sft"], config_flags(config, SFTConfig))
    assert secret.encode() in line.stdin
    assert secret not in f"{config!r} {config} {config.to_dict()} {line.words} {line!r}"
    SFTTrainer(MODEL, config, train_dataset=TEXTS).train()
    assert not [path for path in Path("..").rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_training_imports_no_heavy_library() -> None:
    script = f"""
import sys
from shardtune import SFTConfig, SFTTrainer
SFTTrainer({MODEL!r}, SFTConfig("out", **{SHORT}), train_dataset=[{{"text": "to stone"}}]).train()
assert not sys.modules.keys() & {{"torch", "transformers", "trl", "peft", "datasets", "numpy", "pyarrow"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
