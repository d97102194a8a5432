#!/usr/bin/env python3
"""Runs weft and PyTorch in turn on the same training steps, and prints their speed and memory side by side.

For each row PyTorch first tries its settings, and keeps the fastest. The two sides then alternate, and each figure is
the median of its runs. Memory is summed over ranks, with default settings on both sides. On a CPU it is the peak above
the idle process, and on a GPU the most that was allocated at once. In f32 on a CPU, where JAX is the faster peer, it
takes its turn too.

The GEMM limit is the model's matrix FLOPs at the best GEMM rate that weft, oneDNN or PyTorch reaches here.

Rows with 8-bit products are not the same work, so they get a table of their own, beside both sides' bf16.
"""

import argparse
import itertools
import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report import Report, Result

BENCH = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
# Keeps freed memory in the heap, on huge pages: PyTorch on a CPU is up to a fifth faster.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
Json = dict[str, Any]
Settings = tuple[str, ...]  # "allocator", and options of torch_peer.py without their dashes.


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    seq: int
    dtype: str = "bf16"
    dp: int = 1
    tp: int = 1
    processes: bool = False  # weft has a process for each rank, as PyTorch always has, rather than a thread.
    compiling_pays: bool = False
    with_jax: bool = False
    gemm_dtype: str = ""  # weft's alone.

    @property
    def ranks(self) -> int:
        return self.dp * self.tp

    @property
    def mesh(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in (("dp", self.dp), ("tp", self.tp)) if size > 1) or "dp=1"

    @property
    def work(self) -> str:
        return f"{self.model}-{self.batch}x{self.seq}-{self.dtype}-{re.sub('[=,]', '', self.mesh)}"

    @property
    def name(self) -> str:
        return self.work + "-tcp" * self.processes + f"-{self.gemm_dtype}" * bool(self.gemm_dtype)

    @property
    def label(self) -> str:
        mesh = self.mesh if self.ranks > 1 else "one rank"
        return f"{self.model}, {self.batch} x {self.seq}, {self.dtype}, {mesh}" + ", TCP" * self.processes


# Rows that differ only in `processes` or `gemm_dtype` are neighbours, and share PyTorch's runs.
GRID = {
    "cpu": [
        Row("small", 8, 256),
        Row("small", 8, 256, gemm_dtype="int8"),
        Row("small", 8, 256, dp=2),
        Row("small", 8, 256, dp=2, gemm_dtype="int8"),
        Row("small", 8, 256, dp=2, processes=True),
        Row("small", 8, 256, tp=2),
        Row("small", 8, 256, tp=2, gemm_dtype="int8"),
        Row("small", 8, 256, tp=2, processes=True),
        Row("small", 8, 256, dp=2, tp=2, compiling_pays=True),
        Row("small", 8, 256, "f32", dp=2, with_jax=True),
        Row("small", 2, 2048, dp=2),
        Row("medium", 4, 512, dp=2),
        Row("medium", 4, 512, dp=2, gemm_dtype="int8"),
        Row("medium", 4, 512, tp=2),
        Row("medium", 4, 512, tp=2, gemm_dtype="int8"),
        Row("tiny", 8, 128, dp=2, tp=2),
        Row("tiny", 8, 128, dp=2, tp=2, processes=True),
    ],
    "cuda": [
        Row("large", 8, 2048, compiling_pays=True),
        Row("large", 8, 2048, compiling_pays=True, gemm_dtype="fp8"),
        Row("medium", 32, 1024, compiling_pays=True),
        Row("medium", 32, 1024, compiling_pays=True, gemm_dtype="fp8"),
        Row("small", 8, 256, compiling_pays=True),
    ],
}


class RunFailed(Exception):
    pass


def run_together(command: Sequence[object], variables: Sequence[dict[str, str]], timeout: float = math.inf) -> str:
    """Runs a copy of `command` with each set of variables, and returns their output. One failure ends them all."""
    words = [str(word) for word in command]
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile("a+") as output, tempfile.TemporaryFile("a+", errors="replace") as errors:
        copies = [subprocess.Popen(words, env=os.environ | own, stdout=output, stderr=errors) for own in variables]
        try:
            while None in (statuses := [copy.poll() for copy in copies]) and not any(statuses):
                if time.monotonic() > deadline:
                    raise RunFailed(f"{shlex.join(words)} took more than {timeout:g} s.")
                time.sleep(0.1)
        finally:
            for copy in copies:
                copy.kill()
                copy.wait()
        output.seek(0)
        errors.seek(0)
        if any(statuses):
            raise RunFailed(f"{shlex.join(words)} failed:\n{errors.read()[-2000:]}")
        # A figure must not be credited in silence to a library that weft fell back from.
        sys.stderr.writelines(line for line in errors if "weft: falling back" in line)
        return output.read()


