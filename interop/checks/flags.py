"""The table of flags lacks nothing that accelerate's launcher and TRL's scripts take, and has their defaults."""

import argparse
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trl
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from trl.scripts import dpo, kto, sft

from support.harness import BINARY, FIXTURES, Tally, flag_words, run, scratch

# Flags that are unset in argparse, and get their real default later in accelerate or TRL.
LATE_DEFAULTS = {
    "bf16": True,
    "disable_tqdm": False,
    "gpu_ids": ["all"],
    "gradient_accumulation_steps": 1,
    "main_training_function": "main",
    "num_machines": 1,
    "output_dir": "trainer_output",
}
# Several ranks are sharded unless told otherwise, and each of several machines must say which it is.
# TRL's scripts train although their do_train is false, and here that flag decides.
OUR_DEFAULTS = {"use_fsdp": None, "machine_rank": None, "do_train": True}


def options(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    return (action for action in parser._actions if action.option_strings and action.dest != "help")


def words(default: object) -> list[str]:
    """Returns one form for what the two sides write differently: None and false, 1 and 1.0, a word and its list."""
    items: list[Any] = list(default) if isinstance(default, list | tuple) else [default]
    spelled = [repr(float(item)) if type(item) in (int, float) else str(item).lower() for item in items]
    return [] if items in ([None], [""]) or spelled == ["false"] else spelled


def check_parser(name: str, parser: argparse.ArgumentParser, table: dict[str, Any], tally: Tally) -> None:
    actions = list(options(parser))
    for action in actions:
        for spelling in action.option_strings:
            known = spelling[:2] + spelling[2:].replace("-", "_")
            tally.expect(known in table, f"{name}: {spelling} is in the table", quiet=True)
        flag = table.get(f"--{action.dest}")
        if flag is None or action.option_strings[0].startswith(("--no_", "--no-")):
            continue
        theirs = LATE_DEFAULTS.get(action.dest) if action.default is None else action.default
        expected = OUR_DEFAULTS.get(action.dest, theirs)
        claim = f"{name}: --{action.dest} defaults to {expected!r}; the table has {flag['default']!r}"
        tally.expect(words(flag["default"]) == words(expected), claim, quiet=True)
    print(f"{name}: {len(actions)} flags")


def check_files(table: dict[str, Any], tally: Tally) -> None:
    for field in dataclasses.fields(ClusterConfig):
        tally.expect(f"--{field.name}" in table, f"the key {field.name} is in the table", quiet=True)
    case = FIXTURES / "llama"
    flags = flag_words(dict(model_name_or_path=case / "model", dataset_name=case / "train.jsonl", max_steps=1))
    with scratch() as folder:
        for name in ["fsdp1", "fsdp2", "multi_gpu", "single_gpu", "zero1", "zero2", "zero3"]:
            file = Path(trl.__file__).parent / "accelerate_configs" / f"{name}.yaml"
            with tally.attempt(file.name):
                run(
                    [BINARY, "launch", "--config_file", str(file), "sft.py", *flags, "--output_dir", str(folder / name)]
                )
                tally.expect((folder / name / "model.safetensors").is_file(), f"TRL's {file.name} trains")
                plans = [run([BINARY, "plan", "--json", "--accelerate_config", it, *flags]) for it in (name, str(file))]
                tally.expect(plans[0] == plans[1], f"the preset {name} plans as TRL's file does")


def table_of(command: str) -> dict[str, Any]:
    flags = json.loads(run([BINARY, "flags", command, "--json"]))
    return {spelling: flag for flag in flags for spelling in flag["spellings"]}


def check_losses(command: str, parser: argparse.ArgumentParser, table: dict[str, Any], tally: Tally) -> None:
    """DPO's parser declares no choices, so its losses and divergences are read from its help."""
    for action in options(parser):
        if action.dest in ("loss_type", "f_divergence_type"):
            theirs = set(action.choices or re.findall(r"`'?(\w+)'?`", (action.help or "").split(".")[1]))
            ours = set(table[f"--{action.dest}"]["takes"].split(" of ")[1].split(", "))
            tally.expect(ours == theirs, f"{command}'s --{action.dest} takes TRL's {len(theirs)} values")


def main() -> None:
    tally = Tally()
    for command, script in dict(sft=sft, dpo=dpo, kto=kto).items():
        table = table_of(command)
        check_parser(f"accelerate under {command}", launch_command_parser(), table, tally)
        check_parser(f"TRL's {command}.py", script.make_parser(), table, tally)
        if command != "sft":
            check_losses(command, script.make_parser(), table, tally)
    check_files(table_of("sft"), tally)
    tally.exit()


if __name__ == "__main__":
    main()
