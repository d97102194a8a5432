"""The stages that measure speed. A figure has no pass mark, but its row shows the target on an H100."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from evidence import FAILED
from stage import ROOT, Command, Stage, positive
from training import OUR_KERNELS


@dataclass(frozen=True)
class Work:
    model: str
    batch: int
    seq: int
    target: str
    micro_batch: int = 0

    def __str__(self) -> str:
        return f"{self.model}, {self.batch} x {self.seq}"


LARGE = Work("large", 8, 2048, "1.15x PyTorch's best, in no more memory")
BESIDE_PYTORCH = [LARGE, Work("medium", 32, 1024, LARGE.target), Work("small", 8, 256, "2x PyTorch's best")]
QWENS = [
    Work("qwen2.5-0.5b", 512, 1024, "170,000 tokens/s", micro_batch=32),
    Work("qwen2.5-1.5b", 512, 1024, "64,000 tokens/s", micro_batch=8),
]
ATTENTION_FORMS = [
    "attention.*/seq2048",
    *(f"{form}_attention" for form in ("documents", "padding", "encoder", "cross", "window")),
]
Result = dict[str, Any]


def run_benchmark(stage: Stage, label: str, program: str, options: Command, seconds: float) -> list[Result]:
    report = stage.file(label, ".json")
    stage.run(label, [stage.bin / program, "--device", "cuda", *options, f"--benchmark_out={report}"], seconds)
    return list(json.loads(report.read_text())["benchmarks"])


def time_step(stage: Stage, work: Work, linear: str, gemm_dtype: str = "") -> Result:
    options = ["--mesh", "dp=1", "--dtype", "bf16", "--linear", linear]
    options += ["--gemm-dtype", gemm_dtype] if gemm_dtype else []
    options += ["--model", work.model, "--batch", str(work.batch), "--seq", str(work.seq)]
    # The second step captures the graphs. A step of many micro-batches takes seconds, and is its own average.
    steps = ["--micro-batch", work.micro_batch, "--warmup", 2, "--steps", 1] if work.micro_batch else ["--warmup", 3]
    (result,) = run_benchmark(
        stage, f"{work.model} {gemm_dtype or linear}", "step_bench", [*options, *steps], 60 if work.micro_batch else 30
    )
    positive(result["tokens/s"], "tokens/s")
    return result


def describe_step(stage: Stage, work: Work, linear: str = "auto") -> str:
    result = time_step(stage, work, linear)
    memory = positive(result["peak_MiB"], "peak_MiB")
    return f"{result['tokens/s']:,.0f} tokens/s in {memory:,.0f} MiB; the target is {work.target}"


def steps(stage: Stage) -> None:
    """Steps of three Llamas and two Qwens, on the default kernels."""
    for work in [*BESIDE_PYTORCH, *QWENS]:
        stage.measure(str(work), partial(describe_step, stage, work))


def fusion(stage: Stage) -> None:
    """The same steps on cuBLASLt alone, and then on our own linear kernels alone."""
    on_cublas: dict[Work, float] = {}

    def describe_cublas(work: Work) -> str:
        on_cublas[work] = time_step(stage, work, "cublas")["tokens/s"]
        return f"{on_cublas[work]:,.0f} tokens/s"

    def describe_ours(work: Work) -> str:
        rate = time_step(stage, work, "custom")["tokens/s"]
        return f"{rate:,.0f} tokens/s" + (f", {rate / on_cublas[work]:.0%} of cuBLASLt's" if work in on_cublas else "")

    for name, describe in {"cuBLASLt": describe_cublas, "our kernels": describe_ours}.items():
        for work in [*BESIDE_PYTORCH, *QWENS]:
            stage.measure(f"{work}, {name}", partial(describe, work))


def time_cases(stage: Stage, label: str, program: str, pattern: str, *options: str) -> dict[str, Result]:
    """The cases that match `pattern` or, if it starts with "-", those that don't match the rest of it."""
    options += ("--benchmark_min_time=0.05", f"--benchmark_filter={pattern}")
    results = run_benchmark(stage, label, program, options, 40)
    return {result["name"].removesuffix("/manual_time").removesuffix("/bf16"): result for result in results}


