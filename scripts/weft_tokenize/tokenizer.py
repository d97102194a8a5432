"""A tokenizer as transformers reads it, and the record by which a token file names it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import InputError, require
from .pieces import Sizes, encode_documents

SETTINGS_FILES = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
FOLDER_FILES = [*SETTINGS_FILES, "tokenizer.json", "config.json", "vocab.json", "vocab.txt", "merges.txt"]
# Tokenizers with one vocabulary may still split or normalise text differently. This text shows it.
SAMPLE = "The café's 1234567 ﬁles\tAREN'T  here...\n\n    x=1;\n//a e\u0301 Привет, 世界。🙂 (http://a.b/c_d) "


def file_hash(path: Path) -> int | None:
    """The file as a big-endian number, modulo a prime: a hash that Python and cli/tokenizer.cpp both have at hand."""
    return int.from_bytes(path.read_bytes(), "big") % (2**53 - 111) if path.is_file() else None


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def load(path: Path, trust_remote_code: bool) -> Any:
    """What AutoTokenizer makes of a folder, or the tokenizer in one JSON file."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It would say that PyTorch is missing.
    transformers = require("transformers", "tokenising text")
    try:
        if path.is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
        return transformers.AutoTokenizer.from_pretrained(
            str(path), local_files_only=True, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The library raises nothing narrower.
        reason = " ".join(str(error).split()).replace(
            "`trust_remote_code=True`", "--trust-remote-code to weft-tokenize"
        )
        raise InputError(f"transformers cannot read a tokenizer from {path} ({reason:.600})") from error


class Tokenizer:
    def __init__(self, path: Path, trust_remote_code: bool = False) -> None:
        if not path.exists():
            raise InputError(
                f"there is no tokenizer at {path}; get one from the Hub with `hf download NAME --local-dir`"
            )
        # One of a folder's usual files stands for the folder.
        self.path = path.parent if path.is_file() and (path.name in FOLDER_FILES or path.suffix == ".model") else path
        self.trust_remote_code = trust_remote_code
        self.auto = load(self.path, trust_remote_code)
        vocabulary: dict[str, int] = self.auto.get_vocab()
        self.tokens = {number: token for token, number in vocabulary.items()}
        # For a folder with a config.json alone, transformers makes a tokenizer that has only special tokens.
        if len(vocabulary) <= len(self.auto.all_special_tokens) + 1:
            raise InputError(f"{self.path} has no tokenizer's files, such as tokenizer.json")
        self.largest_id = max(self.tokens)
        self.sizes = Sizes(overlap=max(512, 8 * max(map(len, vocabulary))))

        self.backend: Any = getattr(self.auto, "backend_tokenizer", None)
        self.prefix, self.suffix = self.find_wrapping()
        self.eos = self.find_eos(vocabulary)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens added."""
        if self.backend is None:
            return self.auto(texts, add_special_tokens=False)["input_ids"]
        # The fast one, from tokenizers 0.20 on, leaves out offsets. Both keep the settings of transformers' last call.
        encode_batch = getattr(self.backend, "encode_batch_fast", self.backend.encode_batch)
        return [encoding.ids for encoding in encode_batch(texts, add_special_tokens=False)]

    def is_weighed_whole(self, text: str) -> bool:
        """Only Unigram models, as in T5, score a word's tokens together."""
        if self.backend is None or type(self.backend.model).__name__ != "Unigram":
            return False
        words = self.backend.encode(text, add_special_tokens=False).word_ids
        return len(set(words[len(words) // 3 : 2 * len(words) // 3])) < 2

    def find_wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        for text in ("a", SAMPLE, *self.tokens.values()):
            wrapped, [bare] = self.auto(text)["input_ids"], self.encode([text])
            starts = [start for start in range(len(wrapped)) if wrapped[start : start + len(bare)] == bare]
            if bare and len(starts) == 1:
                return wrapped[: starts[0]], wrapped[starts[0] + len(bare) :]
        raise InputError(f"the tokenizer in {self.path} encodes no text")

    def find_eos(self, vocabulary: dict[str, int]) -> int | None:
        if self.path.is_file():
            try:
                return vocabulary.get(load(self.path.parent, self.trust_remote_code).eos_token)
            except InputError:
                return None
        if self.auto.eos_token_id is not None or not (self.path / "config.json").is_file():
            return self.auto.eos_token_id
        named = json.loads((self.path / "config.json").read_bytes()).get("eos_token_id")
        first = named[0] if named and isinstance(named, list) else named
        return first if isinstance(first, int) and first in self.tokens else None

    def ending(self, add_eos: bool) -> list[int]:
        """The ids that end each document."""
        if not add_eos or self.eos in self.suffix or (self.eos is None and self.suffix):
            return self.suffix
        if self.eos is None:
            raise InputError(
                f"{self.path} names no EOS token to end documents with; set eos_token in its tokenizer_config.json, or "
                "run weft-tokenize with --no-eos"
            )
        return [*self.suffix, self.eos]

    def ends_with(self, ids: list[int], ending: list[int]) -> bool:
        """Whether a document ends so, but for white space such as the line end that editors add."""
        last = ids[-8:]
        if ending[-1] not in last:
            return False
        end = len(last) - last[::-1].index(ending[-1])
        return last[:end][-len(ending) :] == ending and not self.auto.decode(last[end:]).strip()

    def tokenize(self, documents: Iterable[Iterable[str]], add_eos: bool) -> Iterator[list[int]]:
        """Batches of the documents' ids. Each starts and ends with its special tokens, once."""
        ending, starts, tail = self.ending(add_eos), True, list[int]()
        for runs in encode_documents(documents, self, self.sizes):
            batch: list[int] = []
            for ids, ends in runs:
                if starts and (ids or ends):
                    batch += self.prefix if ids[: len(self.prefix)] != self.prefix else []
                    starts, tail = False, []
                batch += ids
                tail = tail[-8:] + ids[-8:]
                if ends:
                    batch += ending if ending and not self.ends_with(tail, ending) else []
                    starts = True
            yield batch

    def identity(self, largest_used: int) -> dict[str, Any]:
        """Equal for two tokenizers if ids up to `largest_used` mean the same to both. Later added tokens may differ."""
        size = self.auto.vocab_size
        return {
            "vocabulary": digest([[self.tokens.get(number) for number in range(size)], self.encode([SAMPLE])]),
            "added": digest([self.tokens.get(number) for number in range(size, largest_used + 1)]),
            "largest": largest_used,
        }

    def special_ids(self) -> dict[str, int | None]:
        return {"bos": self.prefix[0] if self.prefix else self.auto.bos_token_id, "eos": self.eos}

    def record(self, largest_used: int) -> dict[str, Any]:
        """What a token file says of its tokenizer. The hashes let `weft train` know the same files without Python."""
        names = sorted({*SETTINGS_FILES, "tokenizer.json", *self.auto.vocab_files_names.values()})
        files = {name: file_hash(self.path / name) for name in names} if self.path.is_dir() else {}
        if not any(files.values()):
            files = {"tokenizer.json": file_hash(self.path) or 0}
        name = os.path.basename(os.path.abspath(self.path)).encode(errors="replace").decode()[:48]
        return {"name": name, "files": files, **self.identity(largest_used), **self.special_ids()}

    def save(self, folder: Path, model_type: str) -> None:
        """Writes this tokenizer for a model of that type, with the part of a config.json that it decides."""
        if self.eos is not None:
            self.auto.eos_token = self.tokens[self.eos]
        self.auto.save_pretrained(str(folder))
        if self.backend is not None:
            # This class takes tokenizer.json as it stands, in old and new releases alike.
            settings = json.loads((folder / "tokenizer_config.json").read_bytes())
            settings.pop("auto_map", None)
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        ids = {f"{name}_token_id": number for name, number in self.special_ids().items()}
        config = {"model_type": model_type, "vocab_size": self.largest_id + 1, **ids}
        (folder / "config.json").write_text(json.dumps(config))
        if Tokenizer(folder).identity(self.largest_id) != self.identity(self.largest_id):
            raise InputError(
                f'beside a model of type "{model_type}", transformers would split text by other rules than those of '
                f'{self.path}, so an export would read other tokens; choose a model of type "llama"'
            )


def tokenize_as_bytes(documents: Iterable[Iterable[str]]) -> Iterator[list[int]]:
    """Batches of the documents' UTF-8. Each ends with a line end, as bytes have no EOS."""
    batch = bytearray()
    for document in documents:
        last = "\n"
        for part in document:
            batch += part.encode()
            last = part[-1:] or last
            if len(batch) >= 1 << 20:
                yield list(batch)
                batch.clear()
        batch += b"" if last == "\n" else b"\n"
    yield list(batch)
