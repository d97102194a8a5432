#!/usr/bin/env python3
"""Runs `weft train` and transformers on the same documents, whole and with LoRA, and prints them side by side.

The documents have 32 to 224 tokens, of which the first 60% have no label. Tokens/s leaves out padding and the first
step. On a CPU, transformers runs with and without a tuned allocator, and is credited with the better speed and the
lesser memory. Its memory is the peak above the idle process, and weft's is that of the whole process. On a GPU, both are
the most that was allocated at once.

The GEMM limit is the matrix FLOPs that the documents need, at the best GEMM rate that weft or oneDNN reaches here. It
counts attention within each document, and the head on labelled tokens.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

from beside_transformers import parse_with_common_options, run_main, run_peer, run_weft, shared_options
from compare import Comparison, Json

DOCUMENTS = 1000
IGNORED = -100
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


def make_documents(vocab_size: int) -> list[Json]:
    rng = random.Random(0)
    documents = []
    for _ in range(DOCUMENTS):
        ids = rng.choices(range(vocab_size), k=rng.randint(32, 224))
        labels = [token if at >= 0.6 * len(ids) else IGNORED for at, token in enumerate(ids)]
        documents.append({"input_ids": ids, "labels": labels})
    return documents


def flops_per_token(config: Json, documents: list[Json], rank: int) -> float | None:
    """The matrix FLOPs that the documents need. None unless the model has Llama's dense blocks."""
    if config["model_type"] not in ("llama", "mistral", "qwen2", "qwen3"):
        return None
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or width // heads
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    others = [queries, keys, keys, queries, hidden, hidden, hidden]  # Each linear layer's other side.
    lengths = [len(document["input_ids"]) - 1 for document in documents]
    keys_seen = sum(length * (length + 1) / 2 for length in lengths) / sum(lengths)
    labelled = sum(label != IGNORED for document in documents for label in document["labels"]) / sum(lengths)
    per_weight = 4 if rank else 6  # A frozen weight has no gradient.
    block = sum(per_weight * width * other + 6 * rank * (width + other) for other in others) + 12 * queries * keys_seen
    return float(config["num_hidden_layers"] * block + per_weight * width * config["vocab_size"] * labelled)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a config.json (default: the shape of SmolLM2-135M)")
    parser.add_argument("--lora", type=int, default=16, metavar="RANK")
    return parse_with_common_options(parser, batch=4, seq=512)


def main() -> None:
    args = parse_arguments()
    config: Json = json.loads(args.model.read_text()) if args.model else SMOLLM2_135M
    gflops = Comparison(argparse.Namespace(**vars(args), timeout=math.inf)).gemm_gflops(args.dtype)
    print(
        "| Trained | weft, tokens/s | transformers | Ratio | weft, MiB | transformers | Share | Of the GEMM limit "
        "| Rows full, weft | transformers |"
    )
    print("|---" + "|--:" * 9 + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "config.json"), Path(scratch, "documents.jsonl")
        model.write_text(json.dumps(config))
        documents = make_documents(config["vocab_size"])
        data.write_text("".join(json.dumps(document) + "\n" for document in documents))
        for name, rank in (("The whole model", 0), (f"LoRA of rank {args.lora}", args.lora)):
            work = [*shared_options(args, model), "--data", data, *(["--lora", rank] if rank else [])]
            ours, theirs = run_weft(args, work, Path(scratch)), run_peer(args, work)
            flops = flops_per_token(config, documents, rank)
            share = f"{ours.tokens_per_second * flops / (gflops * 1e9):.0%}" if flops else ""
            print(f"| {name} | {ours.beside(theirs)} | {share} | {ours.filled:.1%} | {theirs.filled:.1%} |", flush=True)
    print(f"\nGEMM limit: {gflops:,.0f} GFLOP/s in {args.dtype}.")


if __name__ == "__main__":
    run_main(main)
