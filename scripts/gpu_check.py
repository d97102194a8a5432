#!/usr/bin/env python3
"""Checks weft's CUDA back end on a GPU in under ten minutes, and ends with one table.

It runs in a checkout after scripts/build, or in the bundle that scripts/gpu-bundle makes. It goes on past a failure,
and exits with 0 only if every check passed. Start it with the Python that has PyTorch.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GPU_TESTS = "*cuda*:*Cuda*:*nccl*:*Nccl*:*gpu*:*Gpu*"
# The largest relative differences in loss and in gradient norm between runs of ten steps.
TOLERANCES = {"f32": (2e-5, 2e-4), "bf16": (5e-3, 3e-2)}
# NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over loopback.
AS_SEPARATE_HOSTS = [
    *("env", "NCCL_NET=Socket", "NCCL_SOCKET_IFNAME=lo", "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1"),
    *("NCCL_NVLS_ENABLE=0", "NCCL_MNNVL_ENABLE=0", "NCCL_PROTO=Simple", "NCCL_DEBUG=WARN"),
    *("sh", "-c", 'NCCL_HOSTID="weft-$RANK" exec "$@"', "sh"),
]
# Batch, seq, micro-batch (0 for the whole batch), and the target in tokens/s where there is one.
STEPS = {
    "small": (8, 256, 0, None),
    "large": (8, 2048, 0, None),
    "qwen2.5-0.5b": (512, 1024, 32, 170_000),
    "qwen2.5-1.5b": (512, 1024, 8, 64_000),
}


class Failed(Exception):
    pass


@dataclass
class Row:
    check: str
    result: str  # "passed", "FAILED", or "measured" for a figure that has no pass mark.
    detail: str


def attempt(check: str, body: Callable[[], str]) -> Row:
    """`body` returns the details of a success."""
    try:
        return Row(check, "passed", body())
    except (Failed, OSError, ValueError, LookupError) as error:
        return Row(check, "FAILED", str(error))


@dataclass
class Stage:
    """Runs a stage's commands, each with its own log, until the stage's time is up."""

    name: str
    bin: Path
    out: Path
    deadline: float

    def file(self, check: str, suffix: str) -> Path:
        return self.out / f"{self.name}-{check.replace(' ', '-')}.{suffix}"

    def fresh_file(self, check: str, suffix: str) -> Path:
        """An earlier run's results must not pass for this one's."""
        path = self.file(check, suffix)
        path.unlink(missing_ok=True)
        return path

    def run(self, check: str, command: Sequence[object], one_gpu: bool = True) -> None:
        words = [str(word) for word in command]
        first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        variables = os.environ | (first_gpu if one_gpu else {})
        log = self.file(check, "log")
        with log.open("w") as output:
            print("$", shlex.join(words), file=output, flush=True)
            process = subprocess.Popen(
                words, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True
            )
            try:
                while (status := process.poll()) is None:
                    if time.monotonic() > self.deadline:
                        raise Failed(f"out of time ({log.name})")
                    time.sleep(0.05)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            last = log.read_text(errors="replace").strip().splitlines()[-1]
            raise Failed(f"exit status {status}: {last[:160]} ({log.name})")

    def together(self, check: Callable[[str], str], names: Sequence[str]) -> list[Row]:
        with ThreadPoolExecutor(len(names)) as pool:
            try:
                return list(pool.map(lambda name: attempt(name, partial(check, name)), names))
            except BaseException:
                self.deadline = 0  # Ends the other commands, after Ctrl-C say.
                raise


def run_tests(stage: Stage, check: str, command: Sequence[object], pattern: str) -> str:
    """Says how many tests passed; empty if none matches."""
    report = stage.fresh_file(check, "json")
    try:
        stage.run(check, [*command, f"--gtest_filter={pattern}", f"--gtest_output=json:{report}"], one_gpu=False)
    finally:
        suites = json.loads(report.read_text())["testsuites"] if report.exists() else []
        tests = {f"{test['classname']}.{test['name']}": test for suite in suites for test in suite["testsuite"]}
        if failures := [name for name, test in tests.items() if "failures" in test]:
            raise Failed(f"{len(failures)} of {len(tests)} tests failed, first {failures[0]}")
    skipped = {name for name, test in tests.items() if test["result"] == "SKIPPED"}
    # Without a GPU the device suite skips, and must not pass for having done so.
    if (on_gpu := {name for name in tests if name.endswith("/cuda_custom")}) and on_gpu <= skipped:
        raise Failed("no test ran on a GPU")
    return f"{len(tests) - len(skipped)} tests, and {len(skipped)} skipped" if tests else ""


def suite(stage: Stage) -> Iterator[Row]:
    """The tests that use a GPU."""
    programs = sorted({"kernels_test", *(path.name for path in stage.bin.glob("*_test"))})
    rows = stage.together(lambda name: run_tests(stage, name, [stage.bin / name], GPU_TESTS), programs)
    yield from (row for row in rows if row.detail)


def sanitizer(stage: Stage) -> Iterator[Row]:
    """Our own kernels under compute-sanitizer."""
    # The machine's own is the likeliest to suit its driver.
    places = [*os.get_exec_path(), "/usr/local/cuda/bin", str(ROOT / "sanitizer")]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places)) or "compute-sanitizer"

    def check(tool: str) -> str:
        command = [program, "--tool", tool, "--error-exitcode", 1, stage.bin / "kernels_test"]
        return run_tests(stage, tool, command, "*/cuda_custom")

    yield from stage.together(check, ["memcheck", "racecheck", "synccheck"])


def train(stage: Stage, name: str, dtype: str, options: Sequence[object], launcher: Sequence[object] = ()) -> Path:
    metrics = stage.fresh_file(name, "jsonl")
    command = [stage.bin / "weft", "train", "--model", "tiny", "--data", *sorted(ROOT.glob("kernels/*.h"))]
    command += ["--batch", 8, "--seq", 128, "--steps", 10, "--dtype", dtype, "--metrics", metrics, "--timeout", 30]
    stage.run(name, [*launcher, *command, *options])
    return metrics


def compare_runs(ours: Path, theirs: Path, tolerances: tuple[float, float]) -> str:
    runs = [[json.loads(line) for line in path.read_text().splitlines()] for path in (ours, theirs)]
    worst = []
    for key in ("loss", "grad_norm"):
        errors = [abs((a[key] or math.nan) / b[key] - 1) for a, b in zip(*runs, strict=True)]
        worst.append(max(errors, key=lambda error: math.inf if math.isnan(error) else error))
    detail = f"loss within {worst[0]:.1e}, gradient norm within {worst[1]:.1e}"
    if not all(error <= tolerance for error, tolerance in zip(worst, tolerances, strict=True)):
        raise Failed(f"{detail}; {tolerances[0]:.0e} and {tolerances[1]:.0e} are allowed")
    return detail


def against_one_device(
    stage: Stage, dtype: str, runs: dict[str, tuple[Sequence[object], Sequence[object]]]
) -> Iterator[Row]:
    """`runs` gives each run's options and launcher."""
    one: list[Path] = []

    def check(name: str) -> str:
        if not one:
            one.append(train(stage, f"{dtype} one GPU", dtype, ["--device", "cuda"]))
        return compare_runs(train(stage, f"{dtype} {name}", dtype, *runs[name]), one[0], TOLERANCES[dtype])

    for name in runs:
        yield attempt(f"{dtype}, {name}, against one GPU", partial(check, name))


