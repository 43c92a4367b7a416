"""Jobs on two hosts of two ranks each: on CPUs over real MPI, and on simulated GPUs through the NCCL path.

cargo xtask cluster [--quick] [PART...]
"""

import itertools
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from cluster.hosts import LINK, TIMEOUT_SECONDS, Finished, Host, Process, two_hosts
from reference.check_case import Case
from reference.families import FAMILIES
from reference.preference_case import BOUND, PreferenceCase, largest_difference
from support.harness import (
    BINARY,
    FIXTURES,
    RunFailed,
    Tally,
    named_parts,
    read_log,
    run,
    run_seed,
    sample,
    scratch,
    sft,
    sft_command,
    train,
    train_command,
)

STRATEGIES = ["FULL_SHARD", "HYBRID_SHARD"]
DEVICES_AND_STRATEGIES = [("cpu", "FULL_SHARD"), ("cuda", "HYBRID_SHARD")]
ON_GPUS = {"LD_LIBRARY_PATH": os.environ["SHARDTUNE_SIMULATOR"], "GPU_SIM_COUNT": "2", "CUDA_VISIBLE_DEVICES": "0,1"}
FAILED, RANK_DIED = 1, 3

Flags = dict[str, Any]


class Suite:
    def __init__(self, hosts: list[Host], folder: Path) -> None:
        self.hosts = hosts
        self.folder = folder
        self.tally = Tally()
        self.numbers = itertools.count()

    def flags(self, family: str = "llama", **more: object) -> Flags:
        """Returns the flags of a family's parity case on four ranks, into a new folder."""
        case = FIXTURES / family
        expected = json.loads((case / "expected.json").read_text())
        files = {"model_name_or_path": case / "model", "dataset_name": case / "train.jsonl"}
        own = {"output_dir": self.folder / f"out-{next(self.numbers)}", "device": "cpu", "save_strategy": "no"}
        return {**expected["flags"], **expected["batch_flags"]["4"], **files, **own, **more}

    def env(self, machine: int, flags: Flags) -> dict[str, str]:
        """On GPUs the hosts share a cache, so that the kernels are compiled once."""
        return ON_GPUS if flags["device"] == "cuda" else {"SHARDTUNE_CACHE": str(self.folder / f"cache-{machine}")}

    def start(self, machine: int, flags: Flags, command: str = "sft") -> Process:
        place = {"num_machines": 2, "num_processes": 4, "main_process_ip": self.hosts[0].address}
        words = train_command(command, machine_rank=machine, **flags | place)
        return self.hosts[machine].start(words, self.env(machine, flags))

    def launch(self, flags: Flags, on_second: Mapping[str, object] | None = None) -> list[Process]:
        """Machine 0 comes last, so the other has to wait for it."""
        second = self.start(1, flags | dict(on_second or {}))
        return [self.start(0, flags), second]

    def expect_parity(self, what: str, flags: Flags, machines: list[Process]) -> None:
        for machine in machines:
            machine.succeed()
        worst = Case(flags["model_name_or_path"].parent).compare(flags["output_dir"], flags["bf16"])[-1]
        self.tally.expect(worst.ratio <= 1, f"{what}: {worst}")

    def expect_error(self, what: str, ended: Finished, status: int, *words: str) -> None:
        errors = ended.output.split("error: ")[1:]
        holds = ended.status == status and len(errors) == 1 and all(word in errors[0] for word in words)
        self.tally.expect(holds, f"{what}: {errors[0].strip() if holds else ended}")


def weights(flags: Flags) -> bytes:
    return Path(flags["output_dir"], "model.safetensors").read_bytes()


def events(flags: Flags, kind: str) -> list[Any]:
    journal = flags["output_dir"] / "events.jsonl"
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def until(condition: Callable[[], object], machine: Process) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if machine.popen.poll() is not None or time.monotonic() > deadline:
            raise RunFailed(f"the job did not get that far:\n{machine.output()[-2000:]}")
        time.sleep(0.01)


