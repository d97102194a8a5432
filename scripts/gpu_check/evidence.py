"""The table of results and the archive of logs, both kept up to date on disk while the checks run."""

import contextlib
import io
import os
import tarfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HEADER = "| Stage | Check | Result | Detail |\n|---|---|---|---|"
FAILED = "FAILED"
# A longer log loses its middle, so that one talkative program can't make the archive too large to copy back.
MOST_BYTES_OF_A_LOG = 1 << 19


@dataclass
class Row:
    stage: str
    check: str
    result: str  # FAILED, "passed", "skipped", or "measured" for a figure that has no pass mark.
    detail: str
    log_tail: str = ""

    def markdown(self) -> str:
        cells = (
            " ".join(cell.replace("|", "/").split()) for cell in (self.stage, self.check, self.result, self.detail)
        )
        return f"| {' | '.join(cells)} |"

    def indented_tail(self) -> str:
        return "".join(f"    {line}\n" for line in self.log_tail.splitlines())


def read_ends(path: Path) -> bytes:
    """A file, without its middle if it is very long."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= MOST_BYTES_OF_A_LOG:
            return file.read(MOST_BYTES_OF_A_LOG)
        head = file.read(MOST_BYTES_OF_A_LOG // 2)
        file.seek(-MOST_BYTES_OF_A_LOG // 2, os.SEEK_END)
        return head + b"\n[...]\n" + file.read(MOST_BYTES_OF_A_LOG // 2)


def show(text: str) -> None:
    """Prints at once. A lost terminal must not end the checks."""
    with contextlib.suppress(OSError):
        os.write(1, text.encode(errors="replace"))


class Evidence:
    """Writes table.md and logs.tar.gz in `out`. Each is replaced whole, so even SIGKILL leaves them readable."""

    def __init__(self, out: Path, logs: Path) -> None:
        self.out, self.logs = out, logs
        self.rows: list[Row] = []
        self.start = time.monotonic()
        self.lock = threading.RLock()
        self.save()
        show(HEADER + "\n")

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.result == FAILED]

    def add(self, row: Row) -> None:
        with self.lock:
            self.rows.append(row)
            show(f"{row.markdown()}\n{row.indented_tail()}")
            self.save(with_logs=row.result == FAILED)

    def finish(self) -> None:
        summary = f"{len(self.failures)} of {len(self.rows)} failed, in {time.monotonic() - self.start:.0f} s."
        self.save(summary=summary)
        show(f"\n{summary} The table and the logs are in {self.out}.\n")
        show("".join(f"{row.markdown()}\n" for row in self.failures))

    def save(self, with_logs: bool = True, summary: str = "The checks did not finish.") -> None:
        with self.lock:
            lines = [HEADER, *(row.markdown() for row in self.rows), "", summary, ""]
            lines += [f"## {row.stage}: {row.check}\n\n{row.indented_tail()}" for row in self.rows if row.log_tail]
            self.replace("table.md", "\n".join(lines).encode(errors="replace"))
            if with_logs:
                self.replace("logs.tar.gz", self.archive())

    def archive(self) -> bytes:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as tar:
            for path in sorted(self.logs.rglob("*")):
                # This passes over folders, and files that a running command has just removed.
                with contextlib.suppress(OSError):
                    contents = read_ends(path)
                    entry = tarfile.TarInfo(f"logs/{path.relative_to(self.logs)}")
                    entry.size, entry.mtime = len(contents), path.stat().st_mtime
                    tar.addfile(entry, io.BytesIO(contents))
        return packed.getvalue()

    def replace(self, name: str, contents: bytes) -> None:
        draft = self.out / f".{name}"
        draft.write_bytes(contents)
        draft.replace(self.out / name)
