"""What a TRL script can ask of its trainer, and that cannot be honoured because no Python runs inside a step."""

from __future__ import annotations

import os

from ._errors import UsageError

ROWS = "Use assistant_only_loss or completion_only_loss, or give rows of input_ids and labels"
LOSS = "Choose among the losses of loss_type"
METRICS = "Evaluation keeps sums and no logits; use sample_prompts, or load the model after training"
OPTIMIZER = "Use optim and lr_scheduler_type"
CALLBACK = "Use a callback"

# A trainer may get these as arguments, as attributes, or as the methods of a subclass.
REMEDIES = {
    "data_collator": ROWS,
    "get_train_dataloader": ROWS,
    "get_eval_dataloader": ROWS,
    "_get_train_sampler": "Use train_sampling_strategy",
    "_prepare_dataset": ROWS,
    "_prepare_inputs": ROWS,
    "tokenize_row": ROWS,
    "compute_loss_func": LOSS,
    "compute_loss": LOSS,
    "_compute_loss": LOSS,
    "dpo_loss": LOSS,
    "kto_loss": LOSS,
    "concatenated_forward": LOSS,
    "get_batch_loss_metrics": LOSS,
    "training_step": LOSS,
    "compute_metrics": METRICS,
    "preprocess_logits_for_metrics": METRICS,
    "prediction_step": METRICS,
    "evaluation_loop": METRICS,
    "optimizer": OPTIMIZER,
    "lr_scheduler": OPTIMIZER,
    "optimizer_cls_and_kwargs": OPTIMIZER,
    "create_optimizer": OPTIMIZER,
    "create_scheduler": OPTIMIZER,
    "create_optimizer_and_scheduler": OPTIMIZER,
    "get_decay_parameter_names": OPTIMIZER,
    "log": CALLBACK,
    "_save": CALLBACK,
    "_save_checkpoint": CALLBACK,
}


def check(trainer: object) -> None:
    for name, remedy in REMEDIES.items():
        if getattr(trainer, name, None) is not None:
            raise UsageError(f"a custom {name} cannot be honoured, since no Python runs inside a step. {remedy}")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "WORLD_SIZE is set, as under torchrun or accelerate launch, but the trainer starts its own ranks. "
            "Run the script with plain python, and set num_processes in its config"
        )
