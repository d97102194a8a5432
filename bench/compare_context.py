#!/usr/bin/env python3
"""Times context parallelism against tensor parallelism on long sequences, and prints each rank's activations by cp.

The two meshes alternate, and each figure is the median of its runs. The batch is one sequence by default: with one for
each rank, cp would have nothing to exchange. The activations are those of `weft plan`, which are exact.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from compare import BENCH, Json, RunFailed, run_together


def work(args: argparse.Namespace, mesh: str) -> list[object]:
    shape: list[object] = ["--model", args.model, "--batch", args.batch, "--seq", args.seq]
    return [*shape, "--device", args.device, "--dtype", args.dtype, "--mesh", mesh]


def time_steps(args: argparse.Namespace, mesh: str) -> Json:
    with tempfile.NamedTemporaryFile("r") as out:
        steps = ["--warmup", 1, "--steps", args.steps, f"--benchmark_out={out.name}"]
        run_together([args.bin / "step_bench", *work(args, mesh), *steps], [{}])
        return dict(json.load(out)["benchmarks"][0])


def print_speeds(args: argparse.Namespace) -> None:
    runs: dict[str, list[Json]] = {f"{axis}={args.ranks}": [] for axis in ("tp", "cp")}
    for _ in range(args.rounds):
        for mesh, results in runs.items():
            results.append(time_steps(args, mesh))
    speeds = {mesh: statistics.median(run["tokens/s"] for run in results) for mesh, results in runs.items()}
    print("| Mesh | Tokens/s | Of tp's | MiB over all ranks |\n|---|--:|--:|--:|")
    for mesh, speed in speeds.items():
        share, mib = speed / speeds[f"tp={args.ranks}"], max(run["peak_MiB"] for run in runs[mesh])
        print(f"| {mesh} | {speed:,.0f} | {share:.1%} | {mib:,.0f} |")


def activation_mib(args: argparse.Namespace, ranks: int) -> float:
    plan = json.loads(run_together([args.bin / "weft", "plan", *work(args, f"cp={ranks}"), "--json"], [{}]))
    return float(max(rank["memory"]["activations"] for rank in plan["ranks"])) / 2**20


def print_activations(args: argparse.Namespace) -> None:
    print("| Mesh | A rank's activations, MiB | Times cp |\n|---|--:|--:|")
    for ranks in (1, 2, 4, 8):
        mib = activation_mib(args, ranks)
        print(f"| cp={ranks} | {mib:,.1f} | {mib * ranks:,.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="small", help="a preset or a config.json (default: small)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="bf16")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=2, help="of each timed mesh (default: 2)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each mesh (default: 3)")
    parser.add_argument("--steps", type=int, default=1, help="timed steps in a run, after one that is not (default: 1)")
    parser.add_argument("--bin", type=Path, default=BENCH.parent / "build" / "bin", help="has weft and step_bench")
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    print(f"{args.model}, {args.batch} x {args.seq} tokens, {args.dtype}\n")
    print_activations(args)
    print(flush=True)
    print_speeds(args)


if __name__ == "__main__":
    try:
        main()
    except (RunFailed, OSError) as error:
        sys.exit(f"compare_context.py: {error}")
