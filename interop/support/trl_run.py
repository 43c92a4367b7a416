"""One process of a TRL trainer on the CPU, for the checks that follow its loss curve."""

from typing import Any

import transformers as hf
import trl
from datasets import Dataset

from support.harness import scratch

Rows = list[dict[str, Any]]


def trl_log(
    command: str,
    model: Any,
    tokenizer: Any,
    rows: Rows,
    flags: dict[str, Any],
    eval_rows: Rows | None = None,
    **more: Any,
) -> list[dict[str, Any]]:
    """Trains `model` in place as sft, dpo or kto would, and returns the log. `more` goes to the trainer."""
    config_class, trainer_class = (getattr(trl, command.upper() + kind) for kind in ("Config", "Trainer"))
    with scratch() as out:
        quiet = dict(use_cpu=True, activation_checkpointing=False, disable_tqdm=True, save_strategy="no")
        data = dict(train_dataset=Dataset.from_list(rows), eval_dataset=eval_rows and Dataset.from_list(eval_rows))
        trainer = trainer_class(
            model, args=config_class(out, **quiet | flags), processing_class=tokenizer, **data, **more
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return list(trainer.state.log_history)


def train_with_trl(model: Any, tokenizer: Any, texts: list[str], flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Runs SFT on `model` in place, and returns the entries of the log that hold a training loss."""
    log = trl_log("sft", model, tokenizer, [{"text": text} for text in texts], flags)
    return [entry for entry in log if "loss" in entry]
