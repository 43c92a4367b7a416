"""The three trainers. Their arguments are TRL's, in TRL's order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from . import _loaded_model
from ._datasets import Formatter, is_path
from ._errors import UsageError
from ._flags import DPOConfig, KTOConfig, SFTConfig
from ._trainer import Trainer


class SFTTrainer(Trainer):
    """Fine-tunes a model, as `shardtune sft` does."""

    _method, _config_class = "sft", SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: None = None,
        compute_metrics: None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[None, None] = (None, None),
        optimizer_cls_and_kwargs: None = None,
        preprocess_logits_for_metrics: None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Formatter | None = None,
    ) -> None:
        self.formatting_func = formatting_func
        self.data_collator, self.compute_loss_func, self.compute_metrics = (
            data_collator,
            compute_loss_func,
            compute_metrics,
        )
        self.optimizer, self.lr_scheduler = optimizers
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        super().__init__(
            model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config
        )


class PreferenceTrainer(Trainer):
    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: DPOConfig | KTOConfig | Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[None, None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        self.data_collator, self.compute_metrics = data_collator, compute_metrics
        self.optimizer, self.lr_scheduler = optimizers
        super().__init__(
            model, args, train_dataset, eval_dataset, processing_class, callbacks, quantization_config, peft_config
        )
        self.ref_model = ref_model
        self._check_start()

    def _check_start(self) -> None:
        if self.ref_model is not None and not _is_same_model(self.model, self.ref_model):
            raise UsageError(
                "ref_model cannot be honoured unless it is a copy of model: the reference is always the model as it "
                "starts. Leave it out"
            )


def _is_same_model(model: Any, other: Any) -> bool:
    if is_path(model) and is_path(other):
        return os.fsdecode(model) == os.fsdecode(other)
    return _loaded_model.are_equal(model, other)


class DPOTrainer(PreferenceTrainer):
    """Tunes a model on pairs of a chosen and a rejected answer, as `shardtune dpo` does."""

    _method, _config_class = "dpo", DPOConfig


class KTOTrainer(PreferenceTrainer):
    """Tunes a model on answers that are each labelled desirable or not, as `shardtune kto` does."""

    _method, _config_class = "kto", KTOConfig