def kernels(stage: Stage) -> None:
    """Each kernel's bandwidth against a copy, and our GEMMs, fused kernels and attention against the libraries."""
    baseline: dict[str, Result] = {}

    def rate_of(result: Result) -> tuple[float, str]:
        counter = "GFLOP/s" if result["GFLOP/s"] != 0 else "GB/s"
        return positive(result[counter], counter) / 1e3, "T" + counter[1:]

    def describe_baseline(name: str) -> str:
        rate, unit = rate_of(baseline[name])
        if unit == "TFLOP/s" or name == "memcpy":
            return f"{rate:.3g} {unit}"
        return f"{rate:.3g} {unit}, {rate / rate_of(baseline['memcpy'])[0]:.0%} of a copy; the target is 85%"

    def describe_ours(name: str, result: Result) -> str:
        rate, unit = rate_of(result)
        share = f", {rate / rate_of(baseline[name])[0]:.0%} of the libraries'" if name in baseline else ""
        return f"{rate:.3g} {unit}{share}"

    def on_libraries() -> None:
        pattern = "-/f32|_attention|^experts|^quantized"
        baseline.update(time_cases(stage, "libraries", "kernels_bench", pattern, "--linear", "cublas"))
        for name in baseline:
            stage.measure(name, partial(describe_baseline, name))

    def on_our_kernels() -> None:
        pattern = "^(gemm|fused|attention).*/bf16"
        for name, result in time_cases(stage, "ours", "kernels_bench", pattern, *OUR_KERNELS).items():
            stage.measure(f"our {name}", partial(describe_ours, name, result))

    def for_experts() -> None:
        for name, result in time_cases(stage, "experts", "kernels_bench", "^experts.*/bf16").items():
            stage.measure(name, partial(describe_ours, name, result))

    stage.check("with the libraries", on_libraries)
    stage.check("our kernels", on_our_kernels)
    stage.check("the experts' kernels", for_experts)


def ops(stage: Stage) -> None:
    """The time of attention with each kind of mask, and of each op on a large matrix."""

    def describe(result: Result) -> str:
        return f"{positive(result['real_time'], 'the time'):.3g} ms"

    def report(label: str, program: str, pattern: str) -> None:
        for name, result in time_cases(stage, label, program, pattern).items():
            stage.measure(name, partial(describe, result))

    # Each has its own process, so that a fault or a fallback in one costs no other its rows.
    for form in ATTENTION_FORMS:
        stage.check(form, partial(report, form, "kernels_bench", f"^{form}.*/bf16"))
    stage.check("single ops", partial(report, "single ops", "ops_bench", "/(bf16|i32)"))


def speed(stage: Stage) -> None:
    """Speed and memory of three Llamas beside PyTorch, eager and compiled."""

    def compare(work: Work) -> str:
        out = stage.file(work.model, "")
        command = [sys.executable, ROOT / "bench/compare.py", "--device", "cuda", "--python", stage.session.python]
        command += ["--bin", stage.bin, "--out", out, "--rows", f"^{work.model}-.*-dp1$", "--rounds", "1"]
        stage.run(work.model, [*command, "--timeout", 110 * stage.session.patience], 300)
        (row,) = json.loads((out / "comparison.json").read_text())["results"]
        for settings, error in row["torch_failures"].items():
            detail = "it failed, so PyTorch's best may be understated"
            stage.report(f"{work}, PyTorch with {settings}", FAILED, detail, "\n".join(error.splitlines()[-20:]))
        rate, memory = positive(row["weft"], "tokens/s"), positive(row["weft_mib"], "the memory")
        return (
            f"{rate:,.0f} tokens/s: {rate / row['torch_trials']['defaults']:.2f}x eager PyTorch, and {row['ratio']:.2f}x "
            f"its best ({row['torch_settings']}), in {memory / row['torch_mib']:.0%} of its eager memory; "
            f"the target is {work.target}"
        )

    for work in BESIDE_PYTORCH:
        stage.measure(str(work), partial(compare, work))