def training(stage: Stage) -> Iterator[Row]:
    """Training on one GPU against the CPU, and against fake devices."""
    fake = ["--device", "cuda", "--mesh", "dp=2,tp=2"]
    ours = ["--linear", "custom", "--deterministic"]
    for dtype in TOLERANCES:
        runs = {
            "CPU": ["--device", "cpu"],
            "our own kernels": ["--device", "cuda", *ours],
            "fake dp=2,tp=2": fake,
            "the same on our own kernels": [*fake, *ours, "--async-tp", "on"],
        }
        yield from against_one_device(stage, dtype, {name: (options, ()) for name, options in runs.items()})

    def repeat() -> str:
        first, second = (train(stage, name, "bf16", [*fake, "--deterministic"]) for name in ("once", "again"))
        return compare_runs(first, second, (0, 0))

    yield attempt("bf16, --deterministic, twice", repeat)


def nccl(stage: Stage) -> Iterator[Row]:
    """Training over real NCCL, with 2 and with 2 x 2 processes on one GPU."""

    def processes(count: int, mesh: str) -> tuple[Sequence[object], Sequence[object]]:
        launcher = [stage.bin / "weft", "launch", "--nproc-per-node", count, "--", *AS_SEPARATE_HOSTS]
        return ["--device", "cuda", "--mesh", mesh], launcher

    yield from against_one_device(stage, "f32", {"dp=2": processes(2, "dp=2"), "dp=2,tp=2": processes(4, "dp=2,tp=2")})
    yield from against_one_device(stage, "bf16", {mesh: processes(2, mesh) for mesh in ("tp=2", "pp=2")})


