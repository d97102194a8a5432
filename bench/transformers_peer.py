"""Trains with transformers and PEFT in one process, set up for speed, for compare_fine_tuning.py and compare_experts.py.

The documents are packed as TRL packs them, with positions that restart at each, and the head runs on labelled tokens
only. A step is forward, backward, clipping and fused AdamW, with f32 trainable weights. Prints a line of JSON for each
step, as in `weft train --metrics`, and then one with the memory.
"""

import argparse
import json
import random
import resource
import time
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

IGNORED = -100
Row = list[tuple[int, int, int]]  # Each token, its target and its position.


def packed_rows(path: Path, seq: int) -> list[Row]:
    """Best fit, longest first. A document's last token is only a target."""
    rows: list[Row] = []
    for record in sorted(map(json.loads, path.read_text().splitlines()), key=lambda r: -len(r["input_ids"])):
        size = len(record["input_ids"]) - 1
        with_room = [row for row in rows if len(row) + size <= seq]
        if not with_room:
            rows.append([])
        row = max(with_room, key=len, default=rows[-1])
        row.extend(zip(record["input_ids"][:-1], record["labels"][1:], range(size), strict=True))
    random.Random(0).shuffle(rows)
    return rows


def random_rows(count: int, seq: int, vocab_size: int) -> list[Row]:
    samples = torch.randint(vocab_size, (count, seq + 1)).tolist()
    return [list(zip(ids[:-1], ids[1:], range(seq), strict=True)) for ids in samples]


def as_tensors(rows: list[Row], seq: int, device: str) -> tuple[Tensor, ...]:
    padded = [row + [(0, IGNORED, at) for at in range(seq - len(row))] for row in rows]
    return torch.tensor(padded, device=device).unbind(-1)


def cast_grouped_products() -> None:
    """Autocast passes over grouped_mm, so that experts with f32 weights would otherwise multiply in f32."""
    grouped_mm = F.grouped_mm
    F.grouped_mm = lambda rows, weights, **options: grouped_mm(rows.bfloat16(), weights.bfloat16(), **options)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, required=True, help="a config.json; the weights are random")
    parser.add_argument("--data", type=Path, help="JSON Lines with input_ids and labels (default: random tokens)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("f32", "bf16"), default="bf16")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--experts", choices=("eager", "grouped_mm"), default="eager", help="how experts multiply")
    parser.add_argument("--cast-experts", action="store_true", help="grouped_mm multiplies in bf16")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    config, in_bf16 = transformers.AutoConfig.from_pretrained(args.model), args.dtype == "bf16"
    rows = (
        packed_rows(args.data, args.seq)
        if args.data
        else random_rows(args.steps * args.batch, args.seq, config.vocab_size)
    )

    idle = peak_resident_bytes()
    stored = torch.bfloat16 if args.lora and in_bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=stored, experts_implementation=args.experts)
    model.to(args.device)
    if args.lora:
        peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    if args.cast_experts:
        cast_grouped_products()
    if args.compile:
        for layer in model.model.layers:
            layer.compile()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, betas=(0.9, 0.95), fused=True)

    for step in range(args.steps):
        batch = [rows[(step * args.batch + index) % len(rows)] for index in range(args.batch)]
        tokens, targets, positions = as_tensors(batch, args.seq, args.device)
        labelled = targets != IGNORED
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=in_bf16):
            # With no cache and no mask, transformers takes the documents' bounds from the positions.
            hidden = model.model(tokens, position_ids=positions if args.data else None, use_cache=False)[0]
            loss = F.cross_entropy(model.lm_head(hidden[labelled]).float(), targets[labelled])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True).item()
        optimizer.step()
        optimizer.zero_grad()
        if args.device == "cuda":
            torch.cuda.synchronize()
        print(json.dumps({"tokens_per_second": sum(map(len, batch)) / (time.perf_counter() - start)}))

    peak = torch.cuda.max_memory_allocated() if args.device == "cuda" else peak_resident_bytes() - idle
    print(json.dumps({"peak_bytes": peak, "filled": sum(map(len, rows)) / (len(rows) * args.seq)}))


if __name__ == "__main__":
    main()
