"""A full-size OPT-350m trains on eight ranks at the default batch size within 24 GB, and its export loads.

cargo xtask full-size
"""

import json
import math
import sys
from pathlib import Path

import torch
import transformers as hf

from reference.check_case import load, logged_steps
from support.harness import INTEROP, Tally, run, scratch, sft_command

LIMIT_MB = 24 * 10**9 >> 20


def main() -> None:
    hf.logging.disable_progress_bar()
    workloads = Path(sys.argv[1])
    tally = Tally()
    source = workloads / "opt-350m"
    with scratch() as out:
        command = sft_command(num_processes=8, model_name_or_path=source, dataset_name=workloads / "ragged.jsonl",
                              output_dir=out, max_steps=2, logging_steps=1, save_strategy="no")  # fmt: skip
        printed = run([sys.executable, str(INTEROP / "bench/peak_memory.py"), *command], timeout=3600)
        print(printed)
        peak = json.loads(printed.splitlines()[-1])["peak_mb"]
        tally.expect(peak <= LIMIT_MB, f"all processes together took at most {peak} MiB (limit {LIMIT_MB})")
        losses = [entry["loss"] for entry in logged_steps(out)]
        tally.expect(len(losses) == 2 and all(map(math.isfinite, losses)), f"two steps, with losses {losses}")

        before, after = (dict(load(folder, torch.float32).named_parameters()) for folder in (source, out))
        moves = [(after[name] - before[name]).abs().max().item() for name in before if name.endswith("weight")]
        # AdamW moves a weight by about the learning rate at most: 2e-5, then 1e-5.
        tally.expect(all(0 < move < 4e-5 for move in moves), f"the export loads; weights moved by {max(moves):.1e}")
    tally.exit()


if __name__ == "__main__":
    main()
