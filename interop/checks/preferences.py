"""Three ranks of `dpo` and `kto` log what one process of TRL does in fp32: the same metrics, each within 1e-4.

    python -m checks.preferences [dpo] [kto] [formats] [batching] [evaluation] [adapters] [experts] [families]

TRL takes a step as one batch, since what it works out over a device's batch is defined here over the step.
"""

import itertools
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers as hf

from reference.check_case import load
from reference.families import FAMILIES
from reference.lora_case import with_random_adapter
from reference.preference_case import BOUND, ROWS_PER_STEP, Log, PreferenceCase, largest_difference
from reference.quantizing import load_quantized, scheme_flags
from reference.redrawing import redraw_until_clear
from support.harness import Tally, read_log, run_parts, run_seed, sample, scratch, train
from support.pairs import PAIRED, UNPAIRED, Format, for_trl, labelled_strings, strings
from support.trl_run import trl_log

RANKS = 3
# A loss must move by this much in a run, and differ by this much from another setting's.
VISIBLE = 10 * BOUND

PLAIN_LOSSES = (
    "sigmoid hinge ipo nca_pair bco_pair sppo_hard aot aot_unpaired apo_zero apo_down sft sigmoid_norm".split()
)
SMOOTHED_LOSSES = "exo_pair robust udpo aot aot_unpaired".split()
DPO_LOSSES: list[dict[str, Any]] = [
    *(dict(loss_type=[name]) for name in PLAIN_LOSSES),
    *(dict(loss_type=[name], label_smoothing=0.2) for name in SMOOTHED_LOSSES),
    # At the default beta and tau, DiscoPOP is so steep in a margin that it magnifies its rounding.
    dict(loss_type=["discopop"], beta=0.02),
]
DPO_SETTINGS: list[dict[str, Any]] = [
    dict(loss_type=["sigmoid", "bco_pair", "sft"], loss_weights=[0.8, 0.2, 1.5]),
    dict(beta=0.4),
    # At this beta the hinge is flat for some pairs.
    dict(loss_type=["hinge"], beta=0.6),
    dict(loss_type=["discopop"], discopop_tau=0.5),
    dict(f_divergence_type="js_divergence"),
    # The other two divergences are exponential in the log-ratios, whose rounding they would magnify at a higher rate.
    dict(learning_rate=5e-5),
    dict(f_divergence_type="forward_kl", learning_rate=5e-5),
    dict(f_divergence_type="alpha_divergence", f_alpha_divergence_coef=2.2, learning_rate=5e-5),
    dict(f_divergence_type="js_divergence", loss_type=["ipo", "sigmoid_norm"]),
    dict(ld_alpha=0.3),
    dict(ld_alpha=0.0, loss_type=["aot", "ipo", "sft"]),
    dict(use_weighting=True),
    dict(use_weighting=True, loss_type=["sigmoid", "sft"], ld_alpha=0.5),
    # Some prompts fill these lengths alone. IPO divides by the number of an answer's tokens that are left.
    dict(max_length=14, loss_type=["sigmoid", "ipo"]),
    # Where no prompt is left, TRL's IPO also counts the first token, which it does not score.
    dict(max_length=14, loss_type=["sigmoid", "sft"], ld_alpha=0.5, truncation_mode="keep_end"),
]
KTO_SETTINGS: list[dict[str, Any]] = [
    dict(),
    dict(loss_type="apo_zero_unpaired"),
    dict(beta=0.4),
    dict(desirable_weight=0.7, undesirable_weight=1.6),
    dict(loss_type="apo_zero_unpaired", undesirable_weight=1.6, train_sampling_strategy="random"),
    dict(max_length=14),
]


@dataclass(frozen=True)
class Job:
    command: str
    flags: dict[str, Any] = field(default_factory=dict)
    # The flags that TRL does not get.
    ours: dict[str, Any] = field(default_factory=dict)
    # By default the rows are strings.
    form: Format | None = None
    eval_rows: int = ROWS_PER_STEP
    # The fields of the LoraConfig of an adapter to continue, and the quantisation of its base.
    adapter: dict[str, Any] | None = None
    scheme: str | None = None
    # A pattern for the metrics that have another definition in TRL.
    left_out: str = ""

    def __str__(self) -> str:
        settings = self.flags | self.ours | (self.adapter or {})
        words = [self.command, self.form and self.form.__name__, self.scheme]
        words += [f"{self.eval_rows} held-out rows"] * (self.eval_rows != ROWS_PER_STEP)
        return ", ".join([*filter(None, words), *(f"{name} {value}" for name, value in settings.items())])

    @property
    def rows_as(self) -> Format:
        return self.form or (labelled_strings if self.command == "kto" else strings)


