#!/usr/bin/env python3
"""Runs `weft train` and transformers on the preset small-moe, with random tokens, and prints them side by side.

transformers has one process, with all the cores, whatever weft's mesh is. Tokens/s leaves out the first step. On a CPU,
transformers runs with and without a tuned allocator, and is credited with the better speed and the lesser memory. Its
memory is the peak above the idle process, and weft's is that of the whole process, with all its ranks. On a GPU, both
are the most that was allocated at once on one device.
"""

import argparse
import json
import random
import tempfile
from array import array
from pathlib import Path

from beside_transformers import parse_with_common_options, run_main, run_peer, run_weft, shared_options

VOCAB_SIZE = 8192
SMALL_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 512,
    "moe_intermediate_size": 352,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--experts", type=int, nargs="+", default=[32, 8, 128], help="in a layer (default: 32 8 128)")
    parser.add_argument("--mesh", nargs="+", default=["dp=1", "ep=2"], help="weft's (default: dp=1 ep=2)")
    parser.add_argument("--peer-experts", choices=("eager", "grouped_mm"), default="grouped_mm", help="transformers'")
    parser.add_argument("--cast-experts", action="store_true", help="make transformers' grouped_mm multiply in bf16")
    args = parse_with_common_options(parser, batch=8, seq=256)
    print("| Experts | Mesh | weft, tokens/s | transformers | Ratio | weft, MiB | transformers | Share |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "config.json"), Path(scratch, "tokens.bin")
        ids = random.Random(0).choices(range(VOCAB_SIZE), k=(args.steps + 1) * args.batch * args.seq + 1)
        data.write_bytes(array("H", ids).tobytes())
        work = shared_options(args, model)
        for experts in args.experts:
            model.write_text(json.dumps(SMALL_MOE | {"num_experts": experts}))
            theirs = run_peer(args, [*work, "--experts", args.peer_experts, *["--cast-experts"] * args.cast_experts])
            for mesh in args.mesh:
                ours = run_weft(args, [*work, "--data", data, "--token-bits", 16, "--mesh", mesh], Path(scratch))
                print(f"| {experts} | {mesh} | {ours.beside(theirs)} |", flush=True)


if __name__ == "__main__":
    run_main(main)
