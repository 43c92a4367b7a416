"""Whose weights a trainer holds after a run, and what saving them may replace."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Any

import peft
import pytest
import transformers

from jobs import ENDLESS, MODEL, SHORT, TEXTS, pairs, rows, shardtune, weights
from shardtune import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, UsageError


def trained(model: Any = MODEL, folder: str = "out", **flags: Any) -> SFTTrainer:
    trainer = SFTTrainer(model, SFTConfig(folder, **SHORT | flags), train_dataset=TEXTS)
    trainer.train()
    return trainer


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


def test_saving_replaces_only_an_unedited_copy_of_the_same_kind() -> None:
    whole = trained()
    whole.save_model("final")
    Path("final/README.md").write_text("mine")
    whole.save_model("final")
    assert Path("final/README.md").read_text() == "mine"

    adapter = trained("final", "lora", use_peft=True)
    shardtune("merge", "lora", output_dir="merged")
    for trainer, folder in ((adapter, "final"), (adapter, "merged"), (whole, "merged")):
        before = weights(folder)
        with pytest.raises(UsageError, match="holds another model"):
            trainer.save_model(folder)
        assert weights(folder) == before
    Path("final/config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"config\.json in .* changed"):
        whole.save_model("final")


def test_a_trainer_never_takes_the_weights_of_a_later_run_in_its_folder() -> None:
    first, _ = trained(), trained(learning_rate=0.1)
    with pytest.raises(UsageError, match="previous-N"):
        first.evaluate(TEXTS)


def test_an_assigned_model_is_the_one_that_is_scored_and_saved() -> None:
    trainer = trained(peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM")), bf16=False)
    adapted = trainer.evaluate(TEXTS)["eval_loss"]
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model("merged")
    assert Path("merged/model.safetensors").exists()
    trainer.model = "merged"
    assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(adapted, abs=1e-5)
    trainer.model = MODEL
    assert trainer.evaluate(TEXTS)["eval_loss"] != pytest.approx(adapted, abs=1e-4)


def test_an_interrupt_leaves_a_loaded_model_as_far_as_it_has_trained() -> None:
    class Interrupts:
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == 1:
                os.kill(os.getpid(), signal.SIGINT)

    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = load()
    trainer = SFTTrainer(model, SFTConfig("out", **ENDLESS), train_dataset=TEXTS, callbacks=[Interrupts()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    (checkpoint,) = Path("out").glob("checkpoint-*")
    saved = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    assert model.model.norm.weight.equal(saved.model.norm.weight)
    assert not model.model.norm.weight.equal(load().model.norm.weight)


def test_a_partly_frozen_adapter_and_an_assigned_reference_are_refused() -> None:
    model = peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM"))
    next(tensor for name, tensor in model.named_parameters() if "lora_A" in name).requires_grad_(False)
    with pytest.raises(UsageError, match="lora_A.* requires no gradient"):
        trained(model)
    trainer = DPOTrainer(MODEL, args=DPOConfig("out", **SHORT), train_dataset=pairs())
    trainer.ref_model = "another"
    with pytest.raises(UsageError, match="ref_model"):
        trainer.train()


def test_the_users_tokenizer_wins_over_that_in_an_adapters_folder() -> None:
    trained(folder="lora", use_peft=True, chat_template="{{ 'old' }}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{{ 'new' }}"
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.bos_token = tokenizer.convert_ids_to_tokens(5)
    SFTTrainer("lora", SFTConfig("out", **SHORT), train_dataset=TEXTS, processing_class=tokenizer).train()
    assert Path("out/chat_template.jinja").read_text() == "{{ 'new' }}"


def test_evaluation_rows_may_be_a_split_or_a_set_of_any_name() -> None:
    evaluating: dict[str, Any] = SHORT | {"eval_strategy": "epoch", "max_steps": 1}
    splits = {"train": rows(), "validation": rows()[:3]}
    by_split = SFTTrainer(MODEL, SFTConfig("out", dataset_test_split="validation", **evaluating), train_dataset=splits)
    args = SFTConfig("named", metric_for_best_model="eval_val_loss", **evaluating)
    by_name = SFTTrainer(MODEL, args, train_dataset=rows(), eval_dataset={"val": rows()[:3]})
    by_split.train()
    by_name.train()
    assert by_name.state.best_metric == by_split.evaluate()["eval_loss"]
