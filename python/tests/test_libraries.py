"""The real objects of datasets, pandas, transformers, TRL, PEFT and bitsandbytes."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

import datasets
import pandas
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import trl

from jobs import ENDLESS, MODEL, SHORT, TEXTS, by_command, events, pairs, rows, shardtune, weights, write_rows
from shardtune import DPOConfig, DPOTrainer, KTOTrainer, SavedModel, SFTConfig, SFTTrainer, UsageError

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
PEFT_DEFAULTS = {"use_peft": True, "lora_r": 8, "lora_alpha": 8, "lora_dropout": 0}


def trained(model: Any = MODEL, data: Any = TEXTS, **arguments: Any) -> SFTTrainer:
    trainer = SFTTrainer(model, **{"args": SFTConfig("out", **SHORT), "train_dataset": data} | arguments)
    trainer.train()
    return trainer


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def changed_model() -> Any:
    """Returns a model that differs from its folder's, and saves the same one in `changed`."""
    model = load()
    model.model.norm.weight.data *= 2
    shutil.copytree(MODEL, "changed")
    model.save_pretrained("changed")
    return model


def tensors(folder: str) -> dict[str, list[Any]]:
    return {name: tensor.tolist() for name, tensor in safetensors.torch.load(weights(folder)).items()}


def test_a_dataset_trains_with_its_selections_maps_and_transforms() -> None:
    dataset = datasets.Dataset.from_list(rows()).map(lambda row: {"text": row["text"].upper()})
    dataset = dataset.filter(lambda row: len(row["text"]) > 30).shuffle(seed=1).select(range(6))
    expected = by_command(dataset_name=write_rows("seen.jsonl", list(dataset)))
    hidden = dataset.add_column("input_ids", [[1, 2]] * 6).with_format("numpy", columns=["text"])
    reversed_texts = dataset.map(lambda row: {"text": row["text"][::-1]})
    transformed = reversed_texts.with_transform(lambda batch: {"text": [text[::-1] for text in batch["text"]]})
    frame = dataset.to_pandas().assign(prompt=pandas.NA, when=pandas.Timestamp(0))
    for data in (dataset, datasets.DatasetDict(train=dataset), hidden, transformed, frame):
        trained(data=data)
        assert weights("out") == expected


def test_chats_of_mixed_shapes_survive_arrow_and_json_columns() -> None:
    call = {"role": "assistant", "content": "rank", "name": "stone"}
    chats = [{"messages": [{"role": "user", "content": f"to {n}"}, call]} for n in range(4)]
    expected = by_command(dataset_name=write_rows("chats.jsonl", chats), chat_template=TEMPLATE)
    as_json = datasets.Features(messages=datasets.List(datasets.Json()))
    for data in (datasets.Dataset.from_list(chats), datasets.Dataset.from_list(chats, features=as_json)):
        trained(data=data, args=SFTConfig("out", chat_template=TEMPLATE, **SHORT))
        assert weights("out") == expected


def test_an_iterable_dataset_is_refused() -> None:
    with pytest.raises(UsageError, match="IterableDataset"):
        trained(data=datasets.Dataset.from_list(rows()).to_iterable_dataset())


@pytest.mark.parametrize(
    "method, trainer, config",
    [("sft", SFTTrainer, trl.SFTConfig), ("dpo", DPOTrainer, trl.DPOConfig), ("kto", KTOTrainer, trl.KTOConfig)],
)
def test_trls_own_configs_are_taken(method: str, trainer: Any, config: Any, capsys: pytest.CaptureFixture[str]) -> None:
    args = config("out", use_cpu=True, lr_scheduler_type="cosine", model_init_kwargs={"dtype": torch.bfloat16}, **SHORT)
    args.num_processes = 2
    data = TEXTS if method == "sft" else write_rows("pairs.jsonl", pairs())
    trainer(MODEL, args=args, train_dataset=data).train()
    assert weights("out") == by_command(
        method, dataset_name=data, lr_scheduler_type="cosine", dtype="bf16", num_processes=2
    )
    assert "accelerator_config" not in capsys.readouterr().err


def test_plain_training_arguments_keep_their_own_defaults() -> None:
    trained(args=transformers.TrainingArguments("out", max_steps=2, use_cpu=True))
    assert weights("out") == by_command(learning_rate=5e-5, bf16=False, per_device_train_batch_size=8, max_length=1024)


