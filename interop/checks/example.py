"""The commands at the head of examples/lighthouse-dpo.yaml, on the real SmolLM2, have the effect that it describes.

python -m checks.example
"""

import math
import shlex

from checks.manual import commands
from support.harness import BINARY, REPOSITORY, Tally, events, run, scratch

CATCHPHRASE = "wet steps"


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
        before = run(["out" if word == "out-dpo" else word for word in generate], cwd=folder).strip()
        after = run(generate, cwd=folder).strip()
        tally.expect(CATCHPHRASE in before, f"after SFT the keeper says: {before}")
        tally.expect(CATCHPHRASE not in after and "light" in after, f"after DPO the keeper says: {after}")
        logs = [event["metrics"] for event in events(folder / "out-dpo", "log")]
        held_out = [metrics for metrics in logs if "eval_loss" in metrics][-1]
        loss, accuracy = held_out["eval_loss"], held_out["eval_rewards/accuracies"]
        claim = f"on held-out pairs the loss is {loss:.2f}, and the accuracy {accuracy:.0%}"
        tally.expect(loss < 0.8 * math.log(2) and accuracy == 1, claim)
    tally.exit()


if __name__ == "__main__":
    main()
