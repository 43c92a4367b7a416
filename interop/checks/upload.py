"""On a stand-in Hub, shardtune and Hugging Face's `hf` upload the same bytes, and read each other's cache."""

import os
import subprocess
import sys
from pathlib import Path

from standins.hub import TOKEN, Hub
from support.harness import FIXTURES, Tally, run, scratch, sft_command

CASE = FIXTURES / "llama"


def sft(model: str | Path, out: Path) -> list[str]:
    return sft_command(
        model_name_or_path=model, dataset_name=CASE / "train.jsonl", max_length=48, max_steps=1, output_dir=out
    )


def check_upload(hub: Hub, home: Path, env: dict[str, str], tally: Tally) -> None:
    out = home / "tuned"
    command = [*sft(CASE / "model", out), "--push_to_hub", "--hub_private_repo", "true"]
    refused = subprocess.run([*command, "--hub_token", "hf_wrong"], env=env, capture_output=True)
    tally.expect(refused.returncode == 1 and not out.exists(), "a wrong token stops the job before it starts")
    printed = run([*command, "--hub_token", TOKEN], env | {"PATH": ""})
    tally.expect(
        "/me/tuned/" in printed and TOKEN not in printed, "with no `hf` on the PATH, the job uploads and says where"
    )

    ours = dict(hub.committed), dict(hub.xorbs)
    hub.committed.clear()
    hub.xorbs.clear()
    kept_back = ["events.jsonl", "shardtune_export.json", "trainer_state.json", ".*", "checkpoint-*"]
    # `hf` gets a cache of its own, since Xet sends no chunk that it remembers having sent.
    their_env = env | {"HF_TOKEN": TOKEN, "HF_HOME": str(home / "theirs")}
    run(["hf", "upload", "--private", *(f"--exclude={name}" for name in kept_back), "tuned", str(out), "."], their_env)
    tally.expect(
        ours[0] == hub.committed and "model.safetensors" in hub.committed, f"both commit {sorted(hub.committed)}"
    )
    tally.expect(ours[1] == hub.xorbs and len(hub.xorbs) > 0, "both send the same chunks of the weights by Xet")
    tally.expect(
        hub.created[0] == hub.created[-1] and hub.created[0]["visibility"] == "private",
        "to the same private repository",
    )


def check_cache(hub: Hub, home: Path, env: dict[str, str], tally: Tally) -> None:
    commands = {
        "shardtune": [*sft("me/base", home / "out"), "--overwrite_output_dir"],
        "hf": ["hf", "download", "me/base"],
    }
    for first, second in (("shardtune", "hf"), ("hf", "shardtune")):
        cache = env | {"HF_HOME": str(home / first)}
        hub.downloaded.clear()
        run(commands[first], cache)
        run(commands[second], cache | {"HF_HUB_OFFLINE": "1"})
        run(commands[second], cache)
        run(["hf", "cache", "verify", "me/base"], cache)
        tally.expect(sorted(hub.downloaded) == sorted(hub.files), f"{second} downloads nothing that {first} has")


def main() -> None:
    hub = Hub({file.name: file.read_bytes() for file in (CASE / "model").iterdir()})
    tally = Tally()
    with scratch() as home:
        # None of the user's own settings or tokens may reach either program.
        env = {"HOME": str(home), "PATH": str(Path(sys.executable).parent) + os.pathsep + os.defpath}
        env |= {"HF_ENDPOINT": hub.url}
        env |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for check in (check_upload, check_cache):
            with tally.attempt(check.__name__):
                check(hub, home, env, tally)
    tally.exit()


if __name__ == "__main__":
    main()