def run_trl(case: PreferenceCase, job: Job) -> Log:
    """Also saves the adapter that both trainers start from."""
    model = load_quantized(case.model, job.scheme) if job.scheme else load(case.model, torch.float32)
    # With an adapter, TRL keeps a copy of it as the reference.
    reference = load(case.model, torch.float32) if job.adapter is None else None
    if job.adapter is not None:
        torch.manual_seed(case.seed)
        model = with_random_adapter(model, case.folder / "start", **job.adapter)
    batch = dict(per_device_train_batch_size=ROWS_PER_STEP, per_device_eval_batch_size=ROWS_PER_STEP)
    flags = case.shared_flags() | batch | dict(pad_to_multiple_of=None) | job.flags
    rows, eval_rows = case.rows(job.command, for_trl(job.rows_as), job.eval_rows)
    tokenizer = hf.AutoTokenizer.from_pretrained(case.model)
    return trl_log(job.command, model, tokenizer, rows, flags, eval_rows, ref_model=reference)


def run_shardtune(case: PreferenceCase, job: Job) -> Log:
    flags = case.flags(job.command, RANKS, case.rows(job.command, job.rows_as, job.eval_rows)) | job.flags | job.ours
    flags |= {} if job.adapter is None else dict(adapter_name_or_path=case.folder / "start")
    flags |= scheme_flags(job.scheme) if job.scheme else {}
    with scratch() as output:
        train(job.command, output_dir=output, **flags)
        return read_log(output)


def series(log: Log, key: str) -> list[float]:
    return [entry[key] for entry in log if key in entry]


def expect_followed(case: PreferenceCase, job: Job, theirs: Log, tally: Tally, name: str = "") -> None:
    name = f"{name}{job}"
    losses = series(theirs, "loss")
    moved = max(losses) - min(losses)
    tally.expect(moved >= VISIBLE, f"{name}: the loss moves by only {moved:.1e}", quiet=True)
    with tally.attempt(name):
        worst = largest_difference(run_shardtune(case, job), theirs, job.left_out)
        tally.expect(worst.error <= BOUND, f"{name}: {worst}")


def follow(case: PreferenceCase, job: Job, tally: Tally) -> Log:
    """Returns TRL's log."""
    theirs = run_trl(case, job)
    expect_followed(case, job, theirs, tally)
    return theirs


def follow_distinct(case: PreferenceCase, jobs: list[Job], tally: Tally) -> None:
    """No two jobs may have the same losses, or else a flag that is ignored could pass."""
    curves = {str(job): series(follow(case, job, tally), "loss") for job in jobs}
    gap, first, second = min(
        (max(abs(x - y) for x, y in zip(curves[a], curves[b], strict=False)), a, b)
        for a, b in itertools.combinations(curves, 2)
    )
    tally.expect(gap >= VISIBLE, f"the nearest of {len(curves)} curves are {gap:.1e} apart: {first}; {second}")


def dpo(folder: Path, tally: Tally) -> None:
    chosen = sample(DPO_LOSSES, 6, "losses of DPO") + sample(DPO_SETTINGS, 5, "settings of DPO")
    jobs = [Job("dpo", flags) for flags in chosen]
    follow_distinct(PreferenceCase("llama", run_seed(), folder), jobs, tally)


def kto(folder: Path, tally: Tally) -> None:
    case = PreferenceCase("llama", run_seed(), folder)
    follow_distinct(case, [Job("kto", flags) for flags in KTO_SETTINGS], tally)
    for label, absent in ((True, "rewards/rejected"), (False, "rewards/chosen")):
        case.pairs = [replace(pair, label=label == (index > 0)) for index, pair in enumerate(case.pairs)]
        log = follow(case, Job("kto", dict(desirable_weight=1.3)), tally)
        steps = len(series(log, "loss")) - len(series(log, absent))
        tally.expect(steps > 0, f"{steps} steps hold only the label {label}")
        # The KL term is clamped at zero, and rises only while the model learns to like most answers.
        if label:
            kl = max(series(log, "kl"))
            tally.expect(kl >= 100 * VISIBLE, f"the KL term reaches {kl:.2f}")