def parity(suite: Suite) -> None:
    """Every family trains under both strategies, one in fp32 and the other in bf16."""
    for number, family in sample(enumerate(FAMILIES), 2, "families"):
        for strategy, bf16 in zip(STRATEGIES, [number % 2 == 1, number % 2 == 0], strict=True):
            flags = suite.flags(family, fsdp_sharding_strategy=strategy, bf16=bf16)
            suite.expect_parity(f"{family} {strategy} {'bf16' if bf16 else 'fp32'}", flags, suite.launch(flags))


def same_bits(suite: Suite) -> None:
    """The network changes no bit, and carries what it should."""
    sent = {}
    sizes = {"parallelism_config_dp_replicate_size": 2, "parallelism_config_dp_shard_size": 2}
    for strategy in [*STRATEGIES, "NO_SHARD"]:
        apart, together = (
            suite.flags(fsdp_sharding_strategy=strategy, bf16=True, num_cpu_threads_per_process=1) for _ in range(2)
        )
        before = suite.hosts[1].bytes_sent()
        printed = [machine.succeed() for machine in suite.launch(apart)]
        sent[strategy] = suite.hosts[1].bytes_sent() - before
        sft(num_processes=4, **together, **(sizes if "HYBRID" in strategy else {}))
        suite.tally.expect(weights(apart) == weights(together), f"{strategy} gives the bits of one machine")
        suite.tally.expect(not printed[1], f"machine 1 is silent: {printed[1]}", quiet=True)
    plan = events(apart, "start")[0]["plan"]
    gradients = 4 * plan["parameters"] * plan["steps"]
    order = gradients <= sent["HYBRID_SHARD"] < min(sent["FULL_SHARD"], sent["NO_SHARD"])
    suite.tally.expect(order, f"the link carries the gradients, {gradients} bytes, and least under hybrids: {sent}")


def torchrun(suite: Suite) -> None:
    for device, strategy in sample(DEVICES_AND_STRATEGIES, 1, "devices under torchrun"):
        flags = suite.flags(device=device, fsdp_sharding_strategy=strategy)
        starter = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2", "--nproc_per_node=2"]
        starter += [f"--master_addr={suite.hosts[0].address}", "--master_port=29400"]
        # torchrun imports torch, which must not find the simulator in place of its own libraries.
        commands = [
            [*starter, f"--node_rank={number}", "env", *map("=".join, suite.env(number, flags).items())]
            for number in range(2)
        ]
        machines = [
            host.start(words + sft_command(**flags), {}) for host, words in zip(suite.hosts, commands, strict=True)
        ]
        suite.expect_parity(f"torchrun on {device}", flags, machines)


def mpirun(suite: Suite) -> None:
    """Ranks are assigned to the hosts round-robin, so a machine's are not neighbours."""
    remote_shell = suite.folder / "remote-shell"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {suite.hosts[1].name} sh -c "$*"\n')
    remote_shell.chmod(0o700)
    first, second = (host.address for host in suite.hosts)
    starter = ["mpirun.mpich", "-launcher", "rsh", "-launcher-exec", str(remote_shell), "-iface", LINK]
    starter += ["-hosts", f"{first},{second}", "-np", "4"]
    for strategy in sample(STRATEGIES, 1, "strategies under mpirun"):
        flags = suite.flags(fsdp_sharding_strategy=strategy, main_process_ip=first)
        machine = suite.hosts[0].start(starter + sft_command(**flags), suite.env(0, flags))
        suite.expect_parity(f"mpirun {strategy}", flags, [machine])


def gpus(suite: Suite) -> None:
    cases = [("llama", "FULL_SHARD", False), ("gpt2", "HYBRID_SHARD", True)]
    for family, strategy, bf16 in sample(cases, 1, "cases on GPUs"):
        flags = suite.flags(family, device="cuda", fsdp_sharding_strategy=strategy, bf16=bf16)
        suite.expect_parity(f"{family} {strategy} on GPUs", flags, suite.launch(flags))


def preferences(suite: Suite) -> None:
    """DPO logs what it does on one rank, though the hosts share no cache of the reference's log-probabilities."""
    case = PreferenceCase("llama", run_seed(), suite.folder / "preferences")
    alone, apart = suite.folder / "dpo-alone", suite.folder / "dpo-apart"
    train("dpo", output_dir=alone, device="cpu", **case.flags("dpo", 1))
    flags = case.flags("dpo", 4) | {"output_dir": apart, "device": "cpu"}
    for machine in [suite.start(number, flags, "dpo") for number in (1, 0)]:
        machine.succeed()
    worst = largest_difference(read_log(apart), read_log(alone))
    suite.tally.expect(worst.error <= BOUND, f"DPO is within {worst}")


