#!/usr/bin/env python3
"""Trains `tiny` on the bytes of a text with AdamW and with Muon, and plots the held-out loss against time.

Each optimizer runs at several peak rates, with a whole cosine schedule, and is credited with its best. Muon gets half
of AdamW's steps. The losses are taken by step, and are kept in --out, so that a second call repeats only the timing.
A step's time is the CPU time that one thread spends on further steps, the least of a few tries.
"""

import argparse
import json
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).resolve().parent.parent / "build"
HELD_OUT_BYTES = 32_768
WORK = ("--model", "tiny", "--batch", 64, "--seq", 128, "--micro-batch", 8, "--device", "cpu", "--threads", 1)
SCORES_IN_A_RUN = 10
NAMES = {"adamw": "AdamW", "muon": "Muon"}
COLOURS = {"adamw": "#7d8590", "muon": "#1f6feb"}


class Curve(NamedTuple):
    optimizer: str
    rate: float
    steps: list[int]
    losses: list[float]


def train(args: argparse.Namespace, optimizer: str, *options: object) -> None:
    command = [args.bin / "weft", "train", *WORK, "--data", args.out / "train.txt", "--dtype", args.dtype, "--no-save"]
    words = [str(word) for word in (*command, "--optimizer", optimizer, *options)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def split_text(text: Path, out: Path) -> None:
    """The end of the text is held out."""
    data = text.read_bytes()
    if len(data) < 4 * HELD_OUT_BYTES:
        raise SystemExit(f"{text} has {len(data)} bytes; give a text of at least {4 * HELD_OUT_BYTES}.")
    out.mkdir(parents=True, exist_ok=True)
    for name, part in (("train.txt", data[:-HELD_OUT_BYTES]), ("held-out.txt", data[-HELD_OUT_BYTES:])):
        if not (out / name).exists():
            (out / name).write_bytes(part)
        elif (out / name).read_bytes() != part:
            raise SystemExit(f"{out} holds runs on another text; choose another --out.")


def curve_of(args: argparse.Namespace, optimizer: str, rate: float, steps: int) -> Curve:
    path = args.out / f"{optimizer}-{args.dtype}-{steps}-{rate:g}.jsonl"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=args.out) as folder:
            metrics = Path(folder, path.name)
            scoring = ("--validation", args.out / "held-out.txt", "--validate-every", max(steps // SCORES_IN_A_RUN, 1))
            train(args, optimizer, "--lr", rate, "--steps", steps, *scoring, "--metrics", metrics)
            metrics.rename(path)
    scores = [line for line in map(json.loads, path.read_text().splitlines()) if "validation_loss" in line]
    return Curve(optimizer, rate, [line["step"] for line in scores], [line["validation_loss"] for line in scores])


def step_seconds(args: argparse.Namespace) -> dict[str, float]:
    """The difference between a long run and a short one leaves out the start and the first step."""

    def cpu_seconds(optimizer: str, steps: int) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        train(args, optimizer, "--steps", steps)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    lengths = (1, 1 + args.timed_steps)
    tries = [{(name, steps): cpu_seconds(name, steps) for name in NAMES for steps in lengths} for _ in range(3)]
    least = {key: min(seconds[key] for seconds in tries) for key in tries[0]}
    return {name: (least[name, lengths[1]] - least[name, lengths[0]]) / args.timed_steps for name in NAMES}


def svg(curves: list[Curve], best: dict[str, Curve], seconds: dict[str, float]) -> str:
    """Every run, with each optimizer's best in bold."""
    left, top, width, height = 56, 44, 620, 280
    longest = max(curve.steps[-1] * seconds[curve.optimizer] for curve in curves)
    lowest = int(10 * min(min(curve.losses) for curve in curves))  # In tenths, as is `highest`.
    highest = int(10 * max(curve.losses[1] for curve in best.values())) + 1

    def x(time: float) -> str:
        return f"{left + width * time / longest:.1f}"

    def y(loss: float) -> str:
        return f"{top + height * (highest - 10 * loss) / (highest - lowest):.1f}"

    def level(loss: float, style: str) -> str:
        return f'<line x1="{left}" x2="{left + width}" y1="{y(loss)}" y2="{y(loss)}" {style}/>'

    legend = " and ".join(
        f'<tspan fill="{COLOURS[name]}" font-weight="bold">{NAMES[name]} at {best[name].rate:g}</tspan>' for name in NAMES
    )
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 30}" height="{top + height + 28}" '
            'font-family="sans-serif" font-size="12">'
        ),
        '<rect width="100%" height="100%" fill="white"/>',
        f'<clipPath id="plot"><rect x="{left}" y="{top}" width="{width + 2}" height="{height}"/></clipPath>',
        f'<text x="{left}" y="22" font-size="14">Held-out loss against time: {legend}; other rates are faint</text>',
    ]
    for tenths in range(lowest, highest + 1):
        parts.append(level(tenths / 10, 'stroke="#e1e4e8"'))
        parts.append(f'<text x="{left - 8}" y="{y(tenths / 10)}" dy="4" text-anchor="end" fill="#57606a">{tenths / 10}</text>')
    for time in (longest * fifth / 5 for fifth in range(6)):
        parts.append(f'<text x="{x(time)}" y="{top + height + 18}" text-anchor="middle" fill="#57606a">{time:.0f} s</text>')
    parts.append(level(best["adamw"].losses[-1], 'stroke="#57606a" stroke-dasharray="4"'))
    for curve in curves:
        pairs = zip(curve.steps, curve.losses, strict=True)
        points = " ".join(f"{x(step * seconds[curve.optimizer])},{y(loss)}" for step, loss in pairs)
        style = 'stroke-width="2.5"' if curve in best.values() else 'opacity="0.35"'
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{COLOURS[curve.optimizer]}" {style} clip-path="url(#plot)"/>'
        )
    return "\n".join([*parts, "</svg>", ""])


