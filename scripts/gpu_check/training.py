"""The stages that run `weft train`, and judge its losses."""

import contextlib
import json
import socket
import statistics
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from stage import ROOT, Command, Failed, Stage, positive

# The largest relative differences in loss and in gradient norm between runs of ten steps.
TOLERANCES = {"f32": (2e-5, 2e-4), "bf16": (5e-3, 3e-2)}
LOSS_TO_REACH = 2.0
ON_GPU = ["--device", "cuda"]
OUR_KERNELS = ["--linear", "custom", "--no-cudnn"]
FAKE_DEVICES = [*ON_GPU, "--mesh", "dp=2,tp=2"]
# With one sequence, every cp axis cuts it. Over 3 ranks, two of them read the same KV head.
LONG_CONTEXT: Command = ["--batch", 1, "--seq", 1024, "--rope-scaling", "yarn", "--rope-factor", 4]
# NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over loopback.
AS_SEPARATE_HOSTS = [
    *("env", "NCCL_NET=Socket", "NCCL_SOCKET_IFNAME=lo", "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"),
    *("NCCL_NVLS_ENABLE=0", "NCCL_MNNVL_ENABLE=0", "NCCL_PROTO=Simple", "NCCL_DEBUG=WARN"),
    *("sh", "-c", 'NCCL_HOSTID="weft-$RANK" exec "$@"', "sh"),
]
Metrics = list[dict[str, Any]]


def train_command(stage: Stage, metrics: Path, options: Command) -> Command:
    """Ten steps of `tiny` on weft's own headers, unless `options` say otherwise."""
    command = [stage.bin / "weft", "train", "--model", "tiny", "--batch", 8, "--seq", 128, "--steps", 10]
    data = [] if "--data" in options else ["--data", *sorted(ROOT.glob("kernels/*.h"))]
    return [*command, *data, "--no-save", "--metrics", metrics, "--timeout", 20 * stage.session.patience, *options]


def train(stage: Stage, label: str, options: Command, launcher: Command = (), seconds: float = 30) -> Metrics:
    """Fails unless every step has a finite loss and a finite gradient that is not zero."""
    path = stage.file(label, ".jsonl")
    log = stage.run(label, [*launcher, *train_command(stage, path, options)], seconds)
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    if not steps:
        raise Failed("no step was reported", log)
    for step in steps:
        for key in ("loss", "grad_norm"):
            positive(step[key], f"{key} at step {step['step']} of {label}")
    return steps


def compare_runs(ours: Metrics, theirs: Metrics, tolerances: tuple[float, float]) -> str:
    loss, norm = (
        max(abs(a[key] / b[key] - 1) for a, b in zip(ours, theirs, strict=True)) for key in ("loss", "grad_norm")
    )
    detail = f"loss within {loss:.1e}, gradient norm within {norm:.1e}"
    if loss > tolerances[0] or norm > tolerances[1]:
        raise Failed(f"{detail}; {tolerances[0]:.0e} and {tolerances[1]:.0e} are allowed")
    return detail


def check_against_one_gpu(
    stage: Stage, dtype: str, runs: Mapping[str, tuple[Command, Command]], work: str = "", shared: Command = ()
) -> None:
    """`runs` gives each run's options and launcher. All runs also get the options in `shared`, which `work` names."""
    title = f"{work}, {dtype}" if work else dtype
    shared = [*shared, "--dtype", dtype]
    one_gpu = cache(lambda: train(stage, f"{title} on one GPU", [*shared, *ON_GPU]))

    def compare(name: str) -> str:
        expected = one_gpu()
        options, launcher = runs[name]
        ours = train(stage, f"{title}, {name}", [*shared, *options], launcher, 45 if launcher else 30)
        return compare_runs(ours, expected, TOLERANCES[dtype])

    for name in runs:
        stage.check(f"{title}, {name}, against one GPU", partial(compare, name))


def describe_rate(stage: Stage, label: str, options: Command) -> str:
    steps = train(stage, label, [*ON_GPU, *options], seconds=40)
    rate = statistics.median(positive(step["tokens_per_second"], "tokens_per_second") for step in steps)
    return f"{rate:,.0f} tokens/s"


def as_processes(stage: Stage, count: int) -> Command:
    """A launcher for ranks that share the GPU and talk over real NCCL."""
    return [stage.bin / "weft", "launch", "--nproc-per-node", count, "--", *AS_SEPARATE_HOSTS]


def first_run(stage: Stage, linear: str) -> str:
    steps = train(stage, f"tiny {linear}", [*ON_GPU, "--linear", linear, "--steps", 30])
    detail = f"the loss went from {steps[0]['loss']:.3f} to {steps[-1]['loss']:.3f} in {len(steps)} steps"
    if steps[-1]["loss"] > 0.9 * steps[0]["loss"]:
        raise Failed(f"{detail}, and should have fallen by a tenth")
    return detail


