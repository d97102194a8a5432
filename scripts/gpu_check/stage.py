"""Runs a stage's checks, and the commands in them, so that no failure or hang reaches beyond its own row."""

import contextlib
import itertools
import math
import os
import re
import shlex
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from evidence import FAILED, Evidence, Row, read_ends

ROOT = Path(__file__).resolve().parents[2]
FALLBACK = "weft: falling back"
Command = Sequence[object]


class Failed(Exception):
    """A check's verdict, with the log that explains it if there is one."""

    def __init__(self, message: str, log: Path | None = None) -> None:
        super().__init__(f"{message} ({log.name})" if log else message)
        lines = read_ends(log).decode(errors="replace").splitlines() if log else []
        self.log_tail = "\n".join(line[:300] for line in lines[-20:])


def positive(value: object, what: str) -> float:
    """A figure that a program reported. weft writes null for one that is not finite."""
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise Failed(f"{what} is {'null' if value is None else value}")
    return value


@dataclass
class Session:
    """What all stages share."""

    bin: Path
    python: str
    text: Path | None
    evidence: Evidence
    patience: float = 1  # A factor on the time limit of every command.
    stopped_by: str = ""  # The name of a signal. Its handler only sets this, and every wait looks at it.
    file_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    log: Path

    def kill(self) -> None:
        """Ends the process and its children. One that is stuck in the driver may not even die, and is left."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(5)

    def ended(self) -> bool:
        return self.child.poll() is not None

    def expect_status(self, expected: int, odd_shapes: bool = False) -> None:
        """Also fails if weft fell back from a library, since a figure would then be credited to the wrong kernel.

        With `odd_shapes`, libraries may turn calls down, and only a failed self-check counts.
        """
        if (status := self.child.returncode) != expected:
            raise Failed(f"exit status {status}" if status >= 0 else f"ended by: {signal.strsignal(-status)}", self.log)
        with self.log.open(errors="replace") as lines:
            # A launcher's tag, or half a line of standard output, may come before the message.
            fallbacks = (line for line in lines if FALLBACK in line and (not odd_shapes or "self-check" in line))
            if line := next(fallbacks, None):
                raise Failed(line[line.index(FALLBACK) :].strip(), self.log)


@dataclass
class Stage:
    name: str
    session: Session
    deadline: float
    variables: dict[str, str] = field(default_factory=dict)  # For the environment of all its commands.

    @property
    def bin(self) -> Path:
        return self.session.bin

    def file(self, label: str, suffix: str) -> Path:
        """A new path among the logs, with a plain name."""
        words = "-".join(re.findall(r"[\w.]+", f"{self.name} {label}"))
        return self.session.evidence.logs / f"{next(self.session.file_numbers):03}-{words}{suffix}"

    def report(self, check: str, result: str, detail: str, log_tail: str = "") -> None:
        self.session.evidence.add(Row(self.name, check, result, detail, log_tail))

    def check(self, check: str, body: Callable[[], str | None], success: str = "passed") -> None:
        """Adds a row, whatever `body` does. It returns the details of a success, or None if that needs no row."""
        if self.session.stopped_by:
            return
        try:
            detail = body()
        except Failed as failure:
            self.report(check, FAILED, str(failure), failure.log_tail)
        except Exception as error:  # noqa: BLE001 (a wrong result can break a check in any way)
            self.report(check, FAILED, f"{type(error).__name__}: {error}", traceback.format_exc(limit=-3))
        else:
            if detail is not None:
                self.report(check, success, detail)

    def measure(self, check: str, body: Callable[[], str]) -> None:
        self.check(check, body, "measured")

    def check_together(self, checks: Mapping[str, Callable[[], str | None]]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.check, checks, checks.values()))

    @contextlib.contextmanager
    def start(self, label: str, command: Command, one_gpu: bool = True, **variables: str) -> Iterator[Process]:
        """Starts a command with a log of its own, and kills whatever is left of it at the end of the block."""
        if time.monotonic() > self.deadline:
            raise Failed("not run, as the stage is out of time")
        words = [str(word) for word in command]
        variables = self.variables | variables
        if one_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        log = self.file(label, ".log")
        with log.open("w") as output:
            print("$", *(f"{name}={value}" for name, value in variables.items()), shlex.join(words), file=output)
            output.flush()
            child = subprocess.Popen(
                words,
                cwd=ROOT,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process = Process(child, log)
        try:
            yield process
        finally:
            process.kill()

    def wait_until(self, done: Callable[[], bool], seconds: float, log: Path) -> None:
        start = time.monotonic()
        while not done():
            if self.session.stopped_by:
                raise Failed(f"stopped by {self.session.stopped_by}", log)
            if (now := time.monotonic()) > min(start + seconds * self.session.patience, self.deadline):
                raise Failed(f"out of time after {now - start:.0f} s", log)
            time.sleep(0.02)

    def run(self, label: str, command: Command, seconds: float, one_gpu: bool = True, **variables: str) -> Path:
        """Runs a command, which must succeed within `seconds`, and returns its log."""
        with self.start(label, command, one_gpu, **variables) as process:
            self.wait_until(process.ended, seconds, process.log)
        process.expect_status(0)
        return process.log