def judging(suite: Suite) -> None:
    """Both hosts answer prompts, as `generate` does, and `eval` on both gives the loss that was logged."""
    prompts = suite.folder / "prompts.txt"
    prompts.write_text("river\nthe green stone\n7\n")
    flags = suite.flags(test_split_size=4, eval_strategy="epoch", max_steps=2, dtype="float32")
    for machine in suite.launch(flags | {"sample_prompts": prompts, "sample_max_new_tokens": 4}):
        machine.succeed()
    printed = run(
        [BINARY, "generate", str(flags["output_dir"]), "--json", "--max_new_tokens=4", f"--prompt_file={prompts}"]
    )
    generated = [json.loads(line)["tokens"] for line in printed.splitlines() if line.startswith("{")]
    sampled = [each["tokens"] for each in events(flags, "samples")[-1]["samples"]]
    suite.tally.expect(len(sampled) == 3 and sampled == generated, f"two hosts sample {sampled}")

    logged = [log["metrics"]["eval_loss"] for log in events(flags, "log") if "eval_loss" in log["metrics"]][-1]
    scoring = flags | {"model_name_or_path": flags["output_dir"], "do_train": False, "do_eval": True}
    table, other = (machine.succeed() for machine in suite.launch(scoring))
    shown = ["eval_loss", f"{logged:.4f}"] in map(str.split, table.splitlines())
    suite.tally.expect(shown and "eval_loss" not in other, f"machine 0 alone prints the logged loss, {logged:.4f}")


def long_job(suite: Suite, **more: object) -> Flags:
    """Returns the flags of a job that is long enough to be interrupted after its first checkpoint."""
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_length": 12}
    saving = {"save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": True}
    return suite.flags() | batch | saving | {"max_steps": 20} | more


def running(suite: Suite, flags: Flags) -> list[Process]:
    machines = suite.launch(flags)
    until(lambda: events(flags, "saved"), machines[0])
    return machines


def expect_resumed(suite: Suite, what: str, flags: Flags, machines: list[Process]) -> None:
    for machine in machines:
        machine.succeed()
    unbroken = flags | {"output_dir": suite.flags()["output_dir"], "save_strategy": "no"}
    for machine in suite.launch(unbroken):
        machine.succeed()
    step = events(flags, "start")[-1]["resumed_from"]
    same = weights(flags) == weights(unbroken)
    suite.tally.expect(bool(step) and same, f"{what}: resumed from step {step}, and ends on an unbroken job's bits")


def lost_link(suite: Suite) -> None:
    for device, strategy in sample(DEVICES_AND_STRATEGIES, 1, "devices that lose the link"):
        flags = long_job(suite, device=device, fsdp_sharding_strategy=strategy)
        # The simulator's NCCL does not use the link, so only a job with no end is sure to meet the outage. The
        # learning rate is constant, so that the job may be given its end afterwards.
        flags |= {"lr_scheduler_type": "constant", "ddp_timeout": 12}
        machines = running(suite, flags | {"max_steps": 10**6, "save_total_limit": 2})
        suite.hosts[1].ip(f"link set {LINK} down")
        try:
            endings = [machine.finish() for machine in machines]
        finally:
            suite.hosts[1].ip(f"link set {LINK} up")
        for ended, other in zip(endings, reversed(suite.hosts), strict=True):
            # 1 is the status of a rank that had to be ended from another thread.
            status = FAILED if ended.status == FAILED else RANK_DIED
            suite.expect_error(f"lost link on {device}", ended, status, "lost contact with rank", other.address)
        newest = max(int(path.name.split("-")[1]) for path in flags["output_dir"].glob("checkpoint-*"))
        flags |= {"max_steps": newest + 2, "ddp_timeout": TIMEOUT_SECONDS}
        expect_resumed(suite, f"lost link on {device}", flags, suite.launch(flags))


