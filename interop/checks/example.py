"""The commands at the head of examples/lighthouse-dpo.yaml, on the real SmolLM2, have the effect that it describes.

python -m checks.example
"""

import json
import math
import shlex
from pathlib import Path

from checks.manual import commands
from support.harness import BINARY, REPOSITORY, Tally, events, run, scratch

CATCHPHRASE = "wet steps"
# Some greedy choices are near ties, which another processor may break otherwise. No one answer decides the check.
MORE_PROMPTS = ["Thank you.", "Thanks!", "Can I swim here?"]


def answers(generate: list[str], model: str, folder: Path) -> list[str]:
    """Runs the example's last command on `model`, with its own prompt and with the others."""
    *words, shown = (model if word == "out-dpo" else word for word in generate)
    more = [word for prompt in MORE_PROMPTS for word in ("--prompt", prompt)]
    printed = run([*words, shown, *more, "--json"], cwd=folder)
    return [json.loads(line)["text"].strip() for line in printed.splitlines() if line.startswith("{")]


def main() -> None:
    tally = Tally()
    sft, dpo, generate = (
        [BINARY, *shlex.split(command)[1:]] for command in commands(REPOSITORY / "examples/lighthouse-dpo.yaml")
    )
    with scratch() as folder, tally.attempt("the example"):
        (folder / "examples").symlink_to(REPOSITORY / "examples")
        for command in (sft, dpo):
            # Other checks share the cores, at the same priority or a higher one.
            run(command, cwd=folder, timeout=1200)
        before, after = (answers(generate, model, folder) for model in ("out", "out-dpo"))
        tally.expect(any(CATCHPHRASE in text for text in before), f"after SFT the keeper says {before}")
        tally.expect(all(text and CATCHPHRASE not in text for text in after), f"after DPO the keeper says {after}")
        logs = [event["metrics"] for event in events(folder / "out-dpo", "log")]
        held_out = [metrics for metrics in logs if "eval_loss" in metrics][-1]
        loss, accuracy = held_out["eval_loss"], held_out["eval_rewards/accuracies"]
        claim = f"on held-out pairs the loss is {loss:.2f}, and the accuracy {accuracy:.0%}"
        tally.expect(loss < 0.8 * math.log(2) and accuracy == 1, claim)
    tally.exit()


if __name__ == "__main__":
    main()
