"""One rank of the speed peer: a Llama trained with PyTorch's FSDP2 and tensor parallel, as its tutorials advise.

A step is forward, backward, clipping and AdamW, with fp32 master weights and fp32 gradient reduction. Rank 0 prints
one JSON line. compare.py starts the ranks; torchrun can too.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
FASTEST_ATTENTION_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass
class Shape:
    vocabulary: int
    width: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int

    @staticmethod
    def parse(text: str) -> "Shape":
        return Shape(**{name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)})

    @property
    def head(self) -> int:
        return self.width // self.heads


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head = shape.head
        self.q = nn.Linear(shape.width, shape.width, bias=False)
        self.k = nn.Linear(shape.width, shape.kv_heads * shape.head, bias=False)
        self.v = nn.Linear(shape.width, shape.kv_heads * shape.head, bias=False)
        self.o = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True)
        return self.o(y.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.mlp, bias=False)
        self.up = nn.Linear(shape.width, shape.mlp, bias=False)
        self.down = nn.Linear(shape.mlp, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(shape.width, 1e-5), Attention(shape)
        self.mlp_norm, self.mlp = nn.RMSNorm(shape.width, 1e-5), Mlp(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        self.loss = self.cross_entropy

    def cross_entropy(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), targets.flatten())

    def forward(self, tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(x, tokens[:, 1:])


def tensor_parallel(model: Llama, mesh: DeviceMesh) -> None:
    ends = {
        "embed": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": tp.SequenceParallel(),
        "head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
    }
    tp.parallelize_module(model, mesh, ends)
    for block in model.blocks:
        plan = {
            "attention_norm": tp.SequenceParallel(),
            "mlp_norm": tp.SequenceParallel(),
            "attention": tp.PrepareModuleInput(
                input_layouts=(Shard(1), None, None), desired_input_layouts=(Replicate(), None, None)
            ),
            "mlp": tp.PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
            **{f"attention.{name}": tp.ColwiseParallel() for name in "qkv"},
            **{name: tp.ColwiseParallel() for name in ("mlp.gate", "mlp.up")},
            **{name: tp.RowwiseParallel(output_layouts=Shard(1)) for name in ("attention.o", "mlp.down")},
        }
        tp.parallelize_module(block, mesh, plan)


def build_model(args: argparse.Namespace, mesh: DeviceMesh) -> Llama:
    with torch.device(args.device):
        model = Llama(args.shape)
    if args.tp > 1:
        tensor_parallel(model, mesh["tp"])
    if args.compile == "reduce-overhead":
        # Block by block, one CUDA graph may overwrite an output that another still needs.
        model.compile(mode=args.compile)
    elif args.compile:
        for block in model.blocks:
            block.compile(mode=args.compile)
        if args.tp == 1:
            model.loss = torch.compile(model.loss, mode=args.compile)
    if not args.no_fsdp:
        policy = MixedPrecisionPolicy(param_dtype=DTYPES[args.dtype], reduce_dtype=torch.float32)
        for block in model.blocks:
            fully_shard(block, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=not args.keep_gathered)
        fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    return model


def peak_resident_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def total_over_ranks(value: float, device: str) -> float:
    total = torch.tensor(value, device=device)
    dist.all_reduce(total)
    return float(total)


def measure_step(args: argparse.Namespace) -> dict[str, float]:
    mesh = init_device_mesh(args.device, (args.dp, args.tp), mesh_dim_names=("dp", "tp"))
    idle = peak_resident_mib()
    model = build_model(args, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    frequencies = 1e4 ** (-torch.arange(0, args.shape.head, 2) / args.shape.head)
    angles = torch.outer(torch.arange(args.seq), frequencies).to(args.device)
    cos, sin = angles.cos(), angles.sin()
    data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    tokens = torch.randint(args.shape.vocabulary, (args.batch // args.dp, args.seq + 1), generator=data).to(args.device)

    seconds = []
    for _ in range(args.warmup + args.steps):
        start = clock(args.device)
        if args.compile == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        with tp.loss_parallel() if args.tp > 1 else contextlib.nullcontext():
            with torch.autocast(args.device, torch.bfloat16, enabled=args.no_fsdp and args.dtype == "bf16"):
                loss = model(tokens, cos, sin)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(clock(args.device) - start)

    # On a GPU this counts the bytes asked for, as weft does, and not what the allocator keeps in reserve.
    peak = torch.cuda.max_memory_allocated() / 2**20 if args.device == "cuda" else peak_resident_mib() - idle
    return {
        "tokens/s": args.batch * args.seq / statistics.median(seconds[args.warmup :]),
        "peak_MiB": total_over_ranks(peak, args.device),
    }


def measure_gemm(args: argparse.Namespace) -> dict[str, float]:
    """The best rate over a few sizes, with all ranks multiplying at once."""
    rates = []
    for size in (2048, 4096, 8192) if args.device == "cuda" else (512, 1024, 2048):
        a, b = torch.randn(2, size, size, device=args.device).to(DTYPES[args.dtype])
        product = a @ b.T
        dist.barrier()
        start, count = clock(args.device), 0
        while (elapsed := clock(args.device) - start) < 0.3:
            for _ in range(20 if args.device == "cuda" else 1):
                torch.mm(a, b.T, out=product)
                count += 1
        rates.append(total_over_ranks(2e-9 * size**3 * count / elapsed, args.device))
    return {"GFLOP/s": max(rates)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=Shape.parse, help="as step_bench prints it: 'vocabulary=256 width=128 ...'")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--batch", type=int, default=8, help="sequences in the global batch")
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--compile", metavar="MODE", help="default, or reduce-overhead for CUDA graphs too")
    parser.add_argument("--keep-gathered", action="store_true", help="reshard_after_forward=False")
    parser.add_argument("--no-fsdp", action="store_true", help="on one rank: autocast in place of FSDP")
    parser.add_argument("--gemm", action="store_true", help="measure the GEMM rate instead")
    parser.add_argument("--rendezvous", default="env://", help="where the ranks meet")
    args = parser.parse_args()
    if not args.gemm and not args.shape:
        parser.error("give --shape or --gemm")
    if args.no_fsdp and args.dp * args.tp > 1:
        parser.error("--no-fsdp is for one rank")

    rank = int(os.environ["RANK"])
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, args.rendezvous, rank=rank, world_size=args.dp * args.tp)
    with sdpa_kernel(FASTEST_ATTENTION_FIRST, set_priority=True):
        result = measure_gemm(args) if args.gemm else measure_step(args)
    if rank == 0:
        hardware = torch.cuda.get_device_name() if args.device == "cuda" else ""
        print(json.dumps({**result, "torch": torch.__version__, "gpu": hardware}), flush=True)
    dist.barrier()
    os._exit(0)  # Gloo's teardown sometimes aborts, which would cost a whole comparison.


if __name__ == "__main__":
    main()
