"""A checkpoint loads in transformers and holds PyTorch's own AdamW state; TRL's checkpoints start a run.

Every family's checkpoint loads whole too, and resumes on other ranks to the end that its parity case expects.
"""

import json
import subprocess
import zlib
from pathlib import Path

import datasets
import torch
import transformers as hf
import trl
from safetensors.torch import load_file

from reference.check_case import Case, load
from reference.families import FAMILIES
from support.harness import FIXTURES, Tally, read_log, sample, scratch, sft, sft_command

CASE = FIXTURES / "llama"
# One step holds all 24 rows, so their order cannot matter.
FLAGS = {"max_length": 48, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "bf16": False, "logging_steps": 1}


def train_with_trl(output: Path) -> None:
    rows = [json.loads(line) for line in (CASE / "train.jsonl").read_text().splitlines()]
    config = trl.SFTConfig(str(output), per_device_train_batch_size=24, use_cpu=True, disable_tqdm=True, **FLAGS)
    model = hf.AutoModelForCausalLM.from_pretrained(CASE / "model", dtype=torch.float32)
    trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows)).train()


def relative_error(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    a, b = (torch.cat([tensor.flatten() for tensor in side]) for side in (ours, theirs))
    return float((a - b).norm() / b.norm())


def compare(ours: Path, theirs: Path, tally: Tally) -> None:
    model, loading = hf.AutoModelForCausalLM.from_pretrained(ours, output_loading_info=True)
    tally.expect(not any(loading.values()) and model.dtype == torch.float32, f"it loads whole, in fp32: {loading}")
    ids = [hf.AutoTokenizer.from_pretrained(folder)("a stone")["input_ids"] for folder in (ours, theirs)]
    tally.expect(ids[0] == ids[1], "... with its tokenizer")
    state = hf.TrainerState.load_from_json(str(ours / "trainer_state.json"))
    tally.expect((state.global_step, len(state.log_history)) == (2, 2), "... and TrainerState reads its log")

    listed = json.loads((ours / "checksums.json").read_text())
    contents = {path.name: path.read_bytes() for path in ours.iterdir() if path.name != "checksums.json"}
    found = {name: {"bytes": len(data), "crc32": zlib.crc32(data)} for name, data in contents.items()}
    tally.expect(listed == found, f"the checksums of its {len(found)} files are zlib's")

    # The trainer's first group holds the matrices, which decay.
    names = [name for name, _ in sorted(model.named_parameters(), key=lambda named: named[1].dim() == 1)]
    optimizer = torch.load(theirs / "optimizer.pt")["state"]
    wanted = {stem: [optimizer[i][stem] for i in range(len(names))] for stem in ("exp_avg", "exp_avg_sq")}
    wanted["model"] = [load_file(theirs / "model.safetensors")[name] for name in names]
    for stem, tensors in wanted.items():
        error = relative_error([load_file(ours / f"{stem}.safetensors")[name] for name in names], tensors)
        tally.expect(error < 1e-4, f"{stem} is TRL's to within {error:.1e}")


def check_family(family: str, folder: Path, tally: Tally) -> None:
    case, checkpoint = Case(FIXTURES / family), folder / "first/checkpoint-4"
    sft(num_processes=3, output_dir=folder / "first", save_steps=4, **case.flags(3))
    load(checkpoint)
    sft(num_processes=2, output_dir=folder / "resumed", resume_from_checkpoint=checkpoint, **case.flags(2))
    worst = case.compare(folder / "resumed", bf16=False)[-1]
    tally.expect(worst.ratio <= 1, f"{family:16} resumes: {worst.details()}")


def main() -> None:
    hf.logging.disable_progress_bar()
    tally = Tally()
    for family in sample(FAMILIES, 3, "families"):
        with scratch() as folder, tally.attempt(family):
            check_family(family, folder, tally)
    with scratch() as folder, tally.attempt("checkpoints"):
        flags = FLAGS | {"dataset_name": CASE / "train.jsonl", "num_processes": 3, "per_device_train_batch_size": 8}
        sft(**flags, model_name_or_path=CASE / "model", output_dir=folder / "ours", dtype="bfloat16")
        train_with_trl(folder / "trl")
        theirs = folder / "trl/checkpoint-2"
        compare(folder / "ours/checkpoint-2", theirs, tally)

        flags |= {"model_name_or_path": theirs, "output_dir": folder / "next"}
        refusal = subprocess.run(sft_command(**flags, resume_from_checkpoint=theirs), capture_output=True, text=True)
        says_how = "checkpoint of TRL" in refusal.stderr and "--model_name_or_path" in refusal.stderr
        tally.expect(refusal.returncode == 1 and says_how, "resuming from TRL's checkpoint says what to do instead")
        sft(**flags)
        first, third = (read_log(folder / run)[entry]["loss"] for run, entry in (("next", 0), ("trl/checkpoint-4", 2)))
        tally.expect(abs(first - third) < 1e-4, f"a run from it starts at TRL's next loss: {first} and {third}")
    tally.exit()


if __name__ == "__main__":
    main()
