"""The stage that multiplies in FP8."""

from functools import cache, partial

from stage import Command, Stage, positive
from timings import BESIDE_PYTORCH, QWENS, Work, time_cases, time_step
from training import FAKE_DEVICES, ON_GPU, OUR_KERNELS, as_processes, compare_runs, train

FP8 = ["--gemm-dtype", "fp8"]
# The largest relative differences from bf16, in loss and in gradient norm, over ten steps.
TOLERANCES = (1e-2, 1e-1)
TARGETS = {"qwen2.5-0.5b": "185,000 tokens/s", "qwen2.5-1.5b": "78,000 tokens/s"}


def describe_speed(stage: Stage, work: Work) -> str:
    result = time_step(stage, work, "auto", "fp8")
    target = TARGETS.get(work.model, "1.4x PyTorch's best in bf16")
    return f"{result['tokens/s']:,.0f} tokens/s in {positive(result['peak_MiB'], 'peak_MiB'):,.0f} MiB; the target is {target}"


def describe_products(stage: Stage) -> str:
    results = time_cases(stage, "products", "kernels_bench", "^quantized")
    rates = [result["GFLOP/s"] / 1e3 for result in results.values()]
    return f"{min(rates):,.0f} to {positive(max(rates), 'GFLOP/s'):,.0f} TFLOP/s, with the rounding of their operands"


def fp8(stage: Stage) -> None:
    """FP8 products against bf16: on both kinds of kernel, on meshes, with LoRA and with experts. Then their speed."""
    works: dict[str, Command] = {"tiny": [], "LoRA": ["--lora", 8], "experts": ["--model", "small-moe"]}
    in_bf16 = cache(lambda work: train(stage, f"{work} in bf16", [*works[work], *ON_GPU]))

    def compare(work: str, name: str, options: Command, launcher: Command) -> str:
        ours = train(stage, f"{work}, {name}", [*works[work], *FP8, *options], launcher, 45 if launcher else 30)
        return compare_runs(ours, in_bf16(work), TOLERANCES)

    runs: list[tuple[str, str, Command, Command]] = [
        ("tiny", "one GPU", ON_GPU, ()),
        ("tiny", "our kernels on fake dp=2,tp=3", [*ON_GPU, *OUR_KERNELS, "--mesh", "dp=2,tp=3"], ()),
        ("tiny", "NCCL on dp=3", [*ON_GPU, "--mesh", "dp=3"], as_processes(stage, 3)),
        ("LoRA", "fake dp=2,tp=2", FAKE_DEVICES, ()),
        ("experts", "fake ep=2", [*ON_GPU, "--mesh", "ep=2"], ()),
    ]
    for run in runs:
        stage.check(f"{run[0]}, {run[1]}, against bf16", partial(compare, *run))
    stage.measure("single products", partial(describe_products, stage))
    for work in [*BESIDE_PYTORCH[:2], *QWENS]:
        stage.measure(str(work), partial(describe_speed, stage, work))