def a_rank_of(host: Host) -> int:
    return max(pid for pid in host.pids() if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"\0rank\0"))


def faults(suite: Suite) -> None:
    flags = long_job(suite, max_restarts=1)
    machines = running(suite, flags)
    os.kill(a_rank_of(suite.hosts[1]), signal.SIGKILL)
    expect_resumed(suite, "a killed rank, with --max_restarts", flags, machines)
    told = ["ended before the job was done", "was killed by SIGKILL"]
    for machine, words in zip(machines, told, strict=True):
        suite.tally.expect(words in machine.output(), f"no {words!r} in {machine.output()}", quiet=True)

    machines = running(suite, long_job(suite) | {"max_steps": 10**6})
    suite.tally.expect("29500" not in suite.hosts[0].listeners(), "the rendezvous has stopped listening")
    machines[1].popen.terminate()
    for machine in machines:
        ended = machine.finish()
        says_saved = ended.output.count("which is saved in") == 1 and "error: " not in ended.output
        holds = ended.status == 128 + signal.SIGTERM and says_saved
        suite.tally.expect(holds, "SIGTERM to machine 1 saves, and is no error" + ("" if holds else f": {ended}"))

    machines = running(suite, long_job(suite, ddp_timeout=8) | {"max_steps": 10**6})
    os.kill(a_rank_of(suite.hosts[1]), signal.SIGSTOP)
    for machine in machines:
        ended = machine.finish()
        suite.expect_error("a stuck rank", ended, ended.status or FAILED, "--ddp_timeout")


def differences(suite: Suite) -> None:
    flags = suite.flags()
    first, second = suite.launch(flags, {"learning_rate": 0.5})
    suite.expect_error("other flags", second.finish(), FAILED, "refused this machine", "--learning_rate")
    places = [line.split()[3] for line in suite.hosts[0].listeners().splitlines()]
    suite.tally.expect(places == [f"{suite.hosts[0].address}:29500"], f"it listens on the named address: {places}")
    modes = [path.stat().st_mode & 0o777 for path in flags["output_dir"].glob(".rendezvous*")]
    suite.tally.expect(modes == [0o600], "its secret is its owner's alone")
    suite.expect_parity("and then the right ones", flags, [first, suite.start(1, flags)])
    suite.tally.expect(not list(flags["output_dir"].glob(".rendezvous*")), "the secret is gone", quiet=True)

    data, model = suite.folder / "other.jsonl", suite.folder / "other-model"
    data.write_text("".join(flags["dataset_name"].read_text().splitlines(keepends=True)[1:]))
    shutil.copytree(flags["model_name_or_path"], model)
    tensors = bytearray((model / "model.safetensors").read_bytes())
    tensors[-2] ^= 1
    (model / "model.safetensors").write_bytes(tensors)
    for flag, value, words in [
        ("dataset_name", data, "differs from machine 0 in the training data;"),
        ("model_name_or_path", model, "differs from machine 0 in the model's weights;"),
        ("dataset_name", suite.folder / "absent.jsonl", "absent.jsonl"),
        ("output_dir", suite.folder / "elsewhere", "is not shared"),
    ]:
        flags = suite.flags(ddp_timeout=8)
        for machine in suite.launch(flags, {flag: value}):
            suite.expect_error(f"another --{flag}", machine.finish(), FAILED, words)
        suite.tally.expect(not events(flags, "start"), "it is found before the run begins", quiet=True)


PARTS = {
    part.__name__: part
    for part in [parity, same_bits, torchrun, mpirun, gpus, preferences, judging, lost_link, faults, differences]
}


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    names = named_parts(PARTS)
    # SIGTERM raises an exception, so that the hosts are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with scratch() as folder, two_hosts() as hosts:
        suite = Suite(hosts, folder)
        os.environ |= {"SHARDTUNE_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
        for name in names:
            began = time.monotonic()
            with suite.tally.attempt(name):
                PARTS[name](suite)
            left = [pid for host in hosts for pid in host.kill_leftovers()]
            suite.tally.expect(not left, f"== {name} left no process behind ({time.monotonic() - began:.0f} s)")
    suite.tally.exit()


if __name__ == "__main__":
    main()
