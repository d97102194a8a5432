"""Times remote calls in weft and in torch.distributed.rpc, each between two processes on loopback.

    python bench/rpc_peer.py [--bin build/bin] [--rounds 1]

Prints a Markdown table, with each figure's best round. PyTorch runs twice: over TCP, and with the transports that
TensorPipe chooses, which on one host means shared memory.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def echo(x: T) -> T:
    return x


def median_seconds(work: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_torch_worker(transport: str) -> None:
    """Does the work of rpc_bench, and prints the same line of JSON."""
    import torch
    from torch.distributed import rpc

    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    only_tcp = {"_transports": ["uv"], "_channels": ["basic"]} if transport == "tcp" else {}
    rank = int(os.environ["RANK"])
    options = rpc.TensorPipeRpcBackendOptions(**only_tcp)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        small, large = torch.ones(1), torch.ones(16 << 20)
        round_trip = median_seconds(lambda: rpc.rpc_sync("worker1", echo, (small,)), 2000)
        burst = median_seconds(
            lambda: torch.futures.wait_all([rpc.rpc_async("worker1", echo, (small,)) for _ in range(1000)]), 5
        )
        bulk = median_seconds(lambda: rpc.rpc_sync("worker1", echo, (large,)), 9)
        figures = {
            "round_trip_microseconds": round_trip * 1e6,
            "calls_per_second": 1000 / burst,
            "gigabytes_per_second": 2 * large.nbytes / bulk / 1e9,
        }
        print(json.dumps(figures))
    rpc.shutdown()


def measure(command: list[str]) -> dict[str, float]:
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{run.stderr}")
    figures: dict[str, float] = json.loads(run.stdout.splitlines()[-1])
    return figures


def torchrun(transport: str) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, __file__, "--worker", transport]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder of weft and rpc_bench")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--worker", choices=["tcp", "any"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        run_torch_worker(args.worker)
        return

    commands = {
        "weft, over TCP": [f"{args.bin}/weft", "launch", "--nproc-per-node", "2", "--", f"{args.bin}/rpc_bench"],
        "PyTorch, over TCP": torchrun("tcp"),
        "PyTorch, over shared memory": torchrun("any"),
    }
    rounds = [{name: measure(command) for name, command in commands.items()} for _ in range(args.rounds)]
    print("| Two processes | Round trip | Calls a second | GB/s, 64 MiB there and back |\n|---|---|---|---|")
    for name in commands:
        round_trip = min(each[name]["round_trip_microseconds"] for each in rounds)
        calls = max(each[name]["calls_per_second"] for each in rounds)
        bulk = max(each[name]["gigabytes_per_second"] for each in rounds)
        print(f"| {name} | {round_trip:.0f} µs | {calls:,.0f} | {bulk:.2f} |")


if __name__ == "__main__":
    main()
