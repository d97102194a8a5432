#!/usr/bin/env python3
"""Checks weft's CUDA back end on a GPU, and prints a row for each check as it ends.

It runs in a checkout after scripts/build, or in the bundle that scripts/gpu-bundle makes. It goes on past a failure,
and exits with 0 only if no check failed. Start it with the Python that has PyTorch.
"""

import argparse
import importlib.util
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import experts
import fp8
import suites
import timings
import training
import tuning
from evidence import FAILED, Evidence, Row
from stage import ROOT, Session, Stage


def smoke(stage: Stage) -> None:
    """A training run and a speed figure, on the default kernels and then on cuBLASLt alone."""
    # The default may choose our Hopper GEMM, and a fault in that must not leave the stage without a figure.
    for linear, suffix in {"auto": "", "cublas": ", cuBLASLt"}.items():
        stage.check(f"tiny, bf16{suffix}", partial(training.first_run, stage, linear))
        stage.measure(f"{timings.LARGE}{suffix}", partial(timings.describe_step, stage, timings.LARGE, linear))


# Each stage with the most seconds that it may take. What users get by default is checked before what they must ask for.
LIMITS: dict[Callable[[Stage], None], float] = {
    smoke: 100,
    training.training: 80,
    training.learning: 90,
    timings.steps: 140,
    training.nccl: 160,
    tuning.tuning: 180,
    experts.experts: 120,
    training.muon: 120,
    fp8.fp8: 200,
    suites.suite: 160,
    timings.kernels: 80,
    timings.ops: 80,
    timings.fusion: 200,
    suites.sanitizer: 120,
    timings.speed: 560,
}
STAGES = {stage.__name__: stage for stage in LIMITS}


def machine(stage: Stage) -> None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    stage.check("GPU", lambda: stage.run("nvidia-smi", query, 15).read_text().splitlines()[1])
    stage.check("loopback", lambda: f"connected to port {training.free_loopback_port()}")


def add_library_folders() -> None:
    """The bundle's own libraries come first; NVIDIA's are those given, or else PyTorch's, or else the toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    wheels = [Path(place) for place in (nvidia and nvidia.submodule_search_locations) or []]
    folders = [ROOT / "lib", os.environ.get("LD_LIBRARY_PATH")]
    folders += [folder for wheel in wheels for folder in sorted(wheel.glob("*/lib"))]
    folders += ["/usr/local/cuda/lib64"]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)


def parse_arguments() -> argparse.Namespace:
    stages = "\n".join(f"  {name:10} {LIMITS[stage]:3} s  {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages, and the most that each may take:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")
    programs = ROOT / "bin" if (ROOT / "bin").is_dir() else ROOT / "build/bin"
    parser.add_argument("--bin", type=Path, default=programs, help="the folder with weft's programs")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for table.md and logs.tar.gz")
    parser.add_argument("--text", type=Path, help="about a megabyte of prose, for the stage `learning`")
    parser.add_argument("--python", default=sys.executable, help="the one with PyTorch, if that is not this one")
    parser.add_argument("--seconds", type=float, help="the limit of each stage; its commands' limits change with it")
    args = parser.parse_intermixed_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(STAGES)}")
    if not args.bin.is_dir():
        parser.error(f"{args.bin} does not exist; run scripts/build first, or give --bin")
    if args.text is None and "learning" in args.stages:
        parser.error("the stage learning needs --text FILE")
    if args.text is not None and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be positive, not {args.seconds}")
    return args


def run_stages(session: Session, names: list[str], seconds: float | None) -> None:
    machine(Stage("machine", session, math.inf))
    for name in names:
        limit = seconds or LIMITS[STAGES[name]]
        session.patience = limit / LIMITS[STAGES[name]]
        stage = Stage(name, session, time.monotonic() + limit)
        stage.check("the stage", partial(STAGES[name], stage))
        session.evidence.save()
        if session.stopped_by:
            session.evidence.add(Row(name, "the remaining checks", FAILED, f"not run after {session.stopped_by}"))
            return


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    add_library_folders()
    with tempfile.TemporaryDirectory(prefix="weft-gpu-check-", ignore_cleanup_errors=True) as logs:
        evidence = Evidence(args.out.resolve(), Path(logs))
        session = Session(args.bin.resolve(), args.python, args.text and args.text.resolve(), evidence)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: setattr(session, "stopped_by", signal.Signals(number).name))
        try:
            run_stages(session, args.stages or list(STAGES), args.seconds)
        finally:
            evidence.finish()
    return 1 if evidence.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"gpu-check: {error}")
