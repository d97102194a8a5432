#!/usr/bin/env python3
"""Runs `weft train` and transformers on the same documents, whole and with LoRA, and prints them side by side.

The documents have 32 to 224 tokens, of which the first 60% have no label. Tokens/s leaves out padding and the first
step. On a CPU, transformers runs with and without a tuned allocator, and is credited with the better speed and the
lesser memory. Its memory is the peak above the idle process, and weft's is that of the whole process. On a GPU, both are
the most that was allocated at once.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from compare import ALLOCATOR, BENCH, Json, RunFailed, run_together

DOCUMENTS = 1000
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


class Figures(NamedTuple):
    tokens_per_second: float
    mib: float
    filled: float  # The share of all the rows that isn't padding.


def write_documents(path: Path, vocab_size: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(DOCUMENTS):
            ids = rng.choices(range(vocab_size), k=rng.randint(32, 224))
            labels = [token if at >= 0.6 * len(ids) else -100 for at, token in enumerate(ids)]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)


def speed(steps: list[Json]) -> float:
    return statistics.median(step["tokens"] / step["step_seconds"] for step in steps[1:])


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
    return Figures(speed(steps), peak_bytes / 2**20, float(re.findall(r"([\d.]+)% full", banner)[0]) / 100)


def run_peer(args: argparse.Namespace, work: list[object]) -> Figures:
    runs = []
    for variables in [{}, ALLOCATOR] if args.device == "cpu" else [{}]:
        command = [args.python, BENCH / "transformers_peer.py", *work, *["--compile"] * args.compile]
        *steps, end = map(json.loads, run_together(command, [variables]).splitlines())
        runs.append(Figures(speed(steps), end["peak_bytes"] / 2**20, end["filled"]))
    return Figures(max(run.tokens_per_second for run in runs), min(run.mib for run in runs), runs[0].filled)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a config.json (default: the shape of SmolLM2-135M)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="bf16")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one that is not (default: 4)")
    parser.add_argument("--lora", type=int, default=16, metavar="RANK")
    parser.add_argument("--compile", action="store_true", help="transformers compiles each layer")
    parser.add_argument("--python", help="one that has PyTorch, transformers and PEFT (default: installs them)")
    parser.add_argument("--bin", type=Path, default=BENCH.parent / "build" / "bin", help="the folder with weft")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    if args.python is None:
        install = [BENCH.parent / "scripts" / "venv", "fine-tuning-peer", "torch", "transformers", "peft"]
        args.python = subprocess.check_output([str(word) for word in install], text=True).strip() + "/python"
    config: Json = json.loads(args.model.read_text()) if args.model else SMOLLM2_135M
    print(
        "| Trained | weft, tokens/s | transformers | Ratio | weft, MiB | transformers | Share | Rows full, weft | transformers |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "config.json"), Path(scratch, "documents.jsonl")
        model.write_text(json.dumps(config))
        write_documents(data, config["vocab_size"])
        work: list[object] = ["--model", model, "--data", data, "--device", args.device, "--dtype", args.dtype]
        work += ["--batch", args.batch, "--seq", args.seq, "--steps", args.steps + 1]
        for name, options in (("The whole model", []), (f"LoRA of rank {args.lora}", ["--lora", args.lora])):
            ours, theirs = run_weft(args, [*work, *options], Path(scratch)), run_peer(args, [*work, *options])
            print(
                f"| {name} | {ours.tokens_per_second:,.0f} | {theirs.tokens_per_second:,.0f} | "
                f"{ours.tokens_per_second / theirs.tokens_per_second:.2f}x | {ours.mib:,.0f} | {theirs.mib:,.0f} | "
                f"{ours.mib / theirs.mib:.0%} | {ours.filled:.1%} | {theirs.filled:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except (RunFailed, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare_fine_tuning.py: {error}")