def training(stage: Stage) -> None:
    """Training on one GPU against the CPU and against fake devices, and then the same on our own kernels."""
    for runs in (
        {"the CPU": ["--device", "cpu"], "fake dp=2,tp=2": FAKE_DEVICES},
        {"our kernels": [*ON_GPU, *OUR_KERNELS], "our kernels on fake dp=2,tp=2": [*FAKE_DEVICES, *OUR_KERNELS, "--async-tp", "on"]},
    ):
        for dtype in ("bf16", "f32"):
            check_against_one_gpu(stage, dtype, {name: (options, ()) for name, options in runs.items()})

    for dtype in ("bf16", "f32"):
        check_against_one_gpu(stage, dtype, {"fake cp=3": ([*ON_GPU, "--mesh", "cp=3"], ())}, "long context", LONG_CONTEXT)

    def repeat() -> str:
        first, second = (train(stage, name, [*FAKE_DEVICES, "--deterministic"]) for name in ("once", "again"))
        return compare_runs(first, second, (0, 0))

    stage.check("bf16, --deterministic, twice", repeat)


def muon(stage: Stage) -> None:
    """Muon on one GPU against the CPU, fake devices, our own kernels and real NCCL."""
    runs: dict[str, tuple[Command, Command]] = {
        "the CPU": (["--device", "cpu"], ()),
        "fake replicate=2,dp=2": ([*ON_GPU, "--mesh", "replicate=2,dp=2"], ()),
        "our kernels on fake dp=2,tp=2": ([*FAKE_DEVICES, *OUR_KERNELS], ()),
        "NCCL on dp=2": ([*ON_GPU, "--mesh", "dp=2"], as_processes(stage, 2)),
    }
    for dtype in ("bf16", "f32"):
        check_against_one_gpu(stage, dtype, runs, "Muon", ["--optimizer", "muon"])


def learning(stage: Stage) -> None:
    """`small` in bf16 brings the loss on --text under 2.0, on one GPU and on fake devices."""

    def learn(name: str, devices: Command) -> str:
        options = ["--model", "small", "--data", stage.session.text, "--dtype", "bf16"]
        steps = train(stage, name, [*options, "--batch", 16, "--seq", 256, "--steps", 500, *devices], seconds=60)
        loss = statistics.fmean(step["loss"] for step in steps[-20:])
        detail = (
            f"the loss went from {steps[0]['loss']:.2f} to {loss:.2f}, the mean of the last 20 of {len(steps)} steps"
        )
        if loss >= LOSS_TO_REACH:
            raise Failed(f"{detail}; it must end under {LOSS_TO_REACH}")
        return detail

    if stage.session.text is None:
        stage.report("small, bf16", "skipped", "give --text")
        return
    for name, devices in {"one GPU": ON_GPU, "fake dp=2,tp=2": FAKE_DEVICES}.items():
        stage.check(f"small, bf16, {name}", partial(learn, name, devices))


def free_loopback_port() -> int:
    """Fails if the loopback interface is down, as it can be on an isolated machine."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname(), 5):
            return int(server.getsockname()[1])
    except OSError as error:
        raise Failed(f"{error}. NCCL and PyTorch need loopback; `ip link set lo up` brings it up") from error


def kill_a_rank(stage: Stage) -> str:
    """The ranks have no launcher, which would end the survivor before it had to abort NCCL by itself."""
    metrics = stage.file("killed rank", ".jsonl")
    command = [*AS_SEPARATE_HOSTS, *train_command(stage, metrics, [*ON_GPU, "--mesh", "dp=2", "--steps", 1_000_000])]
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = str(free_loopback_port())

    def is_replaying() -> bool:
        return metrics.exists() and metrics.read_text().count("\n") >= 3

    with contextlib.ExitStack() as stack:
        survivor, victim = (
            stack.enter_context(
                stage.start(f"killed rank, rank {rank}", command, True, RANK=rank, LOCAL_RANK=rank, **job)
            )
            for rank in "01"
        )
        stage.wait_until(lambda: is_replaying() or survivor.ended() or victim.ended(), 30, survivor.log)
        for process in (victim, survivor):
            if process.ended():
                raise Failed("a rank ended before it was killed", process.log)
        victim.kill()
        stage.wait_until(survivor.ended, 35, survivor.log)
    survivor.expect_status(1)
    return survivor.log.read_text(errors="replace").strip().splitlines()[-1][:200]


def over_nccl(stage: Stage, mesh: str, count: int) -> dict[str, tuple[Command, Command]]:
    """A run for `check_against_one_gpu`, with a process for each rank."""
    return {mesh: ([*ON_GPU, "--mesh", mesh], as_processes(stage, count))}


def nccl(stage: Stage) -> None:
    """Real NCCL between processes on one GPU, with even and uneven shards, two axes, and a rank that is killed."""
    processes = partial(over_nccl, stage)
    check_against_one_gpu(stage, "f32", processes("dp=2", 2) | processes("dp=3", 3))
    check_against_one_gpu(stage, "bf16", processes("tp=2", 2) | processes("pp=2", 2))
    check_against_one_gpu(stage, "bf16", processes("cp=2", 2), "long context", LONG_CONTEXT)
    stage.check("dp=2, rank 1 killed while graphs replay", partial(kill_a_rank, stage))
    check_against_one_gpu(stage, "f32", processes("dp=2,tp=2", 4))
