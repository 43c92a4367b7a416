"""LoRA trains as PEFT does, PEFT loads what we save, and a merged model is the adapted one.

    python -m checks.lora [CASE...] [added-tokens]

The reference is the float64 loop over PEFT's own model, from an adapter that PEFT saved.
"""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from trl import clone_chat_template

from reference.check_case import BOUNDS, check_carried, load
from reference.families import FAMILIES
from reference.float64_loop import mean_loss
from reference.lora_case import ALL, Reference, adapted, last_eval_loss, tensors
from reference.make_case import make_case
from support.harness import BINARY, Tally, named_parts, run, run_seed, sample, scratch, sft, sft_command

TIED: dict[str, Any] = dict(modules_to_save=["lm_head"], ensure_weight_tying=True)
ON_TABLES: dict[str, Any] = dict(target_modules=["q_proj", "embed_tokens", "lm_head"])
ON_EXPERTS: dict[str, Any] = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
DORA: dict[str, Any] = dict(use_dora=True)
TOKEN_IDS = [1, 2, 3, 270, 300]
# The vocabulary size of the cases whose names begin with "resized".
RESIZED_VOCAB_SIZE = 400
# These cases untie a tied head from the embedding.
UNTYING = ("on-tied-tables", "on-tied-head", "resized-saved", "dora-on-scaled-tables")
# The family and the fields of LoraConfig, by the case's name.
CASES: dict[str, tuple[str, dict[str, Any]]] = {family: (family, ALL) for family in FAMILIES} | {
    "default-targets": ("opt350", dict(use_rslora=True)),
    "gpt2-tied-head": ("gpt2", TIED),
    "qwen3-tied-head": ("qwen3", ALL | dict(modules_to_save=["lm_head", "q_norm"], ensure_weight_tying=True)),
    "saved-modules": ("llama", ALL | dict(modules_to_save=["embed_tokens", "lm_head", "norm", "down_proj"])),
    "last-block": ("mistral", dict(target_modules=["o_proj", "up_proj", "absent"], layers_to_transform=[1])),
    "head-only": ("opt350", dict(target_modules=["project_out"])),
    "token-rows": ("llama", ALL | dict(trainable_token_indices=dict(embed_tokens=TOKEN_IDS, lm_head=TOKEN_IDS))),
    "tied-token-rows": ("opt350", dict(trainable_token_indices=TOKEN_IDS)),
    "on-tables": ("mistral", ON_TABLES),
    "on-tied-tables": ("opt350", ON_TABLES),
    "on-tied-head": ("gpt2", dict(target_modules=["c_attn", "lm_head"])),
    "resized-saved": ("llama3", dict(modules_to_save=["embed_tokens", "lm_head"])),
    "resized-rows": ("qwen3", dict(trainable_token_indices=[*TOKEN_IDS, RESIZED_VOCAB_SIZE - 1])),
    "resized-by-trl": (
        "llama",
        dict(trainable_token_indices=dict(embed_tokens=TOKEN_IDS), modules_to_save=["lm_head"]),
    ),
    "experts": ("gpt_oss", ALL | ON_EXPERTS),
    "experts-alone": ("qwen3_moe", ON_EXPERTS),
    "experts-as-modules": ("qwen3_moe", dict(target_modules=["q_proj", "gate_proj", "up_proj"])),
    "experts-in-a-wrapper": ("gemma4_moe", dict(target_modules=r".*language_model.*v_proj") | ON_EXPERTS),
    "experts-of-one-layer": (
        "qwen3_5_moe",
        dict(target_modules=["q_proj"], target_parameters=["1.mlp.experts.down_proj", "mlp.gate.weight"]),
    ),
    "dora": ("qwen2", ALL | DORA),
    "dora-transposed": ("gpt2", ALL | DORA),
    "dora-on-tables": ("mistral", ON_TABLES | DORA),
    "dora-on-scaled-tables": ("gemma", ON_TABLES | DORA),
    "patterns": (
        "qwen2",
        dict(
            target_modules=r".*\.(k|v|down)_proj",
            exclude_modules=["0.self_attn.v_proj"],
            rank_pattern={"k_proj": 3},
            alpha_pattern={r"1\.mlp\..*": 20},
        ),
    ),
}


@torch.no_grad()
def check_output(reference: Reference, output: Path, name: str, tally: Tally) -> None:
    model = adapted(reference.load_base(), output, bool(reference.vocab_size)).double()
    error = abs(last_eval_loss(output) - mean_loss(model, reference.rows).item())
    tally.expect(error <= 1e-5, f"{name}: PEFT finds our eval_loss within {error:.1e}")

    run([BINARY, "merge", str(output), "--output_dir", str(output / "merged")])
    merged, ids = load(output / "merged"), torch.tensor([max(reference.rows, key=len)])
    error = (merged(input_ids=ids).logits - model(input_ids=ids).logits).abs().max().item()
    tally.expect(error <= 1e-5, f"{name}: merged and unmerged logits agree within {error:.1e}")
    check_carried(reference.folder, output / "merged")
    is_tied = merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    stays_tied = load(reference.base).config.tie_word_embeddings and not name.startswith(UNTYING)
    tally.expect(is_tied == stays_tied, f"{name}: the merged model is tied as PEFT's is", quiet=True)


