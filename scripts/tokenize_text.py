#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["tokenizers", "tqdm"]
# ///
"""Turns text and JSON Lines into token files for `weft train`, in constant memory.

A text file is one document. In a .jsonl or .ndjson file each line is one. Either may be compressed as .gz.
Each document gets the tokenizer's own special tokens, such as BOS, and then the end-of-sequence token.
"""

import argparse
import gzip
import io
import json
import os
import re
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

try:
    from tokenizers import Tokenizer
    from tqdm import tqdm
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing.name} is not installed; run: {sys.executable} -m pip install tokenizers tqdm")

PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 21
LONGEST_PIECE = 1 << 22
LONGEST_LINE = 1 << 28
SHARD_TOKENS = 2_000_000_000  # An llm.c header counts them in an int32.
HEADER_BYTES = 1024
# The last place where no token spans the gap: before a space between words, or after a lone line end.
LAST_BOUNDARY = re.compile(r".*(?:\w(?= \w)|\S\n(?=\S))", re.DOTALL)


class InputError(Exception):
    """Something that the user can mend."""


class Piece(NamedTuple):
    """Part of a document. It is encoded after `context`, the text before it, lest it look like a beginning."""

    context: str
    text: str
    is_last: bool


def split_document(document: TextIO) -> Iterator[Piece]:
    context, pending = "", document.read(PIECE_CHARACTERS)
    while more := document.read(PIECE_CHARACTERS):
        boundary = LAST_BOUNDARY.match(more)
        cut = len(pending) + (boundary.end() if boundary else 0)
        pending += more
        if boundary or cut >= LONGEST_PIECE:
            yield Piece(context, pending[:cut], is_last=False)
            context, pending = pending[cut - 2 : cut], pending[cut:]
    if pending:
        yield Piece(context, pending, is_last=True)


def read_json_lines(lines: TextIO, field: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(lambda: lines.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise InputError(f"line {number} is longer than {LONGEST_LINE} characters")
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} is not JSON ({error})") from error
        text = record.get(field) if isinstance(record, dict) else None
        if not isinstance(text, str):
            raise InputError(f'line {number} has no string "{field}"; name the right key with --field')
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"line {number} has half of a surrogate pair") from error
        yield from split_document(io.StringIO(text, newline=""))


def read_pieces(paths: list[Path], field: str) -> Iterator[Piece]:
    total = sum(path.stat().st_size for path in paths)
    with tqdm(total=total, unit="B", unit_scale=True, disable=None) as progress:
        for path in paths:
            with path.open("rb") as raw:
                unpacked = gzip.GzipFile(fileobj=raw) if path.suffix == ".gz" else raw
                text = io.TextIOWrapper(unpacked, encoding="utf-8-sig")
                is_json_lines = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
                start = progress.n
                try:
                    if path.name.lower().removesuffix(".gz").endswith(".json"):
                        raise InputError("name it .jsonl if it has a record on each line, or .txt to take it as text")
                    for piece in read_json_lines(text, field) if is_json_lines else split_document(text):
                        if raw.seekable():
                            progress.update(start + raw.tell() - progress.n)
                        yield piece
                except UnicodeDecodeError as error:
                    raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
                except (InputError, EOFError, gzip.BadGzipFile) as error:
                    raise InputError(f"{path}: {error}") from error


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # Each encoding has a cost of its own.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def load_tokenizer(path: Path) -> tuple[Any, int]:
    """What encodes text, and the largest id that it can give."""
    try:
        spec = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
        vocab = spec["model"]["vocab"]
        ids = vocab.values() if isinstance(vocab, dict) else range(len(vocab))
        largest_id = max([*ids, *(token["id"] for token in spec["added_tokens"])])
        tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
        # Since tokenizers 1.0 it has to be compiled, but transformers holds many environments to an older release.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, largest_id
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(
            f"cannot read {path} ({error}). transformers writes one with "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        ) from error