@dataclass
class Comparison:
    args: argparse.Namespace

    def work_options(self, row: Row) -> list[object]:
        quick = self.args.device == "cuda" or row.model == "tiny"
        steps = ["--warmup", 3 if quick else 2, "--steps", self.args.steps or (10 if quick else 3)]
        return ["--device", self.args.device, "--dtype", row.dtype, "--batch", row.batch, "--seq", row.seq, *steps]

    def run_weft(self, row: Row, *options: str, **variables: str) -> Json:
        launcher = [self.args.bin / "weft", "launch", "--nproc-per-node", row.ranks, "--"] if row.processes else []
        with tempfile.NamedTemporaryFile("r") as out:
            command = [self.args.bin / "step_bench", "--model", row.model, "--mesh", row.mesh, *self.work_options(row)]
            command += ["--gemm-dtype", row.gemm_dtype] if row.gemm_dtype else []
            command = [*launcher, *command, *options, f"--benchmark_out={out.name}"]
            run_together(command, [variables], self.args.timeout)
            return dict(json.load(out))

    def run_torch(self, row: Row, settings: Settings, shape: str = "") -> Json:
        command = [self.args.python, BENCH / "torch_peer.py", "--dp", row.dp, "--tp", row.tp, *self.work_options(row)]
        command += [f"--{setting}" for setting in settings if setting != "allocator"]
        command += ["--shape", shape] if shape else []
        threads = max(1, CORES // row.ranks)
        shared = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
        shared |= ALLOCATOR if "allocator" in settings else {}
        with tempfile.TemporaryDirectory() as folder:
            command += ["--threads", threads, "--rendezvous", f"file://{folder}/store"]
            ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(row.ranks)]
            return dict(json.loads(run_together(command, ranks, self.args.timeout).splitlines()[-1]))

    def run_jax(self, row: Row, shape: str) -> Json:
        command = [self.args.python, BENCH / "jax_peer.py", "--shape", shape, *self.work_options(row)]
        return dict(json.loads(run_together(command, [ALLOCATOR], self.args.timeout).splitlines()[-1]))

    def torch_candidates(self, row: Row) -> list[Settings]:
        """The defaults, then every tuning at once; or with --all-settings, each mixture."""
        cpu = self.args.device == "cpu"
        tunings: list[list[Settings]] = [[("allocator",)]] if cpu else []
        # On one GPU, leaving FSDP out saves all that keeping its weights gathered would, and a trial is costly.
        sharding: list[Settings] = [("keep-gathered",)] if cpu or row.ranks > 1 else []
        tunings.append([*sharding, ("no-fsdp",)] if row.ranks == 1 else sharding)
        if self.args.all_settings:
            tunings = [[(), *choices] for choices in tunings]
        candidates = [tuple(itertools.chain(*mixture)) for mixture in itertools.product(*tunings)]
        if self.args.compile == "always" or (self.args.compile == "auto" and row.compiling_pays):
            modes = ["compile=default"] if cpu else ["compile=default", "compile=reduce-overhead"]
            bases = candidates if self.args.all_settings else candidates[-1:]
            candidates += [(*base, mode) for base in bases for mode in modes]
        return list(dict.fromkeys([(), *candidates]))

    def try_torch_settings(self, row: Row, shape: str) -> tuple[dict[Settings, Json], dict[str, str]]:
        """The results of the settings that ran, and the errors of those that didn't."""
        trials, failures = {}, {}
        for settings in self.torch_candidates(row):
            try:
                trials[settings] = self.run_torch(row, settings, shape)
            except RunFailed as failure:
                if not settings:
                    raise
                print(f"PyTorch can't run with {describe(settings)}: {failure}", file=sys.stderr)
                failures[describe(settings)] = str(failure)
        return trials, failures

    def compare(self, rows: list[Row], gflops: float) -> list[Result]:
        """`rows` are the same work."""
        ours = {}
        for row in rows:
            try:
                ours[row] = [self.run_weft(row)]
            except RunFailed as failure:
                if f"{row.gemm_dtype} products need" not in str(failure):
                    raise
                print(f"{row.name} is left out, since this machine has no {row.gemm_dtype}.", file=sys.stderr)
        if not (rows := list(ours)):
            return []
        context = ours[rows[0]][0]["context"]
        trials, failures = self.try_torch_settings(rows[0], context["shape"])
        best = max(trials, key=lambda settings: trials[settings]["tokens/s"])
        theirs, jax = [trials[best]], []
        for turn in range(self.args.rounds):
            if turn > 0:
                for row in rows:
                    ours[row].append(self.run_weft(row))
                theirs.append(self.run_torch(rows[0], best, context["shape"]))
            if rows[0].with_jax:
                jax.append(self.run_jax(rows[0], context["shape"]))
        return [
            Result(
                name=row.name,
                label=row.label,
                in_mean=row.model != "tiny" and not row.processes and not row.gemm_dtype,
                gemm_dtype=row.gemm_dtype,
                weft_runs=[run["benchmarks"][0]["tokens/s"] for run in runs],
                torch_runs=[run["tokens/s"] for run in theirs],
                torch_settings=describe(best),
                torch_trials={describe(settings): trial["tokens/s"] for settings, trial in trials.items()},
                torch_failures=failures,
                limit=gflops * 1e9 / float(context["flops_per_token"]),
                weft_mib=max(run["benchmarks"][0]["peak_MiB"] for run in runs),
                torch_mib=trials[()]["peak_MiB"],
                jax_runs=[run["tokens/s"] for run in jax],
            )
            for row, runs in ours.items()
        ]

    def gemm_row(self, dtype: str) -> Row:
        """A rank for each core shares nothing, which no threaded GEMM beats."""
        return Row("tiny", 1, 1, dtype, dp=CORES if self.args.device == "cpu" else 1)

    def gemm_gflops(self, dtype: str) -> float:
        """The best rate of weft's GEMM and oneDNN's on square matrices."""
        runs = [
            self.run_weft(self.gemm_row(dtype), "--gemm", "--benchmark_min_time=0.2", WEFT_CPU_GEMM=gemm)
            for gemm in (("own", "onednn") if self.args.device == "cpu" else ("own",))
        ]
        return max(float(result["GFLOP/s"]) for run in runs for result in run["benchmarks"])

    def measure_machine(self, dtypes: set[str]) -> Report:
        cpu = self.args.device == "cpu"
        rates = {}
        for dtype in sorted(dtypes):
            theirs = self.run_torch(self.gemm_row(dtype), ("gemm",))
            rates[dtype] = max(theirs["GFLOP/s"], self.gemm_gflops(dtype))
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
        hardware = f"{CORES} cores of {processor[0]}" if cpu else theirs["gpu"]
        return Report(f"{hardware}, PyTorch {theirs['torch']}", rates)


