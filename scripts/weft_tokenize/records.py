"""Reads each record of JSON, Parquet and CSV files, a few records at a time."""

import csv
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from . import InputError, require
from .examples import EXAMPLE_KEYS, LEADING_KEYS, example_of, shown, without_padding
from .labels import Labeller, Prepared

READ_CHARACTERS = 1 << 20
LONGEST_RECORD = 1 << 28
NOT_BLANK = re.compile(r"[^ \t\r\n\ufeff]")  # Files joined with cat have byte-order marks between their records.

# A record's text, or the example that it holds.
Content = str | Prepared


class Records:
    """Tells what each record holds. An error's message continues the record's place, as in "line 3 has no string"."""

    def __init__(self, field: str, labeller: Labeller) -> None:
        self.field, self.labeller = field, labeller
        self.are_text: bool | None = None  # The first decides for all.
        self.passed_over: str | None = None  # The key of an example in a record whose text was taken.

    def check_kind(self, is_text: bool) -> None:
        if self.are_text not in (None, is_text):
            kinds = ["an example with labels", "plain text"]
            raise InputError(
                f"holds {kinds[is_text]}, and the data before it {kinds[not is_text]}. Keep them in separate files, and "
                "mix those with weights: --data chats.jsonl:0.7 text.jsonl:0.3"
            )
        self.are_text = is_text

    def content(self, record: Any) -> Content:
        fields = record if isinstance(record, dict) else {self.field: record}
        text = fields.get(self.field)
        try:
            # Among examples, a text is only one more key.
            if not isinstance(text, str) or self.are_text is False:
                if example := example_of(fields, self.field, self.labeller.train_on_all):
                    self.check_kind(is_text=False)
                    return self.labeller.prepare(example)
                if not isinstance(text, str):
                    raise self.why_no_text(fields)
            if self.are_text is None:
                self.passed_over = next((key for key in LEADING_KEYS if key in fields and key != self.field), None)
            self.check_kind(is_text=True)
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("has half of a surrogate pair") from error
        return text

    def why_no_text(self, fields: dict[str, Any]) -> InputError:
        if self.field in fields:
            return InputError(f'has no string "{self.field}": its value is {shown(fields[self.field])}')
        return InputError(
            f'has no string "{self.field}" among {json.dumps(list(fields)):.200}, and no "messages", "prompt" with '
            '"completion", or "input_ids"; name the right key with --field, or take the file as it stands with '
            "weft-tokenize --plain"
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

    def next_content(self, records: Records) -> Content:
        while True:
            try:
                record, end = self.decode(self.buffer, self.position)
                content = records.content(record)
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
                return content

    def contents(self, records: Records) -> Iterator[Content]:
        while first := self.peek():
            if first != "[":
                yield self.next_content(records)
                continue
            self.position += 1
            while (mark := self.peek()) != "]":
                if mark:
                    yield self.next_content(records)
                if (mark := self.peek()) == ",":
                    self.position += 1
                elif mark != "]":
                    raise self.error_at(self.position, "is not JSON (the array lacks a comma or its end)")
            self.position += 1


def parquet_contents(file: IO[bytes], records: Records) -> Iterator[Content]:
    # Without a buffer size, pyarrow reads a whole row group, which may be the whole file.
    table = require("pyarrow.parquet", "Parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    has_examples = any(key in names for key in LEADING_KEYS)
    columns = [name for name in names if name == records.field or (has_examples and name in EXAMPLE_KEYS)]
    row = 1
    try:
        if not columns:
            raise records.why_no_text(dict.fromkeys(names))
        for batch in table.iter_batches(batch_size=256, columns=columns, use_threads=False):
            for record in batch.to_pylist():
                yield records.content({key: without_padding(value) for key, value in record.items()})
                row += 1
    except InputError as error:
        raise InputError(f"row {row} {error}") from error


def table_contents(file: IO[str], records: Records) -> Iterator[Content]:
    """The delimiter is the one that makes the field, or the key of an example, a column of the header."""
    field = records.field
    csv.field_size_limit(LONGEST_RECORD)
    line, header = next(((number, text) for number, text in enumerate(file, 1) if text.strip()), (0, field))
    splits = {mark: [name.strip().lower() for name in next(csv.reader([header], delimiter=mark))] for mark in ",\t;"}
    delimiter = next((mark for mark, names in splits.items() if {field.lower(), *LEADING_KEYS} & set(names)), ",")
    names = [field if name == field.lower() else name for name in splits[delimiter]]
    rows = csv.reader(file, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    try:
        for row in rows:
            if len(row) > len(names):
                raise InputError("has more cells than the header; put text that holds the delimiter in quotes")
            if any(cell.strip() for cell in row):
                yield records.content(
                    {name: cell.replace("\r\n", "\n") for name, cell in zip(names, row, strict=False)}
                )
    except csv.Error as error:
        raise InputError(f"line {line + rows.line_num} is not a row of a table ({error})") from error
    except InputError as error:
        raise InputError(f"line {line + rows.line_num} {error}") from error
