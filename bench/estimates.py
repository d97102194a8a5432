#!/usr/bin/env python3
"""Holds the estimates of `weft plan` against measured steps, on the CPU rows of compare.py.

The rates come from kernels_bench and collectives_bench, run on each row's mesh so that ranks share the cores as they
do in the step. The exit status is 1 if an estimate is off by more than a quarter.
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

from compare import BENCH, GRID, Row, RunFailed, run_together

MOST_ERROR = 0.25


def measure_rates(binaries: Path, row: Row, folder: Path) -> list[Path]:
    suites = {"kernels": f"/{row.dtype}/"} | ({"collectives": "all_gather|reduce_scatter"} if row.ranks > 1 else {})
    files = []
    for suite, cases in suites.items():
        files.append(folder / f"{suite}-{row.mesh}-{row.dtype}.json")
        options = [f"--benchmark_filter={cases}", "--benchmark_min_time=0.05", f"--benchmark_out={files[-1]}"]
        run_together([binaries / f"{suite}_bench", "--device", "cpu", "--mesh", row.mesh, *options], [{}])
    return files


def work_options(row: Row) -> list[object]:
    sizes: list[object] = ["--batch", row.batch, "--seq", row.seq]
    return ["--model", row.model, "--mesh", row.mesh, "--device", "cpu", "--dtype", row.dtype, *sizes]


def estimated_seconds(binaries: Path, row: Row, rates: list[Path]) -> float:
    output = run_together([binaries / "weft", "plan", *work_options(row), "--json", "--hardware", *rates], [{}])
    return float(json.loads(output)["estimate"]["step_seconds"])


def measured_seconds(binaries: Path, row: Row) -> float:
    steps = ["--warmup", 1, "--steps", 20 if row.model == "tiny" else 3]
    output = run_together([binaries / "step_bench", *work_options(row), *steps, "--benchmark_format=json"], [{}])
    return row.batch * row.seq / float(json.loads(output)["benchmarks"][0]["tokens/s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--bin", type=Path, default=BENCH.parent / "build" / "bin", help="weft and the benchmarks")
    parser.add_argument("--out", type=Path, default=BENCH.parent / "build" / "rates", help="for the measured rates")
    args = parser.parse_args()
    rows = [row for row in GRID["cpu"] if not row.processes and not row.gemm_dtype and re.search(args.rows, row.name)]
    if not rows:
        parser.error("no row matches; compare.py --list prints their names")
    args.out.mkdir(parents=True, exist_ok=True)

    rates: dict[tuple[str, str], list[Path]] = {}
    errors = []
    print("| Work | Estimated, ms | Measured, ms | Error |\n|---|--:|--:|--:|")
    for row in rows:
        if (row.mesh, row.dtype) not in rates:
            rates[row.mesh, row.dtype] = measure_rates(args.bin, row, args.out)
        estimated = estimated_seconds(args.bin, row, rates[row.mesh, row.dtype])
        measured = measured_seconds(args.bin, row)
        errors.append(estimated / measured - 1)
        print(f"| {row.label} | {1e3 * estimated:,.0f} | {1e3 * measured:,.0f} | {errors[-1]:+.0%} |", flush=True)
    print(f"\nThe median error is {statistics.median(errors):+.0%}, and the largest {max(errors, key=abs):+.0%}.")
    sys.exit(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    try:
        main()
    except (RunFailed, OSError, re.error) as error:
        sys.exit(f"estimates.py: {error}")
