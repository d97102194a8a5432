"""Reads the text of each record in JSON, Parquet and CSV files, a few records at a time."""

import csv
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from . import InputError, require

READ_CHARACTERS = 1 << 20
LONGEST_RECORD = 1 << 28
NOT_BLANK = re.compile(r"[^ \t\r\n\ufeff]")  # Files joined with cat have byte-order marks between their records.
NOT_TEXT = {"messages": "a conversation", "conversations": "a conversation", "completion": "a prompt and a completion"}
NOT_TEXT |= {"input_ids": "token ids"}


def text_of(record: Any, field: str) -> str:
    """The record's text. An error's message continues the record's place, as in "line 3 has no string"."""
    text = record.get(field) if isinstance(record, dict) else record
    if isinstance(text, str):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("has half of a surrogate pair") from error
        return text
    keys = [str(key) for key in record] if isinstance(record, dict) else []
    if field in keys:
        raise InputError(f'has no string "{field}": its value is {json.dumps(text, default=str):.40}')
    for key, meaning in NOT_TEXT.items():
        if key in keys:
            raise InputError(f'holds {meaning} ("{key}"), but weft trains on text; give each record a "{field}"')
    raise InputError(
        f'has no string "{field}" among {json.dumps(keys):.200}; name the right key with --field, or take the file as '
        "it stands with weft-tokenize --plain"
    )


class JsonReader:
    """Reads values that follow each other, as in JSON Lines, or the elements of one array."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file
        self.decode = json.JSONDecoder().raw_decode
        self.buffer = ""
        self.position = 0
        self.lines_dropped = 0

    def error_at(self, position: int, message: str) -> InputError:
        line = self.lines_dropped + self.buffer.count("\n", 0, position) + 1
        return InputError(f"line {line} {message}")

    def read_more(self) -> bool:
        """Drops what has been read, and at least doubles the rest."""
        rest = self.buffer[self.position :]
        if len(rest) >= LONGEST_RECORD:
            raise self.error_at(self.position, f"starts a record of more than {LONGEST_RECORD:,} characters")
        if more := self.file.read(max(READ_CHARACTERS, len(rest))):
            self.lines_dropped += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """Moves to the next character that isn't blank and returns it, or "" at the end."""
        while not (found := NOT_BLANK.search(self.buffer, self.position)):
            self.position = len(self.buffer)
            if not self.read_more():
                return ""
        self.position = found.start()
        return found.group()

    def next_text(self, field: str) -> str:
        while True:
            try:
                record, end = self.decode(self.buffer, self.position)
                text = text_of(record, field)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < 16
                if not (cut_off and self.read_more()):
                    raise self.error_at(self.position, f"is not JSON ({error.msg.removesuffix(' at')})") from error
            except (RecursionError, ValueError) as error:
                raise self.error_at(self.position, f"is not JSON that can be read ({error})") from error
            except InputError as error:
                raise self.error_at(self.position, str(error)) from error
            else:
                self.position = end
                return text

    def texts(self, field: str) -> Iterator[str]:
        while first := self.peek():
            if first != "[":
                yield self.next_text(field)
                continue
            self.position += 1
            while (mark := self.peek()) != "]":
                if mark:
                    yield self.next_text(field)
                if (mark := self.peek()) == ",":
                    self.position += 1
                elif mark != "]":
                    raise self.error_at(self.position, "is not JSON (the array lacks a comma or its end)")
            self.position += 1


def parquet_texts(file: IO[bytes], field: str) -> Iterator[str]:
    # Without a buffer size, pyarrow reads a whole row group, which may be the whole file.
    table = require("pyarrow.parquet", "Parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    others = {} if field in table.schema_arrow.names else dict.fromkeys(table.schema_arrow.names)
    row = 1
    try:
        if others:
            text_of(others, field)
        for batch in table.iter_batches(batch_size=256, columns=[field], use_threads=False):
            for record in batch.to_pylist():
                yield text_of(record, field)
                row += 1
    except InputError as error:
        raise InputError(f"row {row} {error}") from error


def table_texts(file: IO[str], field: str) -> Iterator[str]:
    """The delimiter is the one that makes `field` a column of the header."""
    csv.field_size_limit(LONGEST_RECORD)
    line, header = next(((number, text) for number, text in enumerate(file, 1) if text.strip()), (0, field))
    splits = {mark: [name.strip().lower() for name in next(csv.reader([header], delimiter=mark))] for mark in ",\t;"}
    delimiter = next((mark for mark, names in splits.items() if field.lower() in names), ",")
    names = [field if name == field.lower() else name for name in splits[delimiter]]
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    try:
        for row in rows:
            if len(row) > len(names):
                raise InputError("has more cells than the header; put text that holds the delimiter in quotes")
            if any(cell.strip() for cell in row):
                yield text_of(dict(zip(names, row, strict=False)), field).replace("\r\n", "\n")
    except csv.Error as error:
        raise InputError(f"line {line + rows.line_num} is not a row of a table ({error})") from error
    except InputError as error:
        raise InputError(f"line {line + rows.line_num} {error}") from error
