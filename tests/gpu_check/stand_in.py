"""Stands in for each program that scripts/gpu-check runs, which the first argument names.

It reports plausible results at once. FAULTS is a JSON object from a regular expression to a fault, which a command
commits if the expression is found in it.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

program, *words = sys.argv[1:]
faults = json.loads(os.environ["FAULTS"])
fault = next((fault for pattern, fault in faults.items() if re.search(pattern, " ".join(sys.argv[1:]))), None)
figure = {"null": None, "zero": 0, "wrong": 1.5}.get(str(fault), 1.0)


def option(name: str) -> str:
    """The last value given, after a space or an equals sign."""
    return re.findall(rf"{name}[ =](\S+)", " ".join(words))[-1]


def train() -> None:
    steps = int(option("--steps"))
    endless = steps > 1000
    with contextlib.ExitStack() as stack:
        # In an endless run rank 1 holds a pipe open, which tells rank 0 of its death.
        leads = os.environ.get("RANK", "0") == "0"
        pipe = stack.enter_context(Path(os.environ["SCRATCH"], "pipe").open("r" if leads else "w")) if endless else None
        if not leads:
            time.sleep(600)
        losses = [5.0 if fault == "stuck" else 1 + 4 / step for step in range(1, 4 if endless else steps + 1)]
        figures = {"grad_norm": figure, "tokens_per_second": 2000}
        lines = [json.dumps({"step": i + 1, "loss": loss} | figures) for i, loss in enumerate(losses)]
        Path(option("--metrics")).write_text("".join(f"{line}\n" for line in lines))
        if pipe:
            pipe.read()
            sys.exit("weft: rank 1 has gone.")


def bench(results: list[dict[str, object]]) -> None:
    context = {"shape": "width=64", "flops_per_token": "1e6"}
    Path(option("--benchmark_out")).write_text(json.dumps({"context": context, "benchmarks": results}))


def tests() -> None:
    test: dict[str, object] = {"classname": "Kernel", "name": "Adds/cuda_custom", "result": "COMPLETED"}
    test |= {"failures": ["wrong"]} if fault == "wrong" else {"result": "SKIPPED"} if fault == "skip" else {}
    Path(option("--gtest_output").removeprefix("json:")).write_text(json.dumps({"testsuites": [{"testsuite": [test]}]}))


if fault == "crash":
    print(*(f"line {number}" for number in range(30)), sep="\n", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
elif fault == "hang":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(os.environ["SCRATCH"], "hanging").write_text(f"{os.getpid()}\n")
    time.sleep(600)
elif fault == "flood":
    sys.stdout.buffer.write(os.urandom(4 << 20))
elif fault == "fall back":
    print("weft: falling back from cuDNN for attention of 8 x 256: no kernel.", file=sys.stderr)
elif fault == "fail the self-check":
    print("weft: falling back from cuDNN for every call, as it failed its self-check.", file=sys.stderr)

if fault == "silent":
    pass
elif program == "nvidia-smi":
    print("Stand-in GPU, 580.0, 81559 MiB")
elif program == "weft" and words[0] == "launch":
    command = words[words.index("--") + 1 :]
    os.execvp(command[0], command)
elif program == "weft":
    train()
elif program == "step_bench":
    bench([{"tokens/s": figure and 1000 * figure, "peak_MiB": 100, "GFLOP/s": 7e5}])
elif program == "torch":
    rate = 800 if "--compile=default" in words else 500
    print(json.dumps({"tokens/s": rate, "peak_MiB": 200, "GFLOP/s": 7e5, "gpu": "Stand-in GPU", "torch": "2"}))
elif program == "ops_bench":
    bench([{"name": "topk_8/bf16/manual_time", "real_time": figure}])
elif program == "kernels_bench" and (form := re.match(r"\^(\w*attention)", option("--benchmark_filter"))):
    bench([{"name": f"{form[1]}/seq2048/bf16/manual_time", "real_time": figure}])
elif program == "kernels_bench" and option("--benchmark_filter").startswith("^experts"):
    bench([{"name": "experts_gemm_forward/8/bf16/manual_time", "GFLOP/s": 4e5, "GB/s": 0}])
elif program == "kernels_bench":
    rates = {"memcpy": (0, 3000), "rms_norm": (0, figure and 1500 * figure), "gemm_forward": (7e5, 0)}
    bench([{"name": f"{name}/bf16", "GFLOP/s": flops, "GB/s": rate} for name, (flops, rate) in rates.items()])
else:
    tests()
