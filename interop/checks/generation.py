"""Greedy output is transformers', token for token in fp32: for every family, an adapter and the real SmolLM2."""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

from reference.check_case import load
from reference.families import FAMILIES
from reference.float64_loop import greedy
from reference.make_case import PROMPT, make_case
from support.harness import BINARY, Tally, run, run_seed, sample, scratch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compare(tally: Tally, name: str, source: Path | str, want: dict[str, Any], *flags: str) -> None:
    command = [BINARY, "generate", str(source), "--json", "--max_new_tokens", str(want["max_new_tokens"]), *flags]
    got = json.loads(run(command).splitlines()[0])
    same = all(got[key] == want[key] for key in ("prompt_tokens", "tokens"))
    tally.expect(same, f"{name}: {len(got['tokens'])} tokens" + ("" if same else f"\n{got}\n{want}"))


def check_family(family: str, seed: int, folder: Path, tally: Tally) -> None:
    case = make_case(family, seed, seed % 2 == 1, folder)
    source = folder / "model"
    model, tokenizer = load(source, torch.float32), hf.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer(PROMPT).input_ids
    compare(tally, family, source, greedy(model, prompt, 40), "--prompt", PROMPT)
    # A random model may soon repeat one token, so it also continues a word and a prompt as long as the longest row.
    for text in ("river", tokenizer.decode(max(case["input_ids"], key=len), skip_special_tokens=True)):
        ids = tokenizer(text).input_ids
        compare(tally, f"{family} after {len(ids)} tokens", source, greedy(model, ids, 40), "--prompt", text)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    adapted = peft.get_peft_model(model, lora).eval()
    adapted.save_pretrained(folder / "adapter")
    compare(tally, f"{family} with an adapter", folder / "adapter", greedy(adapted, prompt, 40), "--prompt", PROMPT)


def check_smollm2(tally: Tally) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer: Any = hf.PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    chats = [("Answer briefly.", "What is the capital of France?"), ("Be a poet.", "Describe the sea.")]
    for system, user in sample(chats, 1, "chats"):
        chat = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        compare(tally, f"SmolLM2, {user!r}", SMOLLM2, greedy(model, prompt, 32), "--system", system, "--prompt", user)


def main() -> None:
    hf.logging.disable_progress_bar()
    seed = run_seed()
    tally = Tally()
    with scratch() as folder:
        for index, family in sample(enumerate(FAMILIES), 4, "families"):
            with tally.attempt(family):
                check_family(family, seed + index, folder / family, tally)
    with tally.attempt("SmolLM2"):
        check_smollm2(tally)
    tally.exit()


if __name__ == "__main__":
    main()
