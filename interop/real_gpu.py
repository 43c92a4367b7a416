"""Checks shardtune on a real GPU, and times it beside PyTorch, with no network.

    real_gpu.py BINARY [--only PART...] [--report DIR] [--device cpu]

It needs a Python with PyTorch and transformers, and the rest of this folder. It makes its own models. Each part runs
alone, ends within eight minutes, and carries on past failures. DIR gets report.txt, results.json and a full log of
each part as it goes. `--device cpu` tries the script itself, on small shapes.
"""

import argparse
import sys
from pathlib import Path

import torch
import transformers as hf

from gpu.real import first_step, preferences, timings, tiny_cases
from gpu.real.check import Check
from support.harness import scratch


def doctor(check: Check) -> None:
    command = [check.binary, "doctor", "--device", check.device, "--num_processes", "2"]
    printed, status = check.run_to_end(command)
    for line in printed.splitlines():
        check.say(line)
    check.failures += max(printed.count("FAIL  "), status != 0)


def parity(check: Check) -> None:
    with tiny_cases.being_made(check) as cases:
        first_step.run_all(check)
        preferences.run_all(check)
        tiny_cases.run_all(check, cases)


PARTS = {
    "doctor": doctor,
    "timings": timings.ours,
    "profile": timings.profile,
    "parity": parity,
    "pytorch": timings.pytorch,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", nargs="+", action="extend", choices=PARTS, help="default: all, in this order")
    parser.add_argument("--report", type=Path, default=Path("gpu-report"), metavar="DIR")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=8, help="what a part has not run by then counts as failed")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --device cpu tries the script without one")
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with scratch() as folder:
        check = Check(args.binary, args.device, args.report, folder)
        for name, part in PARTS.items():
            if name in (args.only or PARTS):
                with check.part(name, 60 * args.minutes):
                    part(check)
    return int(check.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
