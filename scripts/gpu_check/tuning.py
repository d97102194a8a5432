"""The stage that fine-tunes: packed documents, with all the weights and with LoRA."""

import json
import random
import tempfile
from functools import partial
from pathlib import Path

from stage import ROOT, Command, Stage
from timings import LARGE
from training import FAKE_DEVICES, ON_GPU, OUR_KERNELS, check_against_one_gpu, describe_rate

NO_LABEL = -100
METHODS: dict[str, Command] = {"documents": [], "documents with LoRA": ["--lora", 8]}


def write_documents(path: Path, count: int, longest: int) -> Path:
    """Pieces of weft's own headers, whose first thirds have no labels. Their ids are bytes, and need no tokenizer."""
    text = b"".join(header.read_bytes() for header in sorted(ROOT.glob("kernels/*.h")))
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            start = draw.randrange(len(text) - longest)
            ids = list(text[start : start + draw.randint(2, longest)])
            prompt = len(ids) // 3
            print(json.dumps({"input_ids": ids, "labels": [NO_LABEL] * prompt + ids[prompt:]}), file=file)
    return path


def describe_speed(stage: Stage, method: str, data: Path) -> str:
    options = ["--model", LARGE.model, "--batch", LARGE.batch, "--seq", LARGE.seq, "--data", data]
    return describe_rate(stage, f"{LARGE.model}, {method}", [*options, *METHODS[method]])


def tuning(stage: Stage) -> None:
    """Packed documents, without and with LoRA: one GPU against the CPU and fake devices, and the speed of `large`."""
    runs: dict[str, tuple[Command, Command]] = {
        "the CPU": (["--device", "cpu"], ()),
        "fake dp=2,tp=2": (FAKE_DEVICES, ()),
        "our kernels on fake pp=2": ([*ON_GPU, *OUR_KERNELS, "--mesh", "pp=2"], ()),
    }
    with tempfile.TemporaryDirectory(prefix="weft-gpu-check-") as folder:
        stage.variables["XDG_CACHE_HOME"] = folder  # Where weft keeps the files that it makes of these.
        short = write_documents(Path(folder, "short.jsonl"), 400, 100)
        for dtype in ("bf16", "f32"):
            for method, options in METHODS.items():
                check_against_one_gpu(stage, dtype, runs, method, ["--data", short, *options])
        long = write_documents(Path(folder, "long.jsonl"), 400, 1000)
        for method in METHODS:
            stage.measure(f"{LARGE}, {method}", partial(describe_speed, stage, method, long))
