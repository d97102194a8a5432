"""The stage that trains mixtures of experts."""

import json
import tempfile
from functools import partial
from pathlib import Path

from stage import Command, Stage
from training import ON_GPU, check_against_one_gpu, describe_rate, over_nccl

# The ranks don't divide the experts, and one layer is dense.
SPARSE = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 96,
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.01,
    "num_hidden_layers": 4,
    "mlp_only_layers": [1],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def experts(stage: Stage) -> None:
    """A model with experts: one GPU against the CPU, and ep on fake devices and over NCCL. The speed of `small-moe`."""
    runs: dict[str, tuple[Command, Command]] = {
        "the CPU": (["--device", "cpu"], ()),
        "fake dp=2,ep=2,tp=2": ([*ON_GPU, "--mesh", "dp=2,ep=2,tp=2"], ()),
    }
    with tempfile.TemporaryDirectory(prefix="weft-gpu-check-") as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(SPARSE))
        check_against_one_gpu(stage, "bf16", runs, "7 experts", ["--model", config])
        check_against_one_gpu(stage, "f32", runs | over_nccl(stage, "ep=3", 3), "7 experts", ["--model", config])
    work = ["--model", "small-moe", "--batch", 32, "--seq", 1024]
    stage.measure("small-moe, 32 x 1024", partial(describe_rate, stage, "small-moe", work))
