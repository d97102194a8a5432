"""Encodes documents of any length in bounded memory, and gives the ids that encoding each one whole would give.

No rule about where text may be cut holds for every tokenizer, so the tokenizer itself is asked. A long document is
encoded in pieces that overlap. Tokens near a piece's edges may be wrong, since it lacks the text beyond them. Two
pieces are joined only if both give the middle of their overlap the same tokens:

    first piece    ... [the][ quick][ brown][ fo]
    overlap alone           [ick][ brown][ fo]
    second piece            [ick][ brown][ fox][ jumps] ...

Where they don't, the second piece is started a little later, which brings it into step in a run like "aaaa...". If
that fails too, the two become one longer piece.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from . import InputError


class Encoder(Protocol):
    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def is_weighed_whole(self, text: str) -> bool:
        """Whether the middle of the text lies in a word whose tokens are chosen by a score over all of it."""


@dataclass(frozen=True)
class Sizes:
    """In characters, but for `batch`."""

    overlap: int  # Several times the longest token.
    piece: int = 1 << 17
    batch: int = 1 << 21  # Bytes that are encoded in one call, on all cores.
    longest_run: int = 1 << 22  # Up to this length, white space and words that are weighed whole are never cut.
    longest_piece: int = 1 << 24


class Piece(NamedTuple):
    text: str
    is_last: bool


def split(document: Iterable[str], sizes: Sizes) -> Iterator[Piece]:
    """Each piece starts with the last `overlap` characters of the one before. An empty document has none."""
    pending = ""
    for part in document:
        pending += part
        start = 0
        while len(pending) - start > sizes.piece + sizes.overlap:
            yield Piece(pending[start : start + sizes.piece + sizes.overlap], is_last=False)
            start += sizes.piece
        pending = pending[start:]
    if pending:
        yield Piece(pending, is_last=True)


def in_batches(documents: Iterable[Iterable[str]], sizes: Sizes) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for document in documents:
        for piece in split(document, sizes):
            batch.append(piece)
            size += len(piece.text.encode()) + 64  # Each encoding has a cost of its own.
            if size >= sizes.batch:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


class Joiner:
    """Joins the pieces of one document. It holds the latest piece until the next one shows where its ids end."""

    def __init__(self, encoder: Encoder, sizes: Sizes, text: str, ids: list[int]) -> None:
        self.encoder, self.encode, self.sizes = encoder, encoder.encode, sizes
        self.hold(text, ids, given=0)

    def hold(self, text: str, ids: list[int], given: int) -> None:
        self.text, self.ids = text, ids
        self.encoded = len(text)  # How much of the text the ids are of.
        self.given = given  # How many of them the piece before has covered.

    def catch_up(self) -> None:
        if self.encoded == len(self.text):
            return
        [ids] = self.encode([self.text])
        if ids[: self.given] != self.ids[: self.given]:
            raise InputError(f"the tokens at {self.text[:40]!r} depend on text far ahead; end the document sooner")
        self.hold(self.text, ids, self.given)

    def is_settled(self, overlap: str, alone: list[int]) -> bool:
        """Whether the overlap's tokens are the same wherever the text ends.

        They are not in a run that is split from its end, as some tokenizers group digits. If the split repeats with
        any period, one of the powers of two moves it.
        """
        # What ends a blank run can change all of it, and a score's rounding depends on where its sum began.
        is_run = overlap[len(overlap) // 2 :].isspace() or self.encoder.is_weighed_whole(overlap)
        if is_run and len(self.text) < self.sizes.longest_run:
            return False
        shortened = [overlap[: -(1 << power)] for power in range((len(overlap) // 16).bit_length())]
        half = len(alone) // 2
        return all(ids[:half] == alone[:half] for ids in self.encode(shortened))

    def try_to_join(self, text: str, ids: list[int]) -> list[int] | None:
        """If the next piece can take over, holds it and returns the rest of the ids of this one."""
        for shift in range(self.sizes.overlap // 4):
            overlap = text[shift : self.sizes.overlap]
            [alone] = self.encode([overlap])
            quarter = (len(alone) + 2) // 4
            end = len(self.ids) - (len(alone) - quarter)
            if end < self.given or self.ids[end:] != alone[quarter:]:
                continue
            if not self.is_settled(overlap, alone):
                return None
            if shift:
                [ids] = self.encode([text[shift:]])
            if ids[: len(alone) - quarter] != alone[: len(alone) - quarter]:
                return None
            finished = self.ids[self.given : end]
            self.hold(text[shift:], ids, given=quarter)
            return finished
        return None

    def add(self, text: str, ids: list[int]) -> list[int]:
        """Takes the next piece with its ids, and returns those ids of the document that are now certain."""
        # A piece that keeps growing is encoded again only when it has doubled.
        if self.encoded == len(self.text) or len(self.text) >= min(2 * self.encoded, self.sizes.longest_piece):
            self.catch_up()
            if (finished := self.try_to_join(text, ids)) is not None:
                return finished
            if len(self.text) >= self.sizes.longest_piece:
                raise InputError(
                    f"this tokenizer takes more than {self.sizes.longest_piece:,} characters, up to {text[:40]!r}, as "
                    "one word that can't be cut; break it up or remove it"
                )
        self.text += text[self.sizes.overlap :]
        return []

    def finish(self) -> list[int]:
        self.catch_up()
        return self.ids[self.given :]


def encode_ahead(batches: Iterable[list[Piece]], encoder: Encoder) -> Iterator[Iterable[tuple[Piece, list[int]]]]:
    """Encodes each batch while the caller writes the one before and the next is read."""
    with ThreadPoolExecutor(1) as thread:
        started = []
        for batch in batches:
            started.append((batch, thread.submit(encoder.encode, [piece.text for piece in batch])))
            if len(started) == 2:
                pieces, ids = started.pop(0)
                yield zip(pieces, ids.result(), strict=True)
        for pieces, ids in started:
            yield zip(pieces, ids.result(), strict=True)


def encode_documents(
    documents: Iterable[Iterable[str]], encoder: Encoder, sizes: Sizes
) -> Iterator[list[tuple[list[int], bool]]]:
    """Yields batches of consecutive runs of ids, each with whether it ends its document."""
    joiner = None
    for batch in encode_ahead(in_batches(documents, sizes), encoder):
        runs = []
        for (text, is_last), ids in batch:
            if joiner:
                runs.append((joiner.add(text, ids), False))
            elif not is_last:
                joiner = Joiner(encoder, sizes, text, ids)
            if is_last:
                runs.append((joiner.finish() if joiner else ids, True))
                joiner = None
        yield runs