def describe(settings: Settings) -> str:
    return ", ".join(settings) or "defaults"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=GRID, default="cpu")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--steps", type=int, help="timed steps in a run (default: 3, or 10 where they are short)")
    parser.add_argument(
        "--compile",
        choices=("auto", "always", "never"),
        default="auto",
        help="whether PyTorch tries torch.compile (auto: on the rows where it is known to pay)",
    )
    parser.add_argument("--all-settings", action="store_true", help="PyTorch tries every mixture of its settings")
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds that one run may take")
    parser.add_argument("--python", help="one that has PyTorch, and JAX for f32 (default: installs them)")
    parser.add_argument("--bin", type=Path, help="the folder with weft and step_bench (default: builds them)")
    parser.add_argument("--out", type=Path, default=BENCH.parent / "build", help="for comparison.md, .json and .svg")
    args = parser.parse_args()
    if args.rounds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    args.rows = [row for row in GRID[args.device] if re.search(args.rows, row.name)]
    if not args.rows:
        parser.error("no row matches; --list prints their names")
    return args


def prepare(args: argparse.Namespace) -> None:
    scripts = BENCH.parent / "scripts"
    if args.bin is None:
        subprocess.run([scripts / "build", "weft_cli", "step_bench"], check=True, stdout=sys.stderr)
        args.bin = BENCH.parent / "build" / "bin"
    if args.python is None:
        subprocess.run([scripts / "install", "compare"], check=True, stdout=sys.stderr)
        packages = ["torch", "numpy", *["jax"] * (args.device == "cpu")]
        args.python = subprocess.check_output([scripts / "venv", "peer", *packages], text=True).strip() + "/python"


def main() -> None:
    args = parse_arguments()
    if args.list:
        print("\n".join(row.name for row in args.rows))
        return
    prepare(args)
    comparison = Comparison(args)
    report = comparison.measure_machine({row.dtype for row in args.rows})
    for _, group in itertools.groupby(args.rows, lambda row: row.work):
        rows = list(group)
        for result in comparison.compare(rows, report.gemm_gflops[rows[0].dtype]):
            print(f"{result.name}: {result.weft:,.0f} tokens/s, {result.ratio:.2f}x PyTorch", file=sys.stderr)
            report.results.append(result)
        report.write(args.out)
    print(report.markdown(), end="")


if __name__ == "__main__":
    try:
        main()
    except (RunFailed, OSError, re.error, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
