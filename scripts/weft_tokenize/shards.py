"""Writes llm.c shards, with a record of their tokenizer in a part of the header that llm.c leaves empty.

The header is 256 little-endian int32s: the magic, the version, the count of tokens, and zeros. From byte 256 it holds
"WEFT", the record's version as an int32, and the record as JSON, padded with zeros.
"""

import json
import os
import shutil
import struct
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from . import InputError
from .claim import claim

if TYPE_CHECKING:
    from typing import Self  # Python 3.10 lacks it.

HEADER_BYTES = 1024
RECORD_OFFSET = 256
RECORD_START = b"WEFT" + struct.pack("<i", 1)
SHARD_TOKENS = 2_000_000_000  # The header counts them in an int32.


def read_record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        record = file.read(HEADER_BYTES)[RECORD_OFFSET:]
    try:
        if record.startswith(RECORD_START):
            return json.loads(record.removeprefix(RECORD_START).rstrip(b"\0"))
    except ValueError:
        pass
    raise InputError(f"{path} has no record of its tokenizer that this release can read")


def shard_path(out: Path, index: int) -> Path:
    return out.with_stem(f"{out.stem}_{index:03}") if index else out


def existing_shards(out: Path) -> Iterator[Path]:
    index = 0
    while shard_path(out, index).exists():
        yield shard_path(out, index)
        index += 1


def partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


class ShardWriter:
    """OUT.bin, then OUT_001.bin and so on. They get their names only once all are whole.

    An existing file is replaced only on request, or if the same `maker` wrote it. A hidden note beside the shards says
    who did, so that the shards themselves depend on nothing but their tokens and tokenizer.
    """

    def __init__(self, out: Path, largest_id: int, maker: str, overwrite: bool) -> None:
        self.out, self.maker, self.overwrite = out, maker, overwrite
        self.note = out.with_name(f".{out.name}.maker")
        self.magic, self.version, self.code = (20240520, 1, "H") if largest_id < 1 << 16 else (20240801, 7, "I")
        self.files: dict[Path, BinaryIO] = {}
        self.counts: list[int] = []
        self.largest_used = 0

    def __enter__(self) -> "Self":
        self.out.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as self.cleanup:
            self.cleanup.enter_context(claim(self.out))
            self.start_shard()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def made(self, path: Path, by_this_maker: bool) -> bool:
        """Whether the note lists the file as it is now."""
        try:
            note = json.loads(self.note.read_bytes())
            return note["shards"][path.name] == stamp(path) and (note["maker"] == self.maker or not by_this_maker)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def start_shard(self) -> None:
        path = shard_path(self.out, len(self.files))
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file; choose another --out")
        if path.exists() and path.stat().st_size and not (self.overwrite or self.made(path, by_this_maker=True)):
            raise InputError(
                f"{path} exists, and this command didn't make it; choose another --out, or give --overwrite"
            )
        self.file = self.files[path] = self.cleanup.enter_context(partial(path).open("wb", buffering=0))
        self.cleanup.callback(partial(path).unlink, missing_ok=True)
        self.counts.append(0)
        self.put(self.file, bytes(HEADER_BYTES))

    def put(self, file: BinaryIO, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            raise InputError(f"cannot write {self.out}: {error.strerror}") from error

    def write(self, ids: list[int]) -> None:
        if self.counts[-1] + len(ids) > SHARD_TOKENS:
            self.start_shard()
        self.put(self.file, array(self.code, ids).tobytes())
        self.counts[-1] += len(ids)
        self.largest_used = max(self.largest_used, max(ids, default=0))

    def check_room(self, share_read: float) -> None:
        """Stops early if the rest clearly won't fit, going by the tokens so far."""
        written = sum(self.counts) * array(self.code).itemsize
        needed = written * (1 - share_read) / share_read if share_read else 0
        free = shutil.disk_usage(self.out.parent).free
        if needed > 2 * free:
            raise InputError(
                f"{self.out} needs about {needed / 1e6:,.0f} MB more, but its disk has {free / 1e6:,.0f} MB free"
            )

    def header(self, count: int) -> bytes:
        return struct.pack("<3i", self.magic, self.version, count)

    def commit(self, record: dict[str, Any] | None) -> list[Path]:
        encoded = (
            RECORD_START + json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() if record else b""
        )
        if len(encoded) > HEADER_BYTES - RECORD_OFFSET:
            raise InputError("the names of the tokenizer's files are too long for a shard's header")
        for file, count in zip(self.files.values(), self.counts, strict=True):
            file.seek(0)
            self.put(file, self.header(count).ljust(RECORD_OFFSET, b"\0") + encoded)
            os.fsync(file.fileno())
        # A wildcard would mix the further shards of an earlier, longer result with the new ones.
        for path in list(existing_shards(self.out))[len(self.files) :]:
            if self.made(path, by_this_maker=False):
                path.unlink()
            else:
                print(f"note: {path} is left as it is, and is no part of this result.", file=sys.stderr)
        paths = list(self.files)
        self.note.write_text(json.dumps({"maker": self.maker, "shards": {p.name: stamp(partial(p)) for p in paths}}))
        for path in paths:
            partial(path).replace(path)
        return paths
