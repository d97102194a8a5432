"""Holds an output file against other jobs, by the protocol that train/io/claim.h describes."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from . import InputError

HEARTBEAT_SECONDS, SILENCE_SECONDS = 1, 10


def last_touched(path: Path) -> int | None:
    """Opening the file anew makes NFS ask the server instead of its cache."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def has_heartbeat(path: Path) -> bool:
    first = last_touched(path)
    for _ in range(10 * SILENCE_SECONDS):
        time.sleep(0.1)
        if (latest := last_touched(path)) != first:
            return latest is not None
    return False


def is_in_use(lock: Path, file: BinaryIO, boot: str) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locked = True
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            return True
        locked = False
    host, space, _ = file.readline().decode(errors="replace").partition(" ")
    return bool(space) and not (locked and host == boot) and has_heartbeat(lock)


def leads_to(path: Path, file: BinaryIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))


@contextmanager
def claim(path: Path) -> Iterator[None]:
    lock = path.resolve().with_name(f".{path.resolve().name}.weft.lock")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    while True:
        with open(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if is_in_use(lock, file, boot):
                raise InputError(f"another job is using {path}; wait for it to end, or choose another name")
            if leads_to(lock, file):
                with holding(lock, file, f"{boot} {os.getpid()} {time.time_ns()}\n"):
                    yield
                return


@contextmanager
def holding(lock: Path, file: BinaryIO, line: str) -> Iterator[None]:
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            os.utime(file.fileno())

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        os.pwrite(file.fileno(), line.encode(), 0)
        yield
    finally:
        released.set()
        heart.join()
        lock.unlink(missing_ok=True)
