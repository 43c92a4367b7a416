"""What shardtune reports is what TRL reports, and W&B's and TensorBoard's own readers take its files."""

import base64
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from standins.wandb.rig import BackgroundJob, StandIn, tiny_flags
from standins.wandb.validation import Json
from support.harness import BINARY, FIXTURES, Tally, run, run_parts, sft_command


def losses(job: BackgroundJob) -> list[tuple[int, float]]:
    return [(log["step"], log["metrics"]["loss"]) for log in job.events("log") if "loss" in log["metrics"]]


def charted_losses(found: Json) -> list[tuple[int, float]]:
    return [(row["train/global_step"], row["train/loss"]) for row in found["history"] if "train/loss" in row]


def has_the_model(server: StandIn, output: Path) -> bool:
    (artifact,) = server.state()["artifacts"]
    held = {name: file["md5"] for name, file in artifact["files"].items()}
    saved = {name: base64.b64encode(hashlib.md5((output / name).read_bytes()).digest()).decode() for name in held}
    needed = {"model.safetensors", "config.json", "tokenizer.json"}
    return (
        artifact["state"] == "COMMITTED"
        and "final_model" in artifact["aliases"]
        and held == saved
        and needed <= set(held)
    )


def offline_and_tensorboard(folder: Path, tally: Tally) -> None:
    server = StandIn(folder)
    env = server.env | {"WANDB_MODE": "offline", "WANDB_LOG_MODEL": "end", "WANDB_WATCH": "all", "WANDB_TAGS": "a,b"}
    job = BackgroundJob(
        folder / "out", env, tiny_flags(max_steps=400, report_to="wandb,tensorboard", run_name="offline")
    )
    job.finish()
    tally.expect(not server.state()["requests"], "offline, nothing is sent")

    (offline,) = (folder / "wandb").glob("offline-run-*")
    run([sys.executable, "-m", "wandb", "sync", str(offline)], server.env, folder)
    found = server.only_run()
    tally.expect(charted_losses(found) == losses(job) and len(losses(job)) == 400, "wandb sync uploads 400 losses")
    labels = found["displayName"], found["tags"], found["exit_code"], found["config"]["max_steps"]
    tally.expect(labels == ("offline", ["a", "b"], 0, 400), f"... with name, tags, exit code and config: {labels}")
    rest = "train_loss" in found["summary"] and found["events"] and len(found["console"]) > 400
    tally.expect(bool(rest), "... summary, system metrics and console")
    tally.expect(has_the_model(server, job.output), "... and the model")
    server.sync(job.output)
    tally.expect(charted_losses(server.only_run()) == losses(job), "shardtune sync after it repeats no row")

    (logs,) = (job.output / "runs").iterdir()
    events = EventAccumulator(str(logs), {"scalars": 0}).Reload()
    read = [(scalar.step, scalar.value) for scalar in events.Scalars("train/loss")]
    tally.expect(read == [(step, float(np.float32(x))) for step, x in losses(job)], "TensorBoard reads the same losses")
    settings = json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    tally.expect(settings["max_steps"] == 400, "... and the settings")


def honoured_flags() -> set[str]:
    rows = [line for line in run([BINARY, "flags"]).splitlines() if "| honoured |" in line]
    return {name for row in rows for name in re.findall(r"`--(\w+)`", row.split("|")[1])}


def trl_keys(keys: Json) -> set[str]:
    """Returns the keys without those that shardtune adds on purpose."""
    return {key for key in keys if not key.startswith("perf/") and key != "eval/perplexity"}