def check_training(reference: Reference, name: str, tally: Tally) -> None:
    for ranks, strategy, bf16 in [(1, "FULL_SHARD", False), (3, "FULL_SHARD", False), (2, "NO_SHARD", True)]:
        output = reference.folder / f"out-{ranks}"
        flags = reference.inputs(ranks) | dict(fsdp_sharding_strategy=strategy, bf16=bf16)
        sft(adapter_name_or_path=reference.folder / "start", output_dir=output, **flags)
        errors = reference.errors(output)
        holds = all(error <= BOUNDS[kind][bf16] for kind, error in errors.items())
        figures = "; ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
        tally.expect(holds, f"{name}, {ranks} rank(s), {'bf16' if bf16 else 'fp32'}: {figures}")
    check_output(reference, reference.folder / "out-3", name, tally)


def check_new_adapter(reference: Reference, name: str, tally: Tally) -> None:
    """The flags choose the modules that PEFT's fields do. Dropout is on, and must be off in evaluation."""
    fields, output = CASES[name][1], reference.folder / "new"
    # An adapter on a parameter can have no dropout.
    dropout = 0 if peft.LoraConfig.from_pretrained(reference.folder / "start").target_parameters else 0.2
    command = sft_command(use_peft=True, lora_r=5, lora_dropout=dropout, output_dir=output, **reference.inputs(2))
    for field in fields.keys() & {"target_modules", "target_parameters", "modules_to_save"}:
        command += [f"--lora_{field}", *([fields[field]] if isinstance(fields[field], str) else fields[field])]
    if "trainable_token_indices" in fields:
        command += ["--lora_trainable_token_indices", *map(str, TOKEN_IDS)]
    run(command + [f"--{switch}" for switch in fields.keys() & {"use_rslora", "use_dora"}])
    shapes = [{key: value.shape for key, value in tensors(at).items()} for at in (output, reference.folder / "start")]
    expected = {key: shapes[1][key] for key in reference.trained}
    tally.expect(shapes[0] == expected, f"{name}: a new adapter has PEFT's {len(expected)} tensors")
    check_output(reference, output, f"{name}, new", tally)


def check_added_tokens(family: str, seed: int, folder: Path, tally: Tally) -> None:
    """Another model's template gives TRL's vocabulary, and the usual loaders take what is saved with it."""
    make_case(family, seed, True, folder)
    base = folder / "model"
    source = hf.AutoTokenizer.from_pretrained(base)
    # These are more tokens than the model has spare rows.
    source.add_tokens([f"<unused{number}>" for number in range(8)])
    source.add_special_tokens({"eos_token": "<|end|>", "additional_special_tokens": ["<|turn|>"]})
    source.chat_template = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}"
    shutil.copytree(base, folder / "source")
    source.save_pretrained(folder / "source")
    chat = [{"role": "user", "content": "green river"}, {"role": "assistant", "content": "seven stone"}]
    (folder / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    _, theirs, _ = clone_chat_template(load(base), hf.AutoTokenizer.from_pretrained(base), str(folder / "source"))
    rows = [theirs.apply_chat_template(chat)["input_ids"]]

    for name, loader in (("full", hf.AutoModelForCausalLM), ("adapter", peft.AutoPeftModelForCausalLM)):
        output = folder / name
        sft(model_name_or_path=base, dataset_name=folder / "chat.jsonl", chat_template_path=folder / "source",
            output_dir=output, use_peft=name == "adapter", bf16=False, learning_rate=1e-2, max_steps=3,
            dataset_test_split="train", eval_strategy="steps", eval_steps=3)  # fmt: skip
        ours = hf.AutoTokenizer.from_pretrained(output)
        is_same = ours.get_vocab() == theirs.get_vocab() and ours.eos_token_id == theirs.eos_token_id
        tally.expect(is_same, f"{family}, {name}: the vocabulary and EOS are TRL's")
        model = loader.from_pretrained(output, dtype=torch.float32).double().eval()
        error = abs(last_eval_loss(output) - mean_loss(model, rows).item())
        tally.expect(error <= 1e-5, f"{family}, {name}: {loader.__name__} finds our eval_loss within {error:.1e}")


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    seed = run_seed()
    tally = Tally()
    special = [name for name in CASES if name not in FAMILIES]
    default = [*sample(FAMILIES, 2, "families"), *sample(special, 4, "special cases"), "added-tokens"]
    names = named_parts([*CASES, "added-tokens"], default)
    for name in [name for name in names if name in CASES]:
        with scratch() as folder, tally.attempt(name):
            vocab_size = RESIZED_VOCAB_SIZE if name.startswith("resized") else None
            reference = Reference(*CASES[name], seed + list(CASES).index(name), folder, vocab_size)
            check_training(reference, name, tally)
            if not name.startswith(("last-block", "patterns", "resized")):  # No flag sets the fields of these.
                check_new_adapter(reference, name, tally)
    if "added-tokens" in names:
        for family in sample(["llama", "qwen3"], 1, "families with added tokens"):
            with scratch() as folder, tally.attempt(f"{family}, added tokens"):
                check_added_tokens(family, seed, folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
