#!/usr/bin/env python3
"""Trains in bf16 and with 8-bit products from the same seeds, and prints the held-out losses side by side.

Without --model it trains `tiny` from scratch on the bytes of a text. With one, it fine-tunes that Hugging Face folder on
the text. Each run is scored with its own kind of product. Scores are kept in --out, so a second call goes on.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from optimizers import BUILD, split_text

FROM_SCRATCH = ["--model", "tiny", "--batch", 16, "--seq", 128, "--lr", 2e-3, "--steps", 800]
FINE_TUNING = ["--batch", 4, "--seq", 256, "--lr", 1e-4, "--warmup", 3, "--steps", 32]


def held_out_loss(args: argparse.Namespace, gemm_dtype: str, seed: int) -> float:
    work = [*FINE_TUNING, "--model", args.model] if args.model else FROM_SCRATCH
    work = [*work, "--steps", args.steps] if args.steps else work
    path = args.out / f"{args.model.name if args.model else 'tiny'}-{args.steps or 'default'}-{gemm_dtype}-{seed}.jsonl"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=args.out) as folder:
            metrics = Path(folder, path.name)
            command = [args.bin / "weft", "train", *work, "--device", args.device, "--threads", 1, "--seed", seed]
            command += ["--dtype", "bf16", "--gemm-dtype", gemm_dtype, "--no-save", "--metrics", metrics]
            command += ["--data", args.out / "train.txt", "--validation", args.out / "held-out.txt"]
            subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
            metrics.rename(path)
    return float(json.loads(path.read_text().splitlines()[-1])["validation_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="about a megabyte of prose")
    parser.add_argument("--model", type=Path, help="a folder with weights and a tokenizer")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, help="default: 800 from scratch, and 32 when fine-tuning")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bin", type=Path, default=BUILD / "bin", help="the folder with weft")
    parser.add_argument("--out", type=Path, default=BUILD / "eight-bit-loss")
    args = parser.parse_args()
    split_text(args.text, args.out)
    eight_bits = "int8" if args.device == "cpu" else "fp8"

    def print_row(name: object, plain: float, rounded: float) -> None:
        print(f"| {name} | {plain:.4f} | {rounded:.4f} | {rounded / plain - 1:+.2%} |", flush=True)

    print(f"| Seed | bf16 | {eight_bits} | Difference |\n|---|--:|--:|--:|")
    losses = []
    for seed in args.seeds:
        losses.append([held_out_loss(args, gemm_dtype, seed) for gemm_dtype in ("none", eight_bits)])
        print_row(seed, *losses[-1])
    print_row("Mean", *map(statistics.fmean, zip(*losses, strict=True)))


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"eight_bit_loss.py: {error}") from error