def beside_trl(folder: Path, tally: Tally) -> None:
    ours, theirs, data = StandIn(folder / "ours"), StandIn(folder / "theirs"), folder / "data"
    data.mkdir()
    for split in ["train", "test"]:
        shutil.copy(FIXTURES / "llama/train.jsonl", data / f"{split}.jsonl")
    flags = tiny_flags(dataset_name=data, output_dir="out", max_steps=6, logging_steps=2, learning_rate=1e-3)
    flags |= {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no", "use_cpu": True, "run_name": "twin"}
    command = sft_command(**flags, report_to="wandb")
    run(command, ours.env, folder / "ours")
    run([sys.executable, "-m", "trl.scripts.sft", *command[2:]], theirs.env, folder / "theirs", timeout=900)
    a, b = ours.only_run(), theirs.only_run()

    rows = [[(row["_step"], row["train/global_step"], trl_keys(row)) for row in x["history"]] for x in (a, b)]
    tally.expect(rows[0] == rows[1], f"TRL's {len(rows[1])} rows have the same steps and keys")
    for mine, other in zip(*rows, strict=False):
        tally.expect(mine == other, f"row {mine[:2]} and {other[:2]} differ in {mine[2] ^ other[2]}", quiet=True)
    tally.expect(np.allclose(charted_losses(a), charted_losses(b), rtol=1e-4), "... and losses")
    tally.expect(a["config"]["_wandb"]["m"] == b["config"]["_wandb"]["m"], "the x axis is the same")
    unshared = trl_keys(a["summary"]) ^ set(b["summary"])
    tally.expect(not unshared, f"the summary has the same keys; in one only: {sorted(unshared)}")
    tally.expect(all(a[key] == b[key] for key in ["project", "displayName", "state"]), "so are project, name and state")
    model_keys = set(json.loads((FIXTURES / "llama/model/config.json").read_text())) - {"transformers_version"}
    wanted = (honoured_flags() | model_keys | {"model/num_parameters", "_name_or_path"}) & set(b["config"])
    wanted -= {"hub_token"}  # TRL sends a placeholder for it, and we send nothing.
    missing = wanted - set(a["config"])
    tally.expect(not missing, f"the config has TRL's {len(wanted)} keys that are honoured; missing: {sorted(missing)}")
    given = wanted & {*flags, "model/num_parameters", "_name_or_path", "hidden_size"}
    differing = {
        key: (a["config"].get(key), b["config"][key]) for key in given if a["config"].get(key) != b["config"][key]
    }
    tally.expect(not differing, f"what was given has the same value; differing: {differing}")
    tally.expect(
        set(a["files"]) >= set(b["files"]) - {"requirements.txt"}, f"the run has TRL's files: {sorted(a['files'])}"
    )

    # Should W&B's client hang, it says where.
    resume = f"""import faulthandler, wandb
faulthandler.dump_traceback_later(120, exit=True)
with wandb.init(project="huggingface", id={a["id"]!r}, resume="must") as run:
    run.log({{"more": 1}})"""
    run([sys.executable, "-c", resume], ours.env, folder / "ours")
    last = ours.only_run()["history"][-1]
    tally.expect((last["more"], last["_step"]) == (1, len(a["history"])), "W&B's own client can resume our run")


def torch_histograms(texts: list[str]) -> Json:
    """Returns what `wandb.watch` would count in the first step, on these rows."""
    model = hf.AutoModelForCausalLM.from_pretrained(FIXTURES / "llama/model", dtype="float32")
    tokenizer = hf.AutoTokenizer.from_pretrained(FIXTURES / "llama/model")
    rows = [tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids[:, :32] for text in texts]
    for ids in rows:
        model(ids, labels=ids, num_items_in_batch=sum(row.numel() - 1 for row in rows)).loss.backward()
    tensors = {f"parameters/{name}": weight.data for name, weight in model.named_parameters()}
    tensors |= {f"gradients/{name}": weight.grad for name, weight in model.named_parameters()}
    return {
        name: {"values": x.histc(64).tolist(), "bins": np.linspace(x.min().item(), x.max().item(), 65)}
        for name, x in tensors.items()
    }


def distance(ours: Json, theirs: Json) -> tuple[float, float]:
    """Returns the largest shift of an edge, as a share of the range, and the most elements moved across one edge."""
    edges = [np.abs(np.subtract(ours[name]["bins"], x["bins"])).max() / np.ptp(x["bins"]) for name, x in theirs.items()]
    moved = [np.abs(np.cumsum(np.subtract(ours[name]["values"], x["values"]))).max() for name, x in theirs.items()]
    return max(edges), max(moved)


def histograms(folder: Path, tally: Tally) -> None:
    def train(name: str, ranks: int, watch: str) -> tuple[Json, bytes]:
        server = StandIn(folder / name)
        flags = tiny_flags(num_processes=ranks, per_device_train_batch_size=6 // ranks, max_steps=2, report_to="wandb")
        flags |= {"train_sampling_strategy": "sequential", "learning_rate": 1e-2}
        BackgroundJob(folder / name / "out", server.env | {"WANDB_WATCH": watch}, flags).finish()
        first = server.only_run()["history"][0]
        weights = (folder / name / "out/model.safetensors").read_bytes()
        return {key: value for key, value in first.items() if isinstance(value, dict)}, weights

    (one, _), (three, watched), (none, unwatched) = train("1", 1, "all"), train("3", 3, "all"), train("0", 3, "false")
    tally.expect(watched == unwatched and not none, "watching does not change the weights")
    lines = (FIXTURES / "llama/train.jsonl").read_text().splitlines()
    reference = torch_histograms([json.loads(line)["text"] for line in lines[:6]])
    tally.expect(set(one) == set(three) == set(reference), f"the {len(reference)} histograms have PyTorch's names")
    # Sums taken in another order differ in their last bits, which can carry an element over a bin's edge.
    for name, a, b in [
        ("1 rank and 3", one, three),
        ("1 rank and PyTorch", one, reference),
        ("3 and PyTorch", three, reference),
    ]:
        edges, moved = distance(a, b)
        tally.expect(edges < 1e-5 and moved <= 2, f"{name} agree: edges within {edges:.1e}, {moved:.0f} elements moved")


def main() -> None:
    hf.logging.disable_progress_bar()
    run_parts({check.__name__: check for check in [offline_and_tensorboard, beside_trl, histograms]})


if __name__ == "__main__":
    main()
