#!/usr/bin/env python3
"""Runs `weft train` and transformers on the same documents, whole and with LoRA, and prints them side by side.

The documents have 32 to 224 tokens, of which the first 60% have no label. Tokens/s leaves out padding and the first
step. On a CPU, transformers runs with and without a tuned allocator, and is credited with the better speed and the
lesser memory. Its memory is the peak above the idle process, and weft's is that of the whole process. On a GPU, both are
the most that was allocated at once.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from beside_transformers import parse_with_common_options, run_main, run_peer, run_weft, shared_options
from compare import Json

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


def write_documents(path: Path, vocab_size: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(DOCUMENTS):
            ids = rng.choices(range(vocab_size), k=rng.randint(32, 224))
            labels = [token if at >= 0.6 * len(ids) else -100 for at, token in enumerate(ids)]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a config.json (default: the shape of SmolLM2-135M)")
    parser.add_argument("--lora", type=int, default=16, metavar="RANK")
    return parse_with_common_options(parser, batch=4, seq=512)


def main() -> None:
    args = parse_arguments()
    config: Json = json.loads(args.model.read_text()) if args.model else SMOLLM2_135M
    print(
        "| Trained | weft, tokens/s | transformers | Ratio | weft, MiB | transformers | Share | Rows full, weft | transformers |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "config.json"), Path(scratch, "documents.jsonl")
        model.write_text(json.dumps(config))
        write_documents(data, config["vocab_size"])
        work = [*shared_options(args, model), "--data", data]
        for name, options in (("The whole model", []), (f"LoRA of rank {args.lora}", ["--lora", args.lora])):
            ours, theirs = run_weft(args, [*work, *options], Path(scratch)), run_peer(args, [*work, *options])
            print(f"| {name} | {ours.beside(theirs)} | {ours.filled:.1%} | {theirs.filled:.1%} |", flush=True)


if __name__ == "__main__":
    run_main(main)
