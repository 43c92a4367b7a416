"""Each config field that changes the mathematics, rotary scaling included, trains as it does in transformers.

variants.py [VARIANT...]
"""

import sys
from functools import partial

import torch
import transformers as hf

from reference.check_case import Case
from reference.make_case import VARIANTS, clear_of_kinks, make_case
from support.harness import Tally, fresh_seed, scratch, sft


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    seed, tally = fresh_seed(), Tally()
    for name in sys.argv[1:] or VARIANTS:
        with scratch() as folder, tally.attempt(name):
            make = partial(make_case, name, odd=True, out=folder / "case")
            expected = clear_of_kinks(make, seed + list(VARIANTS).index(name))
            flags = expected["flags"] | expected["batch_flags"][2]
            inputs = dict(model_name_or_path=folder / "case" / "model", dataset_name=folder / "case" / "train.jsonl")
            sft(num_processes=2, output_dir=folder / "out", **inputs, **flags)
            worst = Case(folder / "case").judge(folder / "out", bf16=False)[-1]
            tally.expect(worst.share <= 1, f"{name:24} {str(worst)[5:]}")
    tally.exit()


if __name__ == "__main__":
    main()
