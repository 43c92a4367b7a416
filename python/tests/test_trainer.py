from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import pytest

from jobs import MODEL, SHORT, TEXTS, by_command, events, pairs, rows, weights, write_rows
from shardtune import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer, ShardtuneError, UsageError
from standins.hub import TOKEN, Hub


def trainer_of(data: Any = TEXTS, eval_dataset: Any = None, **flags: Any) -> SFTTrainer:
    return SFTTrainer(MODEL, SFTConfig("out", **SHORT | flags), train_dataset=data, eval_dataset=eval_dataset)


def test_rows_in_memory_train_as_their_file_does_on_two_ranks() -> None:
    trainer = trainer_of(rows(), num_processes=2, logging_steps=1)
    output = trainer.train()
    assert weights("out") == by_command(num_processes=2)
    losses = [step["loss"] for step in events("step")]
    assert output.global_step == 2 and output.training_loss == pytest.approx(sum(losses) / 2)
    assert output.metrics["train_loss"] == output.training_loss and "train_runtime" in output.metrics
    assert [entry.get("loss") for entry in trainer.state.log_history] == pytest.approx([*losses, None])
    assert not Path("out/_inputs").exists()


@pytest.mark.parametrize("method, trainer, config", [("dpo", DPOTrainer, DPOConfig), ("kto", KTOTrainer, KTOConfig)])
def test_preference_trainers_match_their_commands(method: str, trainer: Any, config: Any) -> None:
    trainer(MODEL, MODEL, config("out", beta=0.3, **SHORT), train_dataset=pairs()).train()
    assert weights("out") == by_command(method, dataset_name=write_rows("pairs.jsonl", pairs()), beta=0.3)


def test_formatting_func_makes_the_text() -> None:
    data = [{"prompt": row["text"][:5], "completion": row["text"][5:]} for row in rows()]
    config = SFTConfig("out", **SHORT)
    SFTTrainer(MODEL, config, train_dataset=data, formatting_func=lambda row: "".join(row.values())).train()
    assert weights("out") == by_command()


def test_a_mixture_reaches_the_binary() -> None:
    trainer_of(None, datasets=[{"path": TEXTS}]).train()
    assert weights("out") == by_command()


def test_eval_dataset_alone_evaluates_nothing_as_in_trl() -> None:
    trainer = trainer_of(eval_dataset=rows())
    trainer.train()
    assert not any("eval_loss" in entry for entry in trainer.state.log_history)


@pytest.mark.parametrize("use_peft", [False, True])
def test_evaluate_scores_the_start_and_then_the_result(use_peft: bool) -> None:
    data = {"train": rows()[:16], "test": rows()[16:]}
    trainer = trainer_of(data, eval_strategy="steps", eval_on_start=True, bf16=False, use_peft=use_peft)
    before = trainer.evaluate()
    assert not Path("out").exists()
    trainer.train()
    first, last = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    after = trainer.evaluate()
    assert first != pytest.approx(last, abs=1e-5)
    assert (before["eval_loss"], after["eval_loss"]) == pytest.approx((first, last), abs=1e-6)
    assert trainer.state.log_history[-1] == after | {"step": 2}
    named = trainer.evaluate({"a": data["test"], "b": TEXTS}, metric_key_prefix="test")
    assert named["test_a_loss"] == after["eval_loss"] != named["test_b_loss"]


def test_dpo_is_evaluated_against_the_model_that_it_began_from() -> None:
    config = DPOConfig("out", eval_strategy="steps", bf16=False, **SHORT)
    trainer = DPOTrainer(MODEL, args=config, train_dataset=pairs(), eval_dataset=pairs())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    trainer.train()
    (logged,) = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(logged, abs=1e-6) and logged < 0.69


def test_plan_has_the_members_and_the_text() -> None:
    plan = trainer_of(rows()).plan(show_rows=1)
    assert (plan["plan"]["steps"], plan["plan"]["rows"]) == (2, 24)
    assert "24 rows" in str(plan) and not Path("out").exists()


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_second_train_goes_on_from_the_first_ones_weights(use_peft: bool) -> None:
    trainer = trainer_of(use_peft=use_peft)
    trainer.train()
    assert trainer.plan()["plan"]["steps"] == 2 and not Path("out/_inputs").exists()
    trainer.train()
    assert weights("out/previous-1") == by_command(use_peft=use_peft, output_dir="first")
    assert weights("out") == by_command(**{"adapter_name_or_path" if use_peft else "model_name_or_path": "first"})
    assert len(trainer.state.log_history) == 1


