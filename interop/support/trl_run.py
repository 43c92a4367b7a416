"""One process of TRL's SFTTrainer on the CPU, for the checks that follow its loss curve."""

from typing import Any

import transformers as hf
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from support.harness import scratch


def train_with_trl(model: Any, tokenizer: Any, texts: list[str], flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Trains `model` in place, and returns the entries of the log that hold a training loss."""
    with scratch() as out:
        quiet = dict(use_cpu=True, activation_checkpointing=False, disable_tqdm=True, save_strategy="no")
        rows = Dataset.from_dict({"text": texts})
        trainer = SFTTrainer(model, SFTConfig(out, **quiet | flags), train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]
