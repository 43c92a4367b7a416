"""The headline command runs word for word from an offline cache, and reporting to W&B does not change its weights.

The cache is laid out like the real repositories; the model is OPT-350m in all but depth and hidden size.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from reference.check_case import load, logged_steps
from standins.wandb.rig import StandIn
from support.harness import BINARY, Tally, run, run_seed, scratch
from support.synthetic import write_opt_350m, write_prose

COMMAND = """launch --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --num_processes 8 --num_machines 1
    trl/examples/scripts/sft.py --model_name_or_path facebook/opt-350m --dataset_text_field text
    --output_dir out --report_to wandb"""
# An epoch has seven steps of 64 rows, the last one short, so three epochs log steps 10 and 20.
ROWS = 400
LOGGED = ["loss", "grad_norm", "learning_rate", "num_tokens", "mean_token_accuracy", "entropy", "epoch"]


@contextlib.contextmanager
def cached_repository(home: Path, folder: str) -> Iterator[Path]:
    """Yields a snapshot to fill; its files then become links to blobs, as huggingface_hub keeps them."""
    repository, commit = home / "hub" / folder, hashlib.sha1(folder.encode()).hexdigest()
    snapshot = repository / "snapshots" / commit
    for path in (snapshot, repository / "blobs", repository / "refs"):
        path.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "README.md").write_text(f"A stand-in for {folder}.\n")
    yield snapshot
    for file in list(snapshot.iterdir()):
        blob = file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(f"../../blobs/{blob.name}")


def fill_cache(home: Path, rng: random.Random) -> None:
    with cached_repository(home, "models--facebook--opt-350m") as model:
        write_opt_350m(model, layers=2, hidden_size=32)
    with cached_repository(home, "datasets--timdettmers--openassistant-guanaco") as data:
        words = [1500] + [rng.randint(1, 12) for _ in range(ROWS - 1)]  # The first is truncated to 1,024 tokens.
        write_prose(data / "openassistant_best_replies_train.jsonl", words, rng)
        write_prose(data / "openassistant_best_replies_eval.jsonl", [10] * 200, rng)


def launch(command: str, cwd: Path, server: StandIn) -> tuple[Path, str]:
    cwd.mkdir()
    env = server.env | {"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": ""}
    return cwd / "out", run([BINARY, *command.split()], env, cwd)


def check_wandb(state: dict[str, Any], out: Path, tally: Tally) -> None:
    tally.expect(state["errors"] == [], f"the stand-in reports no error: {state['errors']}")
    (charted,) = state["runs"].values()
    tally.expect(charted["state"] == "finished", f"the run is finished: {charted['state']}")
    want = [[entry["step"], *(entry[key] for key in LOGGED)] for entry in logged_steps(out)]
    rows = [row for row in charted["history"] if "train/loss" in row]
    got = [[row[f"train/{key}"] for key in ["global_step", *LOGGED]] for row in rows]
    tally.expect([row[0] for row in want] == [10, 20], "steps 10 and 20 are logged")
    tally.expect(got == want and charted["history_lines_changed"] == 0, "the stand-in holds each logged row once")


def main() -> None:
    hf.logging.disable_progress_bar()
    tally = Tally()
    with scratch() as folder:
        server = StandIn(folder / "home")
        fill_cache(Path(server.env["HF_HOME"]), random.Random(run_seed()))
        out, printed = launch(COMMAND, folder / "charted", server)
        print(printed)
        tally.expect("timdettmers/openassistant-guanaco" in printed, "the default data set is announced")
        unreported, _ = launch(COMMAND.replace("wandb", "none"), folder / "unreported", server)
        check_wandb(server.state(), out, tally)
        weights = [(output / "model.safetensors").read_bytes() for output in (out, unreported)]
        tally.expect(weights[0] == weights[1], "the weights are byte for byte those of --report_to none")

        model, tokenizer = load(out, torch.float32), hf.AutoTokenizer.from_pretrained(out)
        prompt = tokenizer("The loop", return_tensors="pt")
        tally.expect(prompt.input_ids[0, 0].item() == 2, "the exported tokenizer opens a text with </s>")
        generated = model.generate(**prompt, min_new_tokens=4, max_new_tokens=4)
        tally.expect(generated.shape[1] == prompt.input_ids.shape[1] + 4, "the export loads and generates")
    tally.exit()


if __name__ == "__main__":
    main()