def kernels(stage: Stage) -> Iterator[Row]:
    """Each kernel's bandwidth against a copy, and our GEMMs, fused kernels and attention against the default."""

    def measure(check: str, pattern: str, *options: str) -> dict[str, dict[str, float]]:
        report = stage.fresh_file(check, "json")
        command = [stage.bin / "kernels_bench", "--device", "cuda", *options, "--benchmark_min_time=0.05"]
        stage.run(check, [*command, f"--benchmark_filter={pattern}/bf16", f"--benchmark_out={report}"])
        return {result["name"].split("/bf16")[0]: result for result in json.loads(report.read_text())["benchmarks"]}

    default = measure("default", "", "--linear", "cublas")
    for name, result in default.items():
        if rate := result["GB/s"]:
            yield Row(name, "measured", f"{rate:,.0f} GB/s, {rate / default['memcpy']['GB/s']:.0%} of memcpy")
    for name, result in measure("ours", "(gemm|fused|attention).*", "--linear", "custom", "--deterministic").items():
        counter, unit = ("GFLOP/s", "TFLOP/s") if result["GFLOP/s"] else ("GB/s", "TB/s")
        ours, theirs = result[counter] / 1e3, default[name][counter] / 1e3
        other = {"gemm": "cuBLASLt's", "fused": "the unfused"}.get(name.split("_")[0], "the default's")
        yield Row(name, "measured", f"ours {ours:.3g} {unit}, {ours / theirs:.0%} of {other} {theirs:.3g}")


def fusion(stage: Stage) -> Iterator[Row]:
    """Whole steps on cuBLASLt, and on our own fused linear layers."""
    for model, (batch, seq, micro_batch, target) in STEPS.items():
        rates = []
        for linear in ("cublas", "custom"):
            report = stage.fresh_file(f"{model} {linear}", "json")
            command = [stage.bin / "step_bench", "--device", "cuda", "--mesh", "dp=1", "--dtype", "bf16"]
            command += ["--model", model, "--batch", batch, "--seq", seq, "--micro-batch", micro_batch]
            # A step of many micro-batches takes seconds, and is its own average.
            command += ["--warmup", 1, "--steps", 1] if micro_batch else ["--warmup", 3, "--steps", 5]
            stage.run(f"{model} {linear}", [*command, "--linear", linear, f"--benchmark_out={report}"])
            rates.append(json.loads(report.read_text())["benchmarks"][0]["tokens/s"])
        detail = f"{rates[0]:,.0f} tokens/s on cuBLASLt, {rates[1]:,.0f} fused"
        detail += f"; the target on an H100 is {target:,}" if target else ""
        yield Row(f"{model}, {batch} x {seq}", "measured", detail)


