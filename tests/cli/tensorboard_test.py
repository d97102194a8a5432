"""Reads the events of `weft train --tensorboard` with TensorBoard's own reader. The argument is the weft program."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SKIPPED = 77
FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"


def scalars_in(folder: Path) -> dict[str, list[tuple[int, float]]]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def scalars_of_metrics(path: Path) -> dict[str, list[tuple[int, float]]]:
    import numpy as np

    scalars: dict[str, list[tuple[int, float]]] = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        step = record.pop("step")
        for key, value in record.items():
            scalars.setdefault(key, []).append((step, float(np.float32(value))))
    return scalars


class TensorBoard(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def train(self, *options: object) -> subprocess.CompletedProcess[str]:
        command = [sys.argv[1], "train", *map(str, options)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def test_the_events_are_the_metrics_after_steps_are_redone(self) -> None:
        tokens = FIXTURES / "tokens.bin"
        start = ["--model", FIXTURES / "llama", "--data", tokens, "--seq", 16, "--batch", 20, "--device", "cpu"]
        logs = ["--tensorboard", "events", "--metrics", "log", "--validation", f"held={tokens}", "--validate-every", 3]
        self.assertEqual(self.train(*start, *logs, "--steps", 5, "--save-every", 2, "--out", "run").returncode, 0)
        shutil.rmtree(self.folder / "run/step-00000005")
        self.assertEqual(self.train("--out", "run", "--steps", 7, "--lr", 1e-3).returncode, 0)

        events = scalars_in(self.folder / "events")
        self.assertEqual(events, scalars_of_metrics(self.folder / "log"))
        self.assertEqual([step for step, _ in events["loss"]], list(range(1, 8)))
        self.assertEqual([step for step, _ in events["validation_loss/held"]], [3, 6, 7])

        self.assertIn("events of another run", self.train(*start, "--steps", 1, "--tensorboard", "events").stderr)
        self.assertEqual(scalars_in(self.folder / "events"), events)


if __name__ == "__main__":
    if importlib.util.find_spec("tensorboard") is None:
        print("This test needs: pip install tensorboard")
        sys.exit(SKIPPED)
    unittest.main(argv=sys.argv[:1])
