"""Turns examples into documents: token ids, each with a label or none."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from . import InputError
from .chat import ChatTemplate, Draft, count_lost_reasoning
from .examples import IGNORED, Completion, Example, Tokens
from .tokenizer import Tokenizer

BATCH_SIZE = 1 << 18  # Characters or ids.
SHOWN_RUNS, SHOWN_CHARACTERS = 8, 200


@dataclass
class Prepared:
    """An example with its template applied."""

    parts: list[Tokens | Draft]
    needs_special_tokens: bool = False  # A chat template writes its own.

    def size(self) -> int:
        return 64 + sum(len(part.text if isinstance(part, Draft) else part.ids) for part in self.parts)


def abridged(text: str) -> str:
    """One line, with line ends and other unprintable characters as escapes."""
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} [...] {text[-SHOWN_CHARACTERS // 2 :]}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


class Labeller:
    """The tokenizer is loaded only once an example needs it, so `input_ids` need no package at all."""

    def __init__(self, load_tokenizer: Callable[[], Tokenizer] | None, as_bytes: bool, train_on_all: bool) -> None:
        self.load_tokenizer, self.as_bytes, self.train_on_all = load_tokenizer, as_bytes, train_on_all
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        self.wrote_bytes = False
        self.reasoning_left_out = 0
        self.stops: set[int] = set()  # The special tokens that end replies.

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            if self.load_tokenizer is None:
                raise InputError(f"holds {what}, which needs the model's tokenizer; give --tokenizer FOLDER")
            try:
                self.tokenizer = self.load_tokenizer()
            except InputError as error:
                raise InputError(f"holds {what}, but {error}") from error
            if self.tokenizer.backend is None:
                raise InputError(f"holds {what}, but only a tokenizer.json can tell which tokens are the reply's")
        return self.tokenizer

    def prepare(self, example: Example) -> Prepared:
        """Does all that can fail, while the reader can still name the line."""
        if isinstance(example, Tokens):
            return Prepared([example])
        if not isinstance(example, Completion):
            self.template = self.template or ChatTemplate(self.need_tokenizer("a conversation").auto)
            drafts = self.template.drafts(example, self.train_on_all)
            self.reasoning_left_out += count_lost_reasoning(example, drafts, self.train_on_all)
            return Prepared([*drafts])
        text, context = example.prompt + example.completion, "" if self.train_on_all else example.prompt
        encoded = text.encode()
        if self.as_bytes:
            self.wrote_bytes = True
            ids, start = list(encoded.removesuffix(b"\n") + b"\n"), len(context.encode())
            return Prepared([Tokens(ids, [IGNORED] * start + ids[start:])])
        self.need_tokenizer("a prompt and a completion")
        return Prepared([Draft(text, [(len(context), len(text))], ends_turns=False)], needs_special_tokens=True)

    @cached_property
    def special_ids(self) -> set[int]:
        assert self.tokenizer
        return {number for number, token in self.tokenizer.auto.added_tokens_decoder.items() if token.special}

    def label(self, draft: Draft, encoding: Any, needs_special_tokens: bool) -> Tokens:
        """A token is trained on if any of its characters lies in a span."""
        assert self.tokenizer
        ids, offsets = encoding.ids, encoding.offsets
        labels = [IGNORED] * len(ids)
        for start, end in draft.spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect_left(offsets, end, key=lambda offset: offset[0])
            labels[first:last] = ids[first:last]
            visible = (ids[at] for at in reversed(range(first, last)) if draft.text[slice(*offsets[at])].strip())
            if draft.ends_turns:
                self.stops |= {next(visible, IGNORED)} & self.special_ids
        if not needs_special_tokens:
            return Tokens(ids, labels)
        prefix, ending = self.tokenizer.prefix, self.tokenizer.ending(add_eos=True)
        self.stops.update(ending[-1:])
        prefix = [] if ids[: len(prefix)] == prefix else prefix
        ending = [] if self.tokenizer.ends_with(ids, ending) else ending
        return Tokens(prefix + ids + ending, [IGNORED] * len(prefix) + labels + ending)

    def documents(self, examples: Iterable[Prepared]) -> Iterator[list[tuple[int, Tokens]]]:
        """Batches of documents, each with the number of its record, from 1."""
        numbered = enumerate(examples, 1)
        while True:
            batch, size = [], 0
            for number, example in numbered:
                batch += [(number, part, example.needs_special_tokens) for part in example.parts]
                if (size := size + example.size()) >= BATCH_SIZE:
                    break
            if not batch:
                return
            texts = [part.text for _, part, _ in batch if isinstance(part, Draft)]
            backend = self.tokenizer.backend if self.tokenizer else None
            encodings = iter(backend.encode_batch(texts, add_special_tokens=False) if backend else [])
            yield [
                (number, self.label(part, next(encodings), bare) if isinstance(part, Draft) else part)
                for number, part, bare in batch
            ]

    def show(self, document: Tokens) -> str:
        """A line for each run of tokens that are trained on, or are not."""
        trained = [index > 0 and label != IGNORED for index, label in enumerate(document.labels)]
        lines = []
        for is_trained, run in itertools.groupby(zip(trained, document.ids, strict=True), key=lambda pair: pair[0]):
            ids = [token for _, token in run]
            if self.tokenizer:
                text = self.tokenizer.backend.decode(ids, skip_special_tokens=False)
            elif self.wrote_bytes and max(ids) < 256:
                text = bytes(ids).decode(errors="replace")
            else:
                text = " ".join(map(str, ids))
            lines.append(f"  {'trained' if is_trained else 'context'} | {abridged(text)}")
        return "\n".join(lines[:SHOWN_RUNS] + ["  ..."] * (len(lines) > SHOWN_RUNS))

    def record(self, largest_used: int) -> dict[str, Any] | None:
        """What the file says of its tokenizer."""
        return self.tokenizer.record(largest_used) if self.tokenizer else {"bytes": True} if self.wrote_bytes else None

    def notes(self) -> dict[str, Any]:
        """What `weft train` needs to give an export the same template, to make it stop, and for its notices."""
        template = self.template.auto.chat_template if self.template else None
        return {
            "train_on": "all" if self.train_on_all else "replies",
            "chat_template": template if isinstance(template, str) else None,
            "stops": sorted(self.stops),
            **({"reasoning_left_out": self.reasoning_left_out} if self.reasoning_left_out else {}),
        }
