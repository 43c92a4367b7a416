"""Measures the tokens a second that `shardtune generate` makes of one prompt and of sixteen, in turns.

The speed is the one that the command reports, which covers the prompts but not the loading. Each turn runs another
prompt alone, and fails if its greedy text in fp32 is not the one that it gets in the batch.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from support.harness import BINARY, RunFailed

MODEL = "smollm2-135m"
# The model goes on for long after each of these, so the batch stays full.
PROMPTS = [
    "Once upon a time, in a village by the sea,",
    "The history of the printing press begins",
    "To bake a loaf of bread, first",
    "Photosynthesis is the process by which",
    "The lighthouse keeper climbed the stairs and",
    "There are three reasons to learn a second language. First,",
    "In the autumn, the forests of the north",
    "A binary search works by",
    "When the train finally arrived,",
    "The Roman Empire was",
    "Climbing a high mountain takes more than strength, because",
    "Bees are important because",
    "She opened the letter, and",
    "The water cycle has several stages:",
    "Jazz began in",
    "Long before there were telescopes, sailors and farmers",
]


def generate(model: Path, prompts: Sequence[str], flags: Sequence[str]) -> tuple[float, list[list[int]]]:
    """Returns the tokens a second, and each prompt's new tokens."""
    command = [BINARY, "generate", str(model), "--raw", "--json", *flags]
    command += [word for prompt in prompts for word in ("--prompt", prompt)]
    done = subprocess.run(command, capture_output=True, text=True)
    speed = re.search(r"([\d.]+) tokens a second", done.stderr)
    if done.returncode != 0 or speed is None:
        raise RunFailed(f"shardtune generate exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return float(speed[1]), [json.loads(line)["tokens"] for line in done.stdout.splitlines()]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path, help=f"the folder that holds {MODEL}")
    parser.add_argument("--turns", type=int, default=3, choices=range(1, len(PROMPTS) + 1), metavar="N")
    parser.add_argument("--max_new_tokens", type=int, default=32)
    options = parser.parse_args()
    model, limit = options.workloads / MODEL, ["--max_new_tokens", str(options.max_new_tokens)]
    print(f"Tokens a second of {MODEL}: the median of {options.turns} turns, with their range", flush=True)
    for dtype, flags in (("fp32", limit), ("bf16", [*limit, "--bf16"])):
        alone, batched = [], []
        for turn in range(options.turns):
            index = turn * len(PROMPTS) // options.turns
            speed, (wanted,) = generate(model, [PROMPTS[index]], flags)
            alone.append(speed)
            speed, answers = generate(model, PROMPTS, flags)
            batched.append(speed)
            if dtype == "fp32" and answers[index] != wanted:
                sys.exit(f"{PROMPTS[index]!r} goes on with {wanted} alone, and with {answers[index]} in the batch")
        ratios = [many / one for many, one in zip(batched, alone, strict=True)]
        speeds = f"1 prompt {spread(alone)}, {len(PROMPTS)} prompts {spread(batched)}"
        print(f"{dtype}: {speeds}, ratio {spread(ratios)}", flush=True)
    print("Greedy text in fp32 was the same batched and alone.")


if __name__ == "__main__":
    main()
