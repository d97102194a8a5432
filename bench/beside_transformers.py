"""Runs `weft train` and transformers_peer.py on the same work, for the scripts that compare the two."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from compare import ALLOCATOR, BENCH, Json, RunFailed, run_together


class Figures(NamedTuple):
    tokens_per_second: float
    mib: float
    filled: float  # The share of all the rows that isn't padding.

    def beside(self, theirs: "Figures") -> str:
        """Six cells of a table: both speeds and their ratio, and then the same for memory."""
        return (
            f"{self.tokens_per_second:,.0f} | {theirs.tokens_per_second:,.0f} | "
            f"{self.tokens_per_second / theirs.tokens_per_second:.2f}x | "
            f"{self.mib:,.0f} | {theirs.mib:,.0f} | {self.mib / theirs.mib:.0%}"
        )


def speed(steps: list[Json]) -> float:
    return statistics.median(step["tokens_per_second"] for step in steps[1:])


def run_weft(args: argparse.Namespace, work: list[object], folder: Path) -> Figures:
    metrics = folder / "metrics.jsonl"
    command = [
        str(word) for word in (args.bin / "weft", "train", *work, "--no-save", "--metrics", metrics, "--overwrite")
    ]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(folder)}, stdout=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0)
        banner = output.read()
    if process.returncode:
        raise RunFailed("weft train failed.")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    peak_bytes = steps[-1]["peak_bytes"] if args.device == "cuda" else usage.ru_maxrss << 10
    packed = re.search(r"([\d.]+)% full", banner)
    return Figures(speed(steps), peak_bytes / 2**20, float(packed[1]) / 100 if packed else 1)


def run_peer(args: argparse.Namespace, work: list[object]) -> Figures:
    runs = []
    for variables in [{}, ALLOCATOR] if args.device == "cpu" else [{}]:
        command = [args.python, BENCH / "transformers_peer.py", *work, *["--compile"] * args.compile]
        *steps, end = map(json.loads, run_together(command, [variables]).splitlines())
        runs.append(Figures(speed(steps), end["peak_bytes"] / 2**20, end["filled"]))
    return Figures(max(run.tokens_per_second for run in runs), min(run.mib for run in runs), runs[0].filled)


def shared_options(args: argparse.Namespace, model: Path) -> list[object]:
    """Those that both sides take."""
    work: list[object] = ["--model", model, "--device", args.device, "--dtype", args.dtype]
    return [*work, "--batch", args.batch, "--seq", args.seq, "--steps", args.steps + 1]


def parse_with_common_options(parser: argparse.ArgumentParser, batch: int, seq: int) -> argparse.Namespace:
    """Also installs transformers, unless --python has it."""
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="bf16")
    parser.add_argument("--batch", type=int, default=batch)
    parser.add_argument("--seq", type=int, default=seq)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one that is not (default: 4)")
    parser.add_argument("--compile", action="store_true", help="transformers compiles each layer")
    parser.add_argument("--python", help="one that has PyTorch, transformers and PEFT (default: installs them)")
    parser.add_argument("--bin", type=Path, default=BENCH.parent / "build" / "bin", help="weft and step_bench")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.python is None:
        install = [BENCH.parent / "scripts" / "venv", "fine-tuning-peer", "torch", "transformers", "peft"]
        args.python = subprocess.check_output([str(word) for word in install], text=True).strip() + "/python"
    return args


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except (RunFailed, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