def verdict(best: dict[str, Curve], seconds: dict[str, float]) -> str:
    adamw, muon = best["adamw"], best["muon"]
    goal, whole = adamw.losses[-1], adamw.steps[-1] * seconds["adamw"]
    reached = next((step for step, loss in zip(muon.steps, muon.losses, strict=True) if loss <= goal), None)
    if reached is None:
        return f"Muon does not reach AdamW's {goal:.3f} in {muon.steps[-1]} steps."
    return (
        f"Muon is at or below AdamW's {goal:.3f} by step {reached}, in {reached * seconds['muon'] / whole:.0%} of its "
        f"time, and ends in {muon.steps[-1] * seconds['muon'] / whole:.0%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="about a megabyte of plain text")
    parser.add_argument("--bin", type=Path, default=BUILD / "bin")
    parser.add_argument("--out", type=Path, default=BUILD / "optimizers", help="for the runs' metrics and optimizers.svg")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="f32")
    parser.add_argument("--steps", type=int, default=300, help="of AdamW")
    parser.add_argument("--timed-steps", type=int, default=5)
    parser.add_argument("--adamw-rates", type=float, nargs="+", default=[1e-3, 2e-3, 3e-3, 4e-3, 8e-3])
    parser.add_argument("--muon-rates", type=float, nargs="+", default=[4e-3, 8e-3, 1.6e-2, 3.2e-2])
    args = parser.parse_args()

    split_text(args.text, args.out)
    curves = [curve_of(args, "adamw", rate, args.steps) for rate in args.adamw_rates]
    curves += [curve_of(args, "muon", rate, args.steps // 2) for rate in args.muon_rates]
    best = {name: min((c for c in curves if c.optimizer == name), key=lambda c: c.losses[-1]) for name in NAMES}
    seconds = step_seconds(args)
    (args.out / "optimizers.svg").write_text(svg(curves, best, seconds))

    print("| Optimizer | Steps | Seconds a step | Held-out loss, by peak rate |\n|---|--:|--:|---|")
    for name, title in NAMES.items():
        losses = ", ".join(f"{c.losses[-1]:.3f} at {c.rate:g}" for c in curves if c.optimizer == name)
        print(f"| {title} | {best[name].steps[-1]} | {seconds[name]:.3f} | {losses} |")
    print(f"\n{verdict(best, seconds)}")


if __name__ == "__main__":
    main()
