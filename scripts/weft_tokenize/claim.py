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
# How long another newcomer may take from finding the lock file free to writing its line there.
SECONDS_TO_WRITE = 0.3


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


def create_exclusively(path: Path) -> bool:
    """It succeeds for only one of several hosts, on NFS and Lustre too."""
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        return True
    return False


def first_line(path: Path) -> str:
    with suppress(FileNotFoundError), path.open(errors="replace") as file:
        return file.readline()
    return ""


def take(lock: Path, file: BinaryIO, line: str, is_new: bool) -> bool:
    """Writes `line` to the lock file unless another job holds it, and returns whether this one now does."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locked = True
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            return False
        locked = False
    if not is_new and not first_line(lock):
        time.sleep(SECONDS_TO_WRITE)
    host, space, _ = first_line(lock).partition(" ")
    may_have_rival = not is_new and not (locked and host == line.split()[0])
    if space and may_have_rival and has_heartbeat(lock):
        return False
    os.pwrite(file.fileno(), line.encode(), 0)
    os.fsync(file.fileno())
    # Where flock doesn't keep two newcomers apart, the last to write wins.
    if may_have_rival:
        time.sleep(SECONDS_TO_WRITE)
    return first_line(lock) == line or not leads_to(lock, file)


def leads_to(path: Path, file: BinaryIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))


@contextmanager
def claim(path: Path) -> Iterator[None]:
    lock = path.resolve().with_name(f".{path.resolve().name}.weft.lock")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    line = f"{boot} {os.getpid()} {time.time_ns()}\n"
    while True:
        is_new = create_exclusively(lock)
        with open(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if not take(lock, file, line, is_new):
                raise InputError(f"another job is using {path}; wait for it to end, or choose another name")
            if leads_to(lock, file):
                with holding(lock, file):
                    yield
                return


@contextmanager
def holding(lock: Path, file: BinaryIO) -> Iterator[None]:
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            os.utime(file.fileno())

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        lock.unlink(missing_ok=True)
