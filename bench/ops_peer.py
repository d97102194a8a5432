"""Times each case of ops_bench and the same op in PyTorch, on the CPU, and prints a table of both.

PyTorch is timed twice: as its users call it, when it allocates each result, and with `out=` where the op has that.
Each figure is the best of several rounds.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

Op = Callable[..., object]
WITHOUT_OUT = ("silu", "logsigmoid", "cast_from_i32", "max", "sum")


def make_ops(rows: int, cols: int) -> dict[str, Op]:
    """The ops by the names of the cases. Conditions are bool and indices int64, as PyTorch wants them."""
    shape = (rows, cols)
    mask, other_mask = torch.randn(shape) > 0, torch.randn(shape) > 0
    row_index, col_index = torch.randint(rows, shape), torch.randint(cols, shape)
    first, second = row_index.int(), col_index.int()
    ops: dict[str, Op] = {
        "arange/i32": partial(torch.arange, rows * cols, dtype=torch.int32),
        "add/i32": partial(torch.add, first, second),
        "equal/i32": partial(torch.eq, first, second),
        "logical_and/i32": partial(torch.logical_and, mask, other_mask),
        "sum/i32": partial(torch.sum, first, dtype=torch.int32),
    }
    for type_name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        x, y = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype)
        positive = x.abs() + 0.1
        of_floats: dict[str, Op] = {
            **{name: partial(getattr(torch, name), x) for name in ("exp", "tanh", "sigmoid", "abs", "sign", "max")},
            **{name: partial(getattr(torch, name), positive) for name in ("log", "sqrt", "rsqrt")},
            "silu": partial(F.silu, x),
            "logsigmoid": partial(F.logsigmoid, x),
            "clamp": partial(torch.clamp, x, -1, 1),
            "maximum": partial(torch.maximum, x, y),
            "less": partial(torch.lt, x, y),
            "less_than_number": partial(torch.lt, x, 0.5),
            "where": partial(torch.where, mask, x, y),
            "max_along_last": partial(torch.max, x, -1),
            "argmax_along_last": partial(torch.argmax, x, -1),
            "argmax_along_first": partial(torch.argmax, x, 0),
            "topk_8": partial(torch.topk, x, 8),
            "topk_2_of_8": partial(torch.topk, x.view(-1, 8), 2),
            "gather_along_last": partial(torch.gather, x, 1, col_index),
            "gather_along_first": partial(torch.gather, x, 0, row_index),
            "scatter_add_along_last": partial(torch.scatter_add, x, 1, col_index, y),
            "scatter_add_along_first": partial(torch.scatter_add, x, 0, row_index, y),
            "log_softmax": partial(torch.log_softmax, x, -1),
            "log_softmax_along_first": partial(torch.log_softmax, x, 0),
            "full": partial(torch.full, shape, 0.5, dtype=dtype),
            "cast_from_i32": partial(second.to, dtype),
        }
        ops.update({f"{name}/{type_name}": op for name, op in of_floats.items()})
    return ops


def best_milliseconds(op: Op, clock: Callable[[], float], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = clock()
        op()
        times.append(clock() - start)
    return 1e3 * min(times)


def time_weft(args: argparse.Namespace) -> dict[str, float]:
    command = [args.bench, "--device", "cpu", "--benchmark_format=json", "--benchmark_min_time=0.001"]
    command += [f"--{name}={getattr(args, name)}" for name in ("threads", "rows", "cols")]
    command += [f"--benchmark_filter={args.filter}", f"--benchmark_repetitions={args.rounds}"]
    best: dict[str, float] = {}
    for run in json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["benchmarks"]:
        if run["run_type"] == "iteration":
            name, milliseconds = (
                run["name"].removesuffix("/manual_time"),
                run["cpu_ms" if args.cpu_time else "real_time"],
            )
            best[name] = min(milliseconds, best.get(name, milliseconds))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", default="build/bin/ops_bench")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--cols", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--filter", default=".", help="a regular expression for the names of the cases")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a machine that is not idle")
    args = parser.parse_args()

    ours = time_weft(args)
    torch.set_num_threads(args.threads)
    ops = make_ops(args.rows, args.cols)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print("| Op | weft, ms | PyTorch, ms | With `out=`, ms | weft / PyTorch |\n|---|---|---|---|---|")
    for name, milliseconds in ours.items():
        op = ops[name]
        result = op()
        usual = best_milliseconds(op, clock, args.rounds)
        reusing = ""
        if name.split("/")[0] not in WITHOUT_OUT:
            reusing = f"{best_milliseconds(partial(op, out=result), clock, args.rounds):.1f}"
        print(f"| {name} | {milliseconds:.1f} | {usual:.1f} | {reusing} | {milliseconds / usual:.2f} |", flush=True)


if __name__ == "__main__":
    main()
