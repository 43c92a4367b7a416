"""Each config field that changes the mathematics, RoPE scaling included, trains as it does in transformers.

python -m checks.variants [VARIANT...]
"""

from functools import partial

import torch
import transformers as hf

from reference.check_case import Case
from reference.families import VARIANTS
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from support.harness import Tally, named_parts, run_seed, sample, scratch, sft


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    seed = run_seed()
    tally = Tally()
    for name in named_parts(VARIANTS, sample(VARIANTS, 7, "variants")):
        with scratch() as folder, tally.attempt(name):
            make = partial(make_case, name, odd=True, out=folder / "case")
            redraw_until_clear(make, seed + list(VARIANTS).index(name))
            case = Case(folder / "case")
            sft(num_processes=2, output_dir=folder / "out", **case.flags(2))
            worst = case.compare(folder / "out", bf16=False)[-1]
            tally.expect(worst.ratio <= 1, f"{name:32} {worst.details()}")
    tally.exit()


if __name__ == "__main__":
    main()
