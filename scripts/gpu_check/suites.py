"""The stages that run weft's test programs."""

import json
import shutil
from functools import partial

from stage import Command, Failed, Stage

GPU_TESTS = "*cuda*:*Cuda*:*nccl*:*Nccl*:*gpu*:*Gpu*"
ON_OUR_KERNELS = "*/cuda_custom"
# The kernels of these ops have no tests but the ops' own.
OP_SUITES = ("Functions", "Comparison", "Integers", "Creation", "Topk", "Gather", "LogSoftmax")
SANITIZED = {"kernels_test": ON_OUR_KERNELS, "ops_test": ":".join(f"{name}.{ON_OUR_KERNELS}" for name in OP_SUITES)}
# Each of its cases starts several processes, one after another.
SHARDS = {"cli_test": 4}


def run_tests(stage: Stage, label: str, command: Command, pattern: str, seconds: float, **variables: str) -> str | None:
    """Says how many tests passed; None if none matches."""
    report = stage.file(label, ".json")
    command = [*command, f"--gtest_filter={pattern}", f"--gtest_output=json:{report}"]
    with stage.start(label, command, False, **variables) as process:
        stage.wait_until(process.ended, seconds, process.log)
    suites = json.loads(report.read_text())["testsuites"] if report.exists() else []
    tests = {f"{test['classname']}.{test['name']}": test for suite in suites for test in suite["testsuite"]}
    if failures := [name for name, test in tests.items() if "failures" in test]:
        raise Failed(f"{len(failures)} of {len(tests)} tests failed: {', '.join(failures[:3])}", process.log)
    process.expect_status(0, odd_shapes=True)
    skipped = {name for name, test in tests.items() if test["result"] == "SKIPPED"}
    # Without a GPU the kernels' tests skip, and must not pass for having done so.
    on_gpu = {name for name in tests if "/cuda_" in name}
    if stage.bin / "kernels_test" in command and on_gpu <= skipped:
        raise Failed("no test ran on a GPU", process.log)
    return f"{len(tests) - len(skipped)} tests, and {len(skipped)} skipped" if tests else None


def suite(stage: Stage) -> None:
    """The tests that use a GPU: first on the default kernels, and then on our own."""
    programs = sorted({"kernels_test", *(path.name for path in stage.bin.glob("*_test"))})
    # A kernel's fault spoils the GPU for the rest of its process, so the two back ends never share one.
    for kernels, pattern in {"default": f"{GPU_TESTS}-{ON_OUR_KERNELS}:*/cpu", "our": ON_OUR_KERNELS}.items():
        checks = {}
        for program in sorted(programs, key=lambda program: program not in SHARDS):
            shards = SHARDS.get(program, 1)
            for shard in range(shards):
                label = f"{program}, {kernels} kernels" + f", part {shard + 1}" * (shards > 1)
                variables = {"GTEST_TOTAL_SHARDS": str(shards), "GTEST_SHARD_INDEX": str(shard)}
                checks[label] = partial(run_tests, stage, label, [stage.bin / program], pattern, 70, **variables)
        stage.check_together(checks)


def sanitizer(stage: Stage) -> None:
    """Our own kernels under compute-sanitizer."""
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if program is None:
        raise Failed("compute-sanitizer was not found. It comes with the CUDA toolkit; put it on PATH")

    checks = {}
    for tool in ("memcheck", "racecheck", "synccheck"):
        for tests, pattern in SANITIZED.items():
            label = f"{tests}, {tool}"
            command = [program, "--tool", tool, "--error-exitcode", 1, stage.bin / tests]
            checks[label] = partial(run_tests, stage, label, command, pattern, 120)
    stage.check_together(checks)