def test_lora_and_bitsandbytes_configs_keep_their_own_defaults() -> None:
    trained(peft_config=peft.LoraConfig(), quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
    assert weights("out") == by_command(**PEFT_DEFAULTS, load_in_4bit=True, bnb_4bit_quant_type="fp4")


@pytest.mark.parametrize("targets", [["k_proj"], ["k_proj", "up_proj"], r".*\.0\..*\.[kv]_proj", "all-linear"])
def test_lora_targets_are_those_of_peft(targets: Any) -> None:
    config = peft.LoraConfig(target_modules=targets, task_type=peft.TaskType.CAUSAL_LM)
    trained(peft_config=config)
    assert tensors("out").keys() == peft.get_peft_model_state_dict(peft.get_peft_model(load(), config)).keys()


@pytest.mark.parametrize(
    "arguments, name",
    [
        ({"peft_config": peft.LoraConfig(bias="all")}, "bias"),
        ({"peft_config": peft.LoraConfig(rank_pattern={"q_proj": 2})}, "rank_pattern"),
        ({"peft_config": peft.LoraConfig(task_type="SEQ_CLS")}, "lora_task_type"),
        ({"peft_config": peft.IA3Config()}, "IA3Config"),
        ({"peft_config": peft.LoraConfig(), "args": SFTConfig(lora_r=4)}, "lora_r"),
        ({"quantization_config": transformers.BitsAndBytesConfig(llm_int8_skip_modules=["a"])}, "skip_modules"),
        ({"quantization_config": transformers.Mxfp4Config()}, "Mxfp4Config"),
    ],
)
def test_fields_that_cannot_be_honoured_are_refused_by_name(arguments: dict[str, Any], name: str) -> None:
    with pytest.raises(UsageError, match=name):
        trained(**arguments)


def test_a_loaded_model_trains_as_it_is_in_memory_and_gets_the_result() -> None:
    model = changed_model()
    trainer = trained(model)
    by_command(model_name_or_path="changed")
    assert tensors("out") == tensors("by-command")
    assert trainer.model is model and model.model.norm.weight.tolist() == tensors("out")["model.norm.weight"]
    trainer.train()
    by_command(model_name_or_path="by-command", output_dir="twice")
    assert tensors("out") == tensors("twice")


def test_frozen_parameters_stay_frozen() -> None:
    model = load()
    model.model.layers[0].requires_grad_(False)
    trained(model)
    before, after = tensors(MODEL), tensors("out")
    assert {name for name in before if before[name] == after[name]} == {n for n in before if ".layers.0." in n}


def test_an_adapter_names_the_saved_copy_of_its_loaded_base(caplog: pytest.LogCaptureFixture) -> None:
    trainer = trained(changed_model(), peft_config=peft.LoraConfig())
    assert isinstance(trainer.model, SavedModel) and "the model in memory is unchanged" in caplog.text
    base = json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert os.listdir("out/_inputs") == [Path(base).name] and tensors(base) == tensors("changed")
    shardtune("merge", "out", output_dir="merged")


def test_a_peft_model_goes_on_from_its_adapter_and_its_base() -> None:
    config = peft.LoraConfig(init_lora_weights=False, rank_pattern={"q_proj": 2}, modules_to_save=["model.norm"])
    model = peft.get_peft_model(changed_model(), config, adapter_name="mine")
    model.save_pretrained("adapter")
    trainer = trained(model)
    by_command(model_name_or_path="changed", adapter_name_or_path="adapter/mine")
    assert tensors("out") == tensors("by-command") and trainer.model is model
    model.save_pretrained("after")
    assert tensors("after/mine") == tensors("out")
    with pytest.raises(UsageError, match="pass the PeftModel"):
        trained(model.get_base_model())


def test_a_peft_model_over_a_quantised_base_trains_as_qlora() -> None:
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=quantization, device_map="cpu")
    base.save_pretrained(shutil.copytree(MODEL, "quantised"))
    model = peft.get_peft_model(base, peft.LoraConfig())
    model.save_pretrained("adapter")
    assert trained(model).model is model
    by_command(model_name_or_path="quantised", adapter_name_or_path="adapter")
    assert tensors("out") == tensors("by-command")


def test_a_loaded_model_resumes_in_a_new_trainer_and_a_failure_leaves_no_copy() -> None:
    with pytest.raises(UsageError):
        trained(load(), args=SFTConfig("out", optim="sgd"))
    assert not Path("out").exists()
    for steps in (1, 2):
        args = SFTConfig("out", resume_from_checkpoint=True, **ENDLESS)
        args.max_steps = steps
        trained(load(), rows(), args=args, peft_config=peft.LoraConfig())
    by_command(**ENDLESS | PEFT_DEFAULTS | {"max_steps": 2})
    assert tensors("out") == tensors("by-command") and len(os.listdir("out/_inputs")) == 1


def test_a_reference_must_be_a_copy_of_the_model() -> None:
    DPOTrainer(load(), load(), DPOConfig("out"), train_dataset=pairs())
    with pytest.raises(UsageError, match="ref_model"):
        DPOTrainer(load(), changed_model(), DPOConfig("out"), train_dataset=pairs())


def test_a_tokenizers_template_and_tokens_need_no_copy_of_the_model() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer("to stone", truncation=True, max_length=2)
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    chats = [{"messages": [{"role": "user", "content": "to"}, {"role": "assistant", "content": "stone"}]}] * 4
    trained(data=chats, processing_class=tokenizer)
    assert events("start")[0]["plan"]["model"] == MODEL
    assert weights("out") == by_command(dataset_name=write_rows("chats.jsonl", chats), chat_template=TEMPLATE)
    assert transformers.AutoTokenizer.from_pretrained("out").pad_token == tokenizer.eos_token


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_tokenizer_that_splits_otherwise_is_used(is_loaded: bool) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    model = load() if is_loaded else MODEL
    trainer = SFTTrainer(model, SFTConfig("out"), train_dataset=[{"text": "STONE"}], processing_class=tokenizer)
    assert trainer.plan()["train"]["rows"][0]["input_ids"] == [*tokenizer("stone").input_ids, tokenizer.eos_token_id]


def test_transformers_callbacks_work(capsys: pytest.CaptureFixture[str], caplog: pytest.LogCaptureFixture) -> None:
    args = SFTConfig("out", eval_strategy="steps", eval_steps=1, load_best_model_at_end=True, **ENDLESS)
    callbacks = [transformers.EarlyStoppingCallback(1, 100.0), transformers.PrinterCallback]
    trainer = trained(args=args, eval_dataset=TEXTS, callbacks=callbacks)
    assert trainer.state.global_step == 2 and trainer.state.best_metric is not None
    assert "{'eval_loss': " in capsys.readouterr().out and not caplog.messages
