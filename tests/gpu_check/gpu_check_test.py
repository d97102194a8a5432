"""Tests that scripts/gpu-check keeps its evidence, whatever the programs that it runs do."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BENCHMARKS = ("step_bench", "kernels_bench", "ops_bench")
PROGRAMS = ("weft", *BENCHMARKS, "kernels_test", "ops_test", "nvidia-smi", "compute-sanitizer", "torch")
Rows = dict[str, tuple[str, str]]  # The result and the detail, by "stage: check".


class GpuCheck(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)
        self.bin, self.out = self.scratch / "bin", self.scratch / "out"
        self.bin.mkdir()
        os.mkfifo(self.scratch / "pipe")
        for name in PROGRAMS:
            command = shlex.join([sys.executable, "-S", str(HERE / "stand_in.py"), name])
            (self.bin / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.bin / name).chmod(0o755)

    def start(self, arguments: str, faults: dict[str, str]) -> subprocess.Popen[str]:
        variables = {"FAULTS": json.dumps(faults), "SCRATCH": str(self.scratch), "TMPDIR": str(self.scratch)}
        variables["PATH"] = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, ROOT / "scripts/gpu-check", "--bin", self.bin, "--out", self.out, *arguments.split()]
        process = subprocess.Popen(
            [str(word) for word in command], cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.terminate)
        return process

    def rows(self) -> Rows:
        """Also checks that the table and the archive are all that is left."""
        self.assertEqual(sorted(path.name for path in self.out.iterdir()), ["logs.tar.gz", "table.md"])
        table = (self.out / "table.md").read_text().partition("\n\n")[0].splitlines()[2:]
        cells = [line[2:-2].split(" | ") for line in table]
        return {f"{stage}: {check}": (result, detail) for stage, check, result, detail in cells}

    def logs(self) -> dict[str, int]:
        with tarfile.open(self.out / "logs.tar.gz") as archive:
            return {member.name: member.size for member in archive}

    def check(self, arguments: str, faults: dict[str, str], expected_failures: dict[str, str]) -> Rows:
        """Exactly the rows in `expected_failures` must fail, each with that phrase."""
        process = self.start(arguments, faults)
        self.printed = process.communicate()[0]
        rows = self.rows()
        failures = {name: detail for name, (result, detail) in rows.items() if result == "FAILED"}
        self.assertEqual(failures.keys(), expected_failures.keys(), self.printed)
        for name, phrase in expected_failures.items():
            self.assertIn(phrase, failures[name])
        self.assertEqual(process.returncode, 1 if failures else 0)
        return rows

    def wait_for_hang(self) -> int:
        """The id of the stand-in that hangs."""
        path, deadline = self.scratch / "hanging", time.monotonic() + 60
        while not (path.exists() and path.read_text().endswith("\n")):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)
        return int(path.read_text())

    def test_sound_programs_pass_every_stage(self) -> None:
        rows = self.check("smoke training learning steps nccl suite kernels fusion sanitizer --text README.md", {}, {})
        self.assertIn("1,000 tokens/s", rows["smoke: large, 8 x 2048"][1])
        self.assertIn("170,000", rows["steps: qwen2.5-0.5b, 512 x 1024"][1])
        self.assertIn("50% of a copy", rows["kernels: rms_norm"][1])
        self.assertIn("400 TFLOP/s", rows["kernels: experts_gemm_forward/8"][1])
        self.assertIn("rank 1 has gone", rows["nccl: dp=2, rank 1 killed while graphs replay"][1])
        self.assertEqual(rows["nccl: f32, dp=3, against one GPU"][0], "passed")

    def test_each_bad_run_fails_only_its_own_row(self) -> None:
        faults = {"large": "crash", "medium": "null", "small": "zero", "0.5b": "fall back", "1.5b": "silent"}
        failures = {
            "steps: large, 8 x 2048": "Killed",
            "steps: medium, 32 x 1024": "tokens/s is null",
            "steps: small, 8 x 256": "tokens/s is 0",
            "steps: qwen2.5-0.5b, 512 x 1024": "weft: falling back from cuDNN",
            "steps: qwen2.5-1.5b, 512 x 1024": "FileNotFoundError",
            "kernels: rms_norm": "GB/s is null",
            "kernels: our kernels": "Killed",
            "kernels: the experts' kernels": "Killed",
        }
        self.check("steps kernels", faults | {"kernels_bench.*cublas": "null", "kernels_bench": "crash"}, failures)
        for text in (self.printed, (self.out / "table.md").read_text()):
            self.assertIn("    line 10\n", text)
            self.assertIn("    line 29\n", text)
            self.assertNotIn("line 9\n", text)

    def test_a_baseline_gradient_of_null_or_zero_is_a_failure(self) -> None:
        faults = {"f32 --device cuda$": "null", "bf16 --device cuda$": "zero"}
        failures = {f"nccl: f32, {mesh}, against one GPU": "is null" for mesh in ("dp=2", "dp=3", "dp=2,tp=2")}
        failures |= {f"nccl: bf16, {mesh}, against one GPU": "is 0" for mesh in ("tp=2", "pp=2")}
        failures["nccl: long context, bf16, cp=2, against one GPU"] = "is 0"
        self.check("nccl", faults, failures)

    def test_wrong_results_fail(self) -> None:
        faults = {"f32.*custom.*async": "wrong", "(auto --steps 30|500 --device cuda --mesh)": "stuck"}
        failures = {
            "smoke: tiny, bf16": "should have fallen",
            "training: f32, our kernels on fake dp=2,tp=2, against one GPU": "gradient norm within 5.0e-01",
            "learning: small, bf16, fake dp=2,tp=2": "must end under 2.0",
        }
        self.check("smoke training learning --text README.md", faults, failures)

    def test_a_fault_in_expert_parallel_fails_only_its_own_row(self) -> None:
        failures = {"experts: 7 experts, f32, ep=3, against one GPU": "gradient norm within"}
        rows = self.check("experts", {"ep=3": "wrong"}, failures)
        self.assertEqual(rows["experts: small-moe, 32 x 1024"], ("measured", "2,000 tokens/s"))

    def test_a_fault_with_adapters_or_in_one_form_of_attention_fails_only_its_own_row(self) -> None:
        faults = {"--lora.*f32.*pp=2": "wrong", "window_attention": "fall back"}
        failures = {
            "tuning: documents with LoRA, f32, our kernels on fake pp=2, against one GPU": "gradient norm within",
            "ops: window_attention": "weft: falling back",
        }
        rows = self.check("tuning ops", faults, failures)
        self.assertEqual(rows["tuning: documents, bf16, the CPU, against one GPU"][0], "passed")
        self.assertEqual(rows["tuning: large, 8 x 2048, documents with LoRA"], ("measured", "2,000 tokens/s"))
        self.assertEqual(rows["ops: documents_attention/seq2048"], ("measured", "1 ms"))
        self.assertEqual(rows["ops: topk_8"], ("measured", "1 ms"))

    def test_a_fault_in_fp8_fails_only_its_own_row(self) -> None:
        failures = {"fp8: experts, fake ep=2, against bf16": "gradient norm within"}
        rows = self.check("fp8", {"fp8.*ep=2": "wrong"}, failures)
        self.assertIn("the target is 78,000", rows["fp8: qwen2.5-1.5b, 512 x 1024"][1])

    def test_a_fault_in_muon_fails_only_its_own_row(self) -> None:
        failures = {"muon: Muon, f32, fake replicate=2,dp=2, against one GPU": "gradient norm within"}
        self.check("muon", {"--optimizer muon.*f32.*replicate": "wrong"}, failures)

    def test_tests_that_fail_or_all_skip_fail(self) -> None:
        failures = {
            "suite: kernels_test, default kernels": "no test ran on a GPU",
            "suite: kernels_test, our kernels": "Kernel.Adds/cuda_custom",
        }
        self.check("suite", {r"filter=\*cuda": "skip", "kernels_test": "wrong"}, failures)

    def test_in_the_tests_only_a_failed_self_check_counts_as_a_fallback(self) -> None:
        faults = {r"filter=\*cuda": "fall back", "kernels_test": "fail the self-check"}
        self.check("suite", faults, {"suite: kernels_test, our kernels": "failed its self-check"})

    def test_a_failed_setting_of_pytorch_and_a_fallback_show_beside_it(self) -> None:
        faults = {"seq 2048.*reduce-overhead": "crash", "step_bench.*medium": "fall back"}
        failures = {
            "speed: large, 8 x 2048, PyTorch with no-fsdp, compile=reduce-overhead": "may be understated",
            "speed: medium, 32 x 1024": "weft: falling back",
        }
        rows = self.check(f"speed --python {self.bin / 'torch'}", faults, failures)
        self.assertIn("2.00x eager PyTorch, and 1.25x its best", rows["speed: large, 8 x 2048"][1])
        self.assertIn("in 50% of its", rows["speed: small, 8 x 256"][1])

    def test_a_hang_costs_only_its_own_time(self) -> None:
        rows = self.check("steps --seconds 20", {"large": "hang"}, {"steps: large, 8 x 2048": "out of time"})
        self.assertEqual(rows["steps: qwen2.5-1.5b, 512 x 1024"][0], "measured")
        self.assertRaises(ProcessLookupError, os.kill, self.wait_for_hang(), 0)

    def test_a_missing_program_and_a_flood_of_output_are_survived(self) -> None:
        (self.bin / "weft").unlink()
        failures = dict.fromkeys(["smoke: tiny, bf16", "smoke: tiny, bf16, cuBLASLt"], "No such file")
        rows = self.check("smoke", {"step_bench": "flood"}, failures)
        self.assertEqual(rows["smoke: large, 8 x 2048"][0], "measured")
        self.assertLess(max(self.logs().values()), 1 << 20)

    def test_sigterm_keeps_the_evidence_and_ends_the_command(self) -> None:
        process = self.start("smoke steps", {"step_bench": "hang"})
        hanging = self.wait_for_hang()
        # Rows are printed and saved as they come.
        assert process.stdout
        self.assertIn("| smoke | tiny, bf16 | passed |", [process.stdout.readline() for _ in range(5)][-1])
        self.assertEqual(self.rows()["smoke: tiny, bf16"][0], "passed")

        process.send_signal(signal.SIGTERM)
        self.assertEqual(process.wait(60), 1)
        rows = self.rows()
        self.assertIn("stopped by SIGTERM", rows["smoke: large, 8 x 2048"][1])
        self.assertNotIn("steps: large, 8 x 2048", rows)
        self.assertTrue(any(name.endswith("smoke-large-auto.log") for name in self.logs()))
        self.assertRaises(ProcessLookupError, os.kill, hanging, 0)
        self.assertEqual(list(self.scratch.glob("weft-gpu-check-*")), [])


if __name__ == "__main__":
    unittest.main()
