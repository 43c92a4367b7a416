"""What shardtune reports is what TRL reports, and W&B's and TensorBoard's own readers take its files."""

import base64
import hashlib
import html
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from standins.wandb.rig import BackgroundJob, StandIn, tiny_flags
from standins.wandb.validation import Json
from support.harness import BINARY, FIXTURES, Tally, events, run, run_parts, sft_command, write_rows

# Logs each list of rows in a file as a table, with W&B's own client.
LOG_TABLES = """import json, sys, wandb
with wandb.init(project="huggingface", id="twin") as run:
    for rows in json.load(open(sys.argv[1])):
        run.log({"samples": wandb.Table(columns=["step", "prompt", "completion", "ending"], data=rows)})"""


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
    board = EventAccumulator(str(logs), {"scalars": 0}).Reload()
    read = [(scalar.step, scalar.value) for scalar in board.Scalars("train/loss")]
    tally.expect(read == [(step, float(np.float32(x))) for step, x in losses(job)], "TensorBoard reads the same losses")
    settings = json.loads(board.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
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


def resolve_table(value: Json, found: Json, artifacts: list[Json]) -> Json:
    """Returns all that a table's value points to, without what is random or depends on how its JSON is spelled."""
    value = dict(value)
    path, sha256, size = value.pop("path"), value.pop("sha256"), value.pop("size")
    media = found["files"][path]
    client_id, name = value.pop("artifact_path").removeprefix("wandb-client-artifact://").split("/")
    latest = value.pop("_latest_artifact_path")
    (artifact,) = [artifact for artifact in artifacts if client_id in artifact["client_ids"]]
    manifest = json.loads(artifact["manifest"]["text"])
    entries = manifest.pop("contents")
    return {
        "value": value,
        "is consistent": [
            bool(re.fullmatch(rf"media/table/samples_\d+_{sha256[:20]}\.table\.json", path)),
            (sha256, size) == (hashlib.sha256(media["text"].encode()).hexdigest(), media["size"]),
            path in found["uploaded"],
            bool(re.fullmatch("[a-z0-9]{128}", client_id)),
            latest in [f"wandb-client-artifact://{id}:latest/{name}" for id in artifact["sequence_client_ids"]],
        ],
        "media": json.loads(media["text"]),
        "artifact": {key: artifact[key] for key in ["collection", "type", "run", "state", "metadata"]},
        "manifest": manifest,
        "entries": {name: set(entry) - {"local_path", "skip_cache"} for name, entry in entries.items()},
        "file": json.loads(artifact["files"][name]["text"]),
    }


def tables(server: StandIn) -> list[Json]:
    """Returns the table of each history row that has one, and then the summary's."""
    found, artifacts = server.only_run(), server.state()["artifacts"]
    rows = [row for row in [*found["history"], found["summary"]] if "samples" in row]
    return [resolve_table(row["samples"], found, artifacts) for row in rows]


def compare_samples(folder: Path, tally: Tally, online: StandIn, offline: StandIn) -> None:
    """Each server's folder holds the output of the same job, which was resumed once."""
    theirs, late = StandIn(folder / "theirs"), StandIn(folder / "late")
    output = folder / "online/out"
    generated = [
        [[event["step"], sample["prompt"], sample["text"], sample["ending"]] for sample in event["samples"]]
        for event in events(output, "samples")
    ]
    (folder / "rows.json").write_text(json.dumps(generated))
    run([sys.executable, "-c", LOG_TABLES, str(folder / "rows.json")], theirs.env, folder / "theirs")
    expected = tables(theirs)
    steps = [table["media"]["data"][0][0] for table in expected]
    is_sound = steps == [2, 4, 6, 6] and all(all(table["is consistent"]) for table in expected)
    tally.expect(is_sound, f"W&B's own client logs the journal's samples, of steps {steps[:-1]}")

    for attempt in sorted((folder / "offline/wandb").glob("offline-run-*")):
        run([sys.executable, "-m", "wandb", "sync", str(attempt)], offline.env, folder / "offline")
    late.sync(output)
    numbering = [(i, log["step"], "eval_loss" in log["metrics"]) for i, log in enumerate(events(output, "log"))]
    for name, server in [("online", online), ("wandb sync", offline), ("shardtune sync", late)]:
        ours = tables(server)
        differing = {key for a, b in zip(ours, expected, strict=False) for key in a if a[key] != b[key]}
        tally.expect(ours == expected, f"{name}: the tables are the client's; differing: {sorted(differing)}")
        aliases = [[artifact["aliases"] for artifact in x.state()["artifacts"]] for x in (server, theirs)]
        tally.expect(aliases[0] == aliases[1], f"... with the same versions: {aliases[0]}")
        rows = [(row["_step"], row["train/global_step"], "samples" in row) for row in server.only_run()["history"]]
        tally.expect(rows == numbering, "... in the evaluations' own rows")

    shown = []
    for logs in sorted((output / "runs").glob("*/events.out.*"), key=lambda path: int(path.suffix[1:])):
        texts = EventAccumulator(str(logs), {"tensors": 0}).Reload().Tensors("samples/2/text_summary")
        shown += [(text.step, markdown_to_safe_html(text.tensor_proto.string_val[0])) for text in texts]
    is_text = all("<img" not in page and generated[0][1][1] in html.unescape(page) for _, page in shown)
    tally.expect([step for step, _ in shown] == [2, 4, 6] and is_text, "TensorBoard shows a prompt's markup as text")


def samples(folder: Path, tally: Tally) -> None:
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": "The café"}, {"prompt": "```\n<img src=x> ![](x)"}])
    flags = tiny_flags(test_split_size=2, eval_strategy="steps", eval_steps=2, save_steps=2, logging_steps=2)
    flags |= {"sample_prompts": prompts, "sample_max_new_tokens": 4, "report_to": "wandb,tensorboard"}
    servers = {mode: StandIn(folder / mode) for mode in ["online", "offline"]}
    for mode, server in servers.items():
        env = server.env | {"WANDB_MODE": mode, "WANDB_RUN_ID": "twin"}
        run(sft_command(**flags, output_dir="out", max_steps=4), env, folder / mode)
        run(sft_command(**flags, output_dir="out", max_steps=6, resume_from_checkpoint=True), env, folder / mode)
    compare_samples(folder, tally, servers["online"], servers["offline"])


def main() -> None:
    hf.logging.disable_progress_bar()
    run_parts({check.__name__: check for check in [offline_and_tensorboard, beside_trl, histograms, samples]})


if __name__ == "__main__":
    main()
