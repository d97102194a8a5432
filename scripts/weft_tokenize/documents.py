"""Writes a document file, whose layout train/data/document_file.h describes."""

import hashlib
import json
import struct
import tempfile
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

from .examples import IGNORED, Tokens
from .shards import ShardWriter

MAGIC, VERSION = b"WEFTDOCS", 1


class DocumentWriter(ShardWriter):
    """One file of any size. All that it keeps in memory is where each document starts."""

    def __init__(self, out: Path, maker: str, overwrite: bool) -> None:
        super().__init__(out, 1 << 31, maker, overwrite)
        self.starts: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))  # By length.
        self.digest = hashlib.sha256()
        self.documents = self.targets = self.left_out = self.largest_record = self.notes_bytes = 0
        self.first: Tokens | None = None

    def start_shard(self) -> None:
        super().start_shard()
        self.labels = self.cleanup.enter_context(tempfile.TemporaryFile(dir=self.out.parent, buffering=0))  # noqa: SIM115

    def add(self, batch: list[tuple[int, Tokens]]) -> None:
        ids, labels = array("i"), array("i")
        for record, document in batch:
            # Nothing comes before the first token, so it is no target.
            own = array("i", [IGNORED, *document.labels[1:]])
            targets = len(own) - own.count(IGNORED)
            if not targets:
                self.left_out += 1
                continue
            self.first = self.first or document
            self.documents += 1
            self.targets += targets
            if (largest := max(max(document.ids), max(own))) > self.largest_used:
                self.largest_used, self.largest_record = largest, record
            self.starts[len(own)].append(self.counts[0] + len(ids))
            ids.extend(document.ids)
            labels.extend(own)
            self.digest.update(struct.pack("<q", len(own)) + ids[-len(own) :].tobytes() + own.tobytes())
        self.put(self.file, ids.tobytes())
        self.put(self.labels, labels.tobytes())
        self.counts[0] += len(ids)

    def finish(self, notes: dict[str, Any]) -> None:
        """Writes all that follows the tokens. `commit` comes next."""
        self.labels.seek(0)
        while part := self.labels.read(1 << 20):
            self.put(self.file, part)
        lengths = sorted(self.starts)
        for length in lengths:
            self.put(self.file, self.starts[length].tobytes())
        self.put(self.file, b"".join(struct.pack("<2q", length, len(self.starts[length])) for length in lengths))
        counts = {"targets": self.targets, "left_out": self.left_out, "digest": self.digest.hexdigest()[:16]}
        largest = {"largest": self.largest_used, "largest_record": self.largest_record}
        encoded = json.dumps(counts | largest | notes).encode()
        self.put(self.file, encoded)
        self.notes_bytes = len(encoded)

    def header(self, count: int) -> bytes:
        return MAGIC + struct.pack("<5q", VERSION, count, self.documents, len(self.starts), self.notes_bytes)
