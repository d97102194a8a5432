"""Finds the files of a corpus, unpacks them, tells what each holds, and reads it as documents."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from . import InputError, require
from .labels import Prepared
from .records import Content, JsonReader, Records, parquet_contents, table_contents

# A document is its text, in parts of any size, or an example.
Document = Iterable[str] | Prepared

HEAD_BYTES = 1 << 16
UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: require("pyarrow", "Zstandard").input_stream(
        file, "zstd"
    ),
}
UNREADABLE = {
    rb"\xff\xfe|\xfe\xff|\x00\x00\xfe\xff": "is text in UTF-16 or UTF-32; save it as UTF-8",
    rb"%PDF-|\{\\rtf1|\xd0\xcf\x11\xe0": "is a PDF or a word processor's file; extract its text first",
    rb"PK\x03\x04": "is a zip archive or an office document; unpack it, or save its text",
    rb".{257}ustar(\x00|  \x00)": "is a tar archive; unpack it and give the folder",
    rb"ARROW1\x00|\xff\xff\xff\xff..\x00\x00": "is an Arrow file; save the data set with to_parquet or to_json",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file itself with git lfs pull",
    rb"\x88\xd8\x34\x01|\xa1\xd9\x34\x01|\x93NUMPY|MMIDIDX\x00|WEFTDOCS": "holds tokens already; name such files in --data",
}
CONTROL_BYTES = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
# A first line that opens an object and names a key, or an array of objects.
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*\{\s*|\{[ \t]*)"[^"\n]*"[ \t]*:')
# What a data set's folder holds beside its data.
NOT_DATA = re.compile(r"\..*|(readme|license)(\..*)?|dataset_(info|infos|dict)\.json|_success", re.IGNORECASE)


def list_files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or the data in a folder and its subfolders, in order of name."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in above:
        for entry in sorted(path.iterdir()):
            if not NOT_DATA.fullmatch(entry.name):
                yield from list_files(entry, (*above, path.resolve()))


class Rewound(io.RawIOBase):
    """A stream whose first bytes can be looked at before it is read, even if it is a pipe."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.head: bytes = stream.read(HEAD_BYTES)
        self.unread = io.BytesIO(self.head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.unread.readinto(buffer) or self.stream.readinto(buffer)


def check_is_text(head: bytes) -> None:
    for magic, message in UNREADABLE.items():
        if re.match(magic, head, re.DOTALL):
            raise InputError(f"it {message}")
    fewer, more = sorted([head[::2].count(0), head[1::2].count(0)])
    if more > max(1, len(head) // 100, 8 * fewer):
        raise InputError("it seems to be text in UTF-16, or bare tokens; save text as UTF-8")
    if len(CONTROL_BYTES.findall(head)) > max(1, len(head) // 32):
        raise InputError("it holds binary data, and not text, JSON or Parquet")


def as_document(content: Content) -> Document:
    return [content] if isinstance(content, str) else content


class Corpus:
    """The documents of many files, in order. Either all are text, or all are examples."""

    def __init__(self, files: list[Path], records: Records, plain: bool) -> None:
        self.files, self.records, self.plain = files, records, plain
        self.total_bytes = sum(path.stat().st_size for path in files)
        self.bytes_in_earlier_files = 0
        self.path = files[0]  # The file that is being read.
        self.file: IO[bytes] | None = None

    def __iter__(self) -> Generator[Document, None, None]:
        for path in self.files:
            self.path = path
            with path.open("rb") as self.file, self.naming_the_file():
                yield from self.documents_in(self.file)
            self.bytes_in_earlier_files += path.stat().st_size

    def share_read(self) -> float:
        """From 0 to 1, or 0 if that can't be told."""
        done = self.bytes_in_earlier_files
        if self.file and not self.file.closed and self.file.seekable():
            done += self.file.tell()
        return min(1, done / self.total_bytes) if self.total_bytes else 0

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text; save it as UTF-8") from error
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self.path} is damaged or cut short ({error}); copy or make it again") from error

    def plain_text(self, file: IO[str]) -> Iterator[str]:
        """The text with Windows line ends made plain. A carriage return on its own is kept."""
        held = ""
        with self.naming_the_file():
            while part := file.read(HEAD_BYTES):
                part = (held + part).replace("\r\n", "\n")
                held = "\r" if part.endswith("\r") else ""
                yield part.removesuffix(held)
        yield held

    def documents_in(self, file: IO[bytes]) -> Iterable[Document]:
        stream, name = Rewound(file), self.path.name.lower()
        if stream.head.startswith(b"PAR1\x15") or name.endswith(".parquet"):
            return map(as_document, parquet_contents(file, self.records))
        for magic, unpack in UNPACKERS.items():
            if re.match(magic, stream.head):
                stream, name = Rewound(unpack(io.BufferedReader(stream))), re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name)
                break
        check_is_text(stream.head)
        text = io.TextIOWrapper(io.BufferedReader(stream, HEAD_BYTES), encoding="utf-8-sig", newline="")
        is_json = name.endswith((".json", ".jsonl", ".ndjson")) or JSON_START.match(stream.head)
        if is_json and not self.plain:
            return map(as_document, JsonReader(text).contents(self.records))
        if name.endswith((".csv", ".tsv")) and not self.plain:
            return map(as_document, table_contents(text, self.records))
        self.records.check_kind(is_text=True)
        return [self.plain_text(text)]