def formats(folder: Path, tally: Tally) -> None:
    case = PreferenceCase("qwen2", run_seed(), folder)
    for command, forms in (("dpo", PAIRED), ("kto", UNPAIRED + PAIRED)):
        logs: dict[Format, Log] = {}
        for form in sample(forms, 3, f"formats for {command}"):
            job = Job(command, form=form)
            if for_trl(form) not in logs:
                logs[for_trl(form)] = run_trl(case, job)
            expect_followed(case, job, logs[for_trl(form)], tally)


def batching(folder: Path, tally: Tally) -> None:
    """Splitting a step changes none of the losses that depend on all of its rows."""
    case = PreferenceCase("llama", run_seed(), folder)
    for job in (Job("dpo", dict(loss_type=["aot", "aot_unpaired", "sft"])), Job("kto")):
        theirs = run_trl(case, job)
        small = dict(micro_batch_tokens=case.max_length, activation_checkpointing=True)
        expect_followed(case, replace(job, ours=small), theirs, tally)
        # As in TRL, the epoch counts batches, so it depends on their size where the last step is short.
        accumulated = dict(per_device_train_batch_size=1, gradient_accumulation_steps=ROWS_PER_STEP // RANKS)
        expect_followed(case, replace(job, ours=accumulated, left_out="epoch"), theirs, tally)


def evaluation(folder: Path, tally: Tally) -> None:
    """Over several batches TRL logs means of their means, which are the set's only where the batches weigh alike."""
    case = PreferenceCase("llama", run_seed(), folder)
    by_token = "eval_(entropy|mean_token_accuracy|logits/.*)"
    for job in (
        Job("dpo", dict(loss_type=["aot", "sft"]), eval_rows=2 * ROWS_PER_STEP, left_out=by_token),
        # Each batch has as many desirable rows as the other.
        Job("kto", eval_rows=2 * ROWS_PER_STEP, left_out=by_token),
        Job("dpo", dict(loss_type=["aot", "sft"]), eval_rows=ROWS_PER_STEP + 5, left_out="eval_(?!loss|num_tokens).*"),
        Job("kto", eval_rows=ROWS_PER_STEP + 5, left_out="eval_(?!loss|num_tokens).*"),
    ):
        follow(case, job, tally)


def adapters(folder: Path, tally: Tally) -> None:
    """The adapters have dropout, which both commands turn off by default."""
    case = PreferenceCase("qwen2", run_seed(), folder)
    lora = dict(target_modules="all-linear", lora_dropout=0.3)
    for command in ("dpo", "kto"):
        follow(case, Job(command, adapter=lora), tally)
        follow(case, Job(command, adapter=lora, scheme="nf4"), tally)
    follow(case, Job("dpo", adapter=lora | dict(use_dora=True)), tally)


def follow_family(family: str, job: Job, folder: Path, tally: Tally) -> Log:
    """Returns TRL's log of a case in which no token comes near a kink or a tie."""

    def draw(seed: int) -> tuple[PreferenceCase, Log]:
        case = PreferenceCase(family, seed, folder / f"{family}-{job.command}-{seed}")
        return case, run_trl(case, job)

    case, theirs = redraw_until_clear(draw, run_seed() + list(FAMILIES).index(family))
    expect_followed(case, job, theirs, tally, f"{family}, ")
    return theirs


def experts(folder: Path, tally: Tally) -> None:
    for command in ("dpo", "kto"):
        aux_loss = min(series(follow_family("qwen3_moe", Job(command), folder, tally), "aux_loss"))
        tally.expect(aux_loss >= 1, f"{command}: the auxiliary loss is only {aux_loss}", quiet=True)


def families(folder: Path, tally: Tally) -> None:
    for family in sample(FAMILIES, 3, "families against TRL's DPO"):
        with tally.attempt(family):
            follow_family(family, Job("dpo"), folder, tally)


PARTS: dict[str, Callable[[Path, Tally], None]] = {
    part.__name__: part for part in (dpo, kto, formats, batching, evaluation, adapters, experts, families)
}


def main() -> None:
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    logging.getLogger("trl").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    run_parts(PARTS)


if __name__ == "__main__":
    main()