def test_resuming_a_finished_run_returns_its_result_or_extends_it() -> None:
    first = trainer_of(rows(), lr_scheduler_type="constant").train()
    trainer = trainer_of(rows(), lr_scheduler_type="constant")
    assert trainer.train(resume_from_checkpoint=True) == first
    trainer.args.max_steps = 3
    assert trainer.train(resume_from_checkpoint=True).global_step == 3
    assert weights("out") == by_command(lr_scheduler_type="constant", max_steps=3)


def test_save_model_replaces_only_its_own_copies() -> None:
    trainer = trainer_of()
    with pytest.raises(UsageError, match="call train"):
        trainer.save_model()
    trainer.train()
    trainer.save_model()
    Path("copy").mkdir()
    Path("copy/README.md").write_text("mine")
    trainer.save_model("copy")
    trainer.model.save_pretrained("copy")
    assert weights("copy") == weights("out") and Path("copy/README.md").read_text() == "mine"
    assert by_command(model_name_or_path="copy") != weights("copy")

    Path("theirs").mkdir()
    Path("theirs/model.safetensors").write_text("theirs")
    for folder in ("theirs", "by-command"):
        with pytest.raises(UsageError, match="another"):
            trainer.save_model(folder)
    assert os.listdir("theirs") == ["model.safetensors"]


def test_push_to_hub_uploads_the_model_alone(hub: Hub) -> None:
    trainer = trainer_of(rows(), hub_model_id="tuned", hub_token=TOKEN)
    trainer.train()
    with pytest.raises(ShardtuneError, match="Invalid credentials"):
        trainer.push_to_hub(token="hf_wrong")
    assert trainer.push_to_hub(private=True) == f"{hub.url}/me/tuned/tree/main"
    assert hub.created[-1]["visibility"] == "private"
    expected = json.loads(Path("out/shardtune_export.json").read_text())["files"].keys() - {"trainer_state.json"}
    assert hub.committed.keys() == expected
    assert trainer.push_to_hub(blocking=False).result().endswith("/me/tuned/tree/main")


def test_the_flag_push_to_hub_gets_the_configs_token(hub: Hub) -> None:
    trainer_of(push_to_hub=True, hub_model_id="tuned", hub_token=TOKEN).train()
    assert "model.safetensors" in hub.committed


def test_errors_have_the_binarys_message(capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(UsageError, match=r"^--learning_rate -1\.0 must be") as usage:
        trainer_of(learning_rate=-1.0).train()
    with pytest.raises(ShardtuneError, match="line 2") as failure:
        trainer_of([{"text": "fine"}, {"text": 3.5}]).train()
    assert (usage.value.exit_status, failure.value.exit_status) == (2, 1)
    assert "error" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, name",
    [
        ({"data_collator": list}, "data_collator"),
        ({"compute_loss_func": sum}, "compute_loss_func"),
        ({"compute_metrics": dict}, "compute_metrics"),
        ({"optimizers": (object(), None)}, "optimizer"),
        ({"train_dataset": iter([{"text": "a"}])}, "train_dataset"),
        ({"train_dataset": ["a"]}, "row 0 of train_dataset"),
        ({"train_dataset": []}, "no rows"),
        ({"train_dataset": [{"text": b"a"}]}, "row 0 of train_dataset"),
        ({"train_dataset": {"test": [{"text": "a"}]}}, "no split 'train'"),
        ({"train_dataset": None}, "train_dataset"),
        ({"formatting_func": str}, "formatting_func"),
        ({"train_dataset": [{"a": 1}], "formatting_func": list}, "formatting_func"),
        ({"args": DPOConfig()}, "DPOConfig"),
        ({"args": SFTConfig(model_name_or_path="other")}, "model_name_or_path"),
        ({"peft_config": {"r": 8}}, "peft_config"),
        ({"model": object()}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments: dict[str, Any], name: str) -> None:
    arguments = {"model": MODEL, "train_dataset": TEXTS, **arguments}
    with pytest.raises(UsageError, match=name):
        SFTTrainer(**arguments).train()
    assert not os.listdir()


def test_an_overridden_method_or_a_later_collator_is_refused() -> None:
    class Mine(SFTTrainer):
        def compute_loss(self) -> None: ...

    with pytest.raises(UsageError, match="compute_loss"):
        Mine(MODEL, train_dataset=TEXTS)
    trainer: Any = trainer_of()
    trainer.data_collator = list
    with pytest.raises(UsageError, match="data_collator"):
        trainer.train()
    with pytest.raises(UsageError, match="ref_model"):
        DPOTrainer(MODEL, "another", train_dataset=pairs())
    with pytest.raises(UsageError, match="nothing to evaluate"):
        trainer_of().evaluate()