class Encoder:
    def __init__(self, folder: Path, add_eos: bool) -> None:
        self.tokenizer, self.largest_id = load_tokenizer(folder / "tokenizer.json")
        bare, wrapped = self.ids_of(["a"])[0], list(self.tokenizer.encode("a").ids)
        start = wrapped.index(bare[0])
        self.prefix: list[int] = wrapped[:start]
        self.suffix: list[int] = wrapped[start + len(bare) :]
        if add_eos and (eos := self.find_eos(folder)) not in self.suffix:
            self.suffix.append(eos)

    def ids_of(self, texts: list[str]) -> list[list[int]]:
        return [list(encoding.ids) for encoding in self.tokenizer.encode_batch(texts, add_special_tokens=False)]

    def find_eos(self, folder: Path) -> int:
        path = folder / "tokenizer_config.json"
        try:
            token = json.loads(path.read_bytes())["eos_token"]
            [[eos]] = self.ids_of([token["content"] if isinstance(token, dict) else token])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} names no eos_token of this tokenizer; give --no-eos to do without") from error
        return eos

    def encode(self, pieces: list[Piece]) -> Iterator[list[int]]:
        for piece, ids in zip(pieces, self.ids_of([piece.context + piece.text for piece in pieces]), strict=True):
            own = ids[len(self.ids_of([piece.context])[0]) :] if piece.context else self.prefix + ids
            yield own + self.suffix if piece.is_last else own


class ShardWriter:
    """llm.c shards: OUT.bin, then OUT_001.bin and so on. They get their names only once all are whole."""

    def __init__(self, out: Path, largest_id: int) -> None:
        self.out = out
        self.magic, self.version, self.code = (20240520, 1, "H") if largest_id < 1 << 16 else (20240801, 7, "I")
        self.files: dict[Path, BinaryIO] = {}
        self.total = 0
        self.start_shard()

    def shard_path(self, index: int) -> Path:
        return self.out.with_stem(f"{self.out.stem}_{index:03}") if index else self.out

    def start_shard(self) -> None:
        path = self.shard_path(len(self.files))
        self.file = self.files[path] = path.with_name(path.name + ".partial").open("wb")
        self.file.write(bytes(HEADER_BYTES))
        self.count = 0

    def finish_shard(self) -> None:
        self.file.seek(0)
        self.file.write(struct.pack("<3i", self.magic, self.version, self.count))
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()

    def write(self, ids: list[int]) -> None:
        if self.count + len(ids) > SHARD_TOKENS:
            self.finish_shard()
            self.start_shard()
        self.file.write(array(self.code, ids).tobytes())
        self.count += len(ids)
        self.total += len(ids)

    def commit(self) -> None:
        self.finish_shard()
        for path, file in self.files.items():
            Path(file.name).replace(path)

    def discard(self) -> None:
        for file in self.files.values():
            Path(file.name).unlink(missing_ok=True)


def tokenize(args: argparse.Namespace) -> None:
    if args.out.suffix != ".bin" or args.out.resolve() in [path.resolve() for path in args.inputs]:
        raise InputError(f"--out is {args.out}, but it must end in .bin and be none of the inputs")
    encoder = Encoder(args.tokenizer.parent if args.tokenizer.is_file() else args.tokenizer, not args.no_eos)
    writer = ShardWriter(args.out, encoder.largest_id)
    try:
        for batch in in_batches(read_pieces(args.inputs, args.field)):
            for ids in encoder.encode(batch):
                writer.write(ids)
        if writer.total == 0:
            raise InputError("the inputs hold no text")
        writer.commit()
    finally:
        writer.discard()
    print(f"{writer.total:,} tokens in", *writer.files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--tokenizer", type=Path, required=True, metavar="FOLDER", help="holds tokenizer.json")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.bin")
    parser.add_argument("--field", default="text", help="the key of the text in JSON Lines (default: text)")
    parser.add_argument("--no-eos", action="store_true", help="don't end each document with the EOS token")
    try:
        tokenize(parser.parse_args())
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted; nothing was written.")


if __name__ == "__main__":
    main()
