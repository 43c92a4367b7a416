"""Trackio's own dashboard takes a run from its inbox, and then holds what TRL would have given it."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from standins.wandb.rig import tiny_flags
from standins.wandb.validation import Json
from support.harness import FIXTURES, Tally, run, scratch, sft_command

# Trackio fixes its folder when it is imported, so each read needs a process of its own.
READ = """import json, sys
from trackio.server import import_inbox_once
from trackio.sqlite_storage import SQLiteStorage as db
import_inbox_once()
runs = [{"name": name, "logs": db.get_logs("tuning", name), "config": db.get_run_config("tuning", name)}
        for name in db.get_runs("tuning")]
json.dump(runs, open(sys.argv[1], "w"))"""


def environment(folder: Path) -> dict[str, str]:
    """Returns the environment without the variables that would send a run to a Space or a server."""
    folder.mkdir(exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRACKIO_")}
    return kept | {"TRACKIO_DIR": str(folder / "trackio"), "HF_HUB_OFFLINE": "1"}


def only_run(folder: Path) -> Json:
    run([sys.executable, "-c", READ, str(folder / "runs.json")], environment(folder), folder)
    runs: list[Json] = json.loads((folder / "runs.json").read_text())
    (found,) = runs
    return found


def shape(found: Json) -> list[tuple[int, set[str]]]:
    """Returns each row's step and keys, without those that shardtune adds on purpose."""
    rows = [row for row in found["logs"] if "train/global_step" in row]
    added = ("perf/", "eval/perplexity")
    return [(row["train/global_step"], {key for key in row if not key.startswith(added)}) for row in rows]


def losses(found: Json) -> list[tuple[int, float]]:
    return [(row["train/global_step"], row["train/loss"]) for row in found["logs"] if "train/loss" in row]


def beside_trl(folder: Path, tally: Tally) -> None:
    ours, theirs, data = folder / "ours", folder / "theirs", folder / "data"
    data.mkdir()
    for split in ["train", "test"]:
        shutil.copy(FIXTURES / "llama/train.jsonl", data / f"{split}.jsonl")
    flags = tiny_flags(dataset_name=data, output_dir="out", max_steps=6, logging_steps=2, learning_rate=1e-3)
    flags |= {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 4, "use_cpu": True}
    command = sft_command(**flags, report_to="trackio", project="tuning", run_name="twin")
    run(command, environment(ours), ours)
    run([sys.executable, "-m", "trl.scripts.sft", *command[2:]], environment(theirs), theirs, timeout=900)
    a, b = only_run(ours), only_run(theirs)
    tally.expect(shape(a) == shape(b), f"TRL's {len(shape(b))} rows have the same steps and keys")
    tally.expect(len(losses(b)) == 3 and np.allclose(losses(a), losses(b), rtol=1e-4), "... and losses")
    keys = ["max_steps", "learning_rate", "hidden_size", "model/num_parameters"]
    labels = [[x["name"], *(x["config"][key] for key in keys)] for x in (a, b)]
    tally.expect(labels[0] == labels[1], f"name and config agree: {labels}")

    run([*command, "--resume_from_checkpoint", "out/checkpoint-4"], environment(ours), ours)
    steps = [step for step, _ in losses(only_run(ours))]
    tally.expect(steps == [2, 4, 6, 6], f"a resume joins the run, and adds only the step that ran again: {steps}")


def main() -> None:
    tally = Tally()
    with scratch() as folder, tally.attempt("beside_trl"):
        beside_trl(folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