def speed(stage: Stage) -> Iterator[Row]:
    """Training speed and memory beside PyTorch."""
    report = stage.out / "comparison.json"
    report.unlink(missing_ok=True)
    command = [sys.executable, ROOT / "bench/compare.py", "--device", "cuda", "--python", sys.executable]
    try:
        stage.run("compare", [*command, "--bin", stage.bin, "--out", stage.out, "--rounds", 1])
    finally:
        for row in json.loads(report.read_text())["results"] if report.exists() else []:
            detail = f"{row['weft']:,.0f} tokens/s: {row['weft'] / row['torch_trials']['defaults']:.2f}x eager PyTorch, "
            detail += f"{row['ratio']:.2f}x its best, in {row['weft_mib'] / row['torch_mib']:.0%} of its memory"
            yield Row(row["label"], "measured", detail)


# Each stage with its seconds. Time that a stage leaves goes to the next.
SHARES = [(training, 50), (suite, 80), (sanitizer, 70), (nccl, 50), (kernels, 30), (fusion, 80), (speed, 220)]
STAGES = {stage.__name__: (stage, seconds) for stage, seconds in SHARES}


def describe_gpu(stage: Stage) -> str:
    stage.run("nvidia-smi", ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"])
    return stage.file("nvidia-smi", "log").read_text().splitlines()[1]


def add_library_folders() -> None:
    """The bundle's own libraries come first; NVIDIA's are those given, or else PyTorch's, or else the toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    wheels = [Path(place) for place in (nvidia and nvidia.submodule_search_locations) or []]
    folders = [ROOT / "lib", os.environ.get("LD_LIBRARY_PATH")]
    folders += [folder for wheel in wheels for folder in sorted(wheel.glob("*/lib"))]
    folders += ["/usr/local/cuda/lib64"]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)


def parse_arguments() -> argparse.Namespace:
    stages = "\n".join(f"  {name:10} {stage.__doc__}" for name, (stage, _) in STAGES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"stages:\n{stages}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    programs = ROOT / "bin" if (ROOT / "bin").is_dir() else ROOT / "build/bin"
    parser.add_argument("--bin", type=Path, default=programs, help="the folder with weft's programs")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for the table and the logs")
    parser.add_argument("--seconds", type=float, help="the time for each stage, in place of its share of ten minutes")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(STAGES)}")
    if not args.bin.is_dir():
        parser.error(f"{args.bin} does not exist; run scripts/build first, or give --bin")
    return args


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    add_library_folders()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    start = deadline = time.monotonic()
    make_stage = partial(Stage, bin=args.bin.resolve(), out=args.out.resolve())
    rows = [("machine", attempt("GPU", partial(describe_gpu, make_stage("machine", deadline=start + 10))))]

    for name in args.stages or STAGES:
        checks, seconds = STAGES[name]
        deadline = time.monotonic() + args.seconds if args.seconds else deadline + seconds
        print(f"{time.monotonic() - start:4.0f} s  {checks.__doc__}", file=sys.stderr)
        try:
            for row in checks(make_stage(name, deadline=deadline)):
                rows.append((name, row))
        except (Failed, OSError, ValueError, LookupError) as error:
            rows.append((name, Row("the stage", "FAILED", str(error))))

    failures = sum(row.result == "FAILED" for _, row in rows)
    lines = ["| Stage | Check | Result | Detail |", "|---|---|---|---|"]
    lines += [f"| {name} | {row.check} | {row.result} | {row.detail.replace('|', '/')} |" for name, row in rows]
    lines += ["", f"{failures} of {len(rows)} failed, in {time.monotonic() - start:.0f} s. Logs are in {args.out}."]
    (args.out / "table.md").write_text("\n".join([*lines, ""]))
    print(*lines, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
