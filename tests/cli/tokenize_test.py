"""Tests weft-tokenize against AutoTokenizer on each whole document. Skipped without its packages."""

import bz2
import contextlib
import csv
import fcntl
import gzip
import importlib.util
import io
import json
import lzma
import os
import random
import struct
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

if not (importlib.util.find_spec("transformers") and importlib.util.find_spec("pyarrow")):
    sys.exit(77)

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts"))
sys.dont_write_bytecode = True
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import pyarrow
import pyarrow.parquet
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

import tokenize_text
from weft_tokenize import InputError, records, shards
from weft_tokenize.pieces import Sizes, encode_documents
from weft_tokenize.tokenizer import Tokenizer

BOS, EOS = 0, 1
WORDS = ["the", "quick", "brown", "fox", "isn't", "a", "café", "cafe\u0301", "Привет", "🙂", "1984", "</s>", "<mask>"]
CODE = ["x=1;\n//a\n", "if (a) {\n", "    return b;\n", "}\n\n", "\t", "// note\n", "'s", "\r"]
# Words with a leading space, digits in threes, and punctuation that takes the line ends and slashes after it.
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def random_text(rng: random.Random, stretches: int, longest_run: int) -> str:
    """Stretches of prose, code, Chinese, digits, and long runs of one character or a few."""

    def stretch() -> str:
        size = rng.randrange(1, longest_run)
        return rng.choice(
            [
                " ".join(rng.choices(WORDS, k=size // 5)),
                "".join(rng.choices(CODE, k=size // 8)),
                "".join(rng.choices("世界你好的一是不了人我在。", k=size)),
                "".join(rng.choices("0123456789", k=size)),
                "".join(rng.choices("abc", k=size)),
                (rng.choice(["a", "ab", "1", "-", " ", "\n", "好", " \n", CODE[0]]) * size)[:size],
            ]
        )

    return "".join(stretch() for _ in range(stretches))


def train(kind: str, seed: int = 0) -> Any:
    """A small tokenizer with the rules of a family of real ones."""
    special = ["<s>", "</s>", "<unk>"]
    common = {"vocab_size": 450, "special_tokens": special, "show_progress": False}
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    trainer = trainers.BpeTrainer(**common, max_token_length=13, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
    if kind == "gpt2":
        tokenizer.pre_tokenizer = as_bytes
    elif kind in ("split", "digits from the right"):
        rule = SPLIT if kind == "split" else r"\d{1,3}(?=(?:\d{3})*(?!\d))"
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), tokenizers.decoders.ByteLevel()
        splitter = pre_tokenizers.Split(tokenizers.Regex(rule), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, as_bytes])
    elif kind == "no words":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(**common, unk_token="<unk>", max_piece_length=12)
    else:
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**common)
    rng = random.Random(seed)
    tokenizer.train_from_iterator([random_text(rng, 5, 40) for _ in range(100)], trainer)
    tokenizer.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


class InAFolder(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(scratch.name)

    def save(self, tokenizer: Any, folder: str = "model", **settings: Any) -> Any:
        """Writes a folder, and returns what AutoTokenizer makes of it."""
        Path(folder).mkdir(exist_ok=True)
        tokenizer.save(f"{folder}/tokenizer.json")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | settings
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return AutoTokenizer.from_pretrained(folder)


class Pieces(InAFolder):
    def runs_of(self, text: str, tokenizer: Tokenizer, sizes: Sizes) -> list[list[int]]:
        parts = [text[start : start + 77] for start in range(0, len(text), 77)]
        return [ids for batch in encode_documents([parts], tokenizer, sizes) for ids, _ in batch]

    def test_small_pieces_always_give_the_ids_of_the_whole(self) -> None:
        for kind in ("gpt2", "split", "digits from the right", "no words", "unigram", "wordpiece"):
            auto, tokenizer, joins = self.save(train(kind)), Tokenizer(Path("model")), 0
            for seed in range(int(os.environ.get("WEFT_TEST_SEEDS", "12"))):
                rng = random.Random(seed)
                text = random_text(rng, 12, 900)
                runs = self.runs_of(text, tokenizer, Sizes(overlap=104, piece=rng.randrange(104, 400), batch=2000))
                whole = auto(text, add_special_tokens=False).input_ids
                self.assertTrue([token for run in runs for token in run] == whole, f"{kind}, seed {seed}")
                joins += sum(map(bool, runs)) - 1
            self.assertGreater(joins, 30, kind)

    def test_a_run_of_any_length_is_encoded_in_short_pieces(self) -> None:
        sizes = Sizes(overlap=104, piece=211, longest_run=400, longest_piece=1000)
        for kind in ("gpt2", "split", "no words"):
            auto, tokenizer = self.save(train(kind)), Tokenizer(Path("model"))
            for unit in ("a", "ab", "1", "12345", "好", " ", CODE[0]):
                text = "x" + unit * (3001 // len(unit))
                ids = [token for run in self.runs_of(text, tokenizer, sizes) for token in run]
                self.assertTrue(ids == auto(text, add_special_tokens=False).input_ids, f"{kind}, {unit!r}")

    def test_a_word_that_cannot_be_cut_or_held_is_refused(self) -> None:
        self.save(train("digits from the right"))
        with self.assertRaisesRegex(InputError, "more than 1,000 characters"):
            self.runs_of("1" * 3000, Tokenizer(Path("model")), Sizes(104, 211, longest_piece=1000))


class Command(InAFolder):
    documents = ("the quick fox", '世界, "a"\nbrown', "café " * 50)
    trained = train("split")

    def setUp(self) -> None:
        super().setUp()
        self.auto = self.save(self.trained)
        self.lines = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in self.documents).encode()

    def expected(self, *documents: str) -> list[int]:
        return [token for text in documents for token in [*self.auto(text).input_ids, EOS]]

    def command(self, *words: str) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            tokenize_text.main([*([] if "--bytes" in words else ["--tokenizer", "model"]), "--out", "out.bin", *words])
        return output.getvalue()

    def shard(self, name: str = "out.bin") -> list[int]:
        """Reads it as llm.c does."""
        shard = Path(name).read_bytes()
        magic, version, count = struct.unpack_from("<3i", shard)
        code = {(20240520, 1): "H", (20240801, 7): "I"}[magic, version]
        return list(struct.unpack(f"<{count}{code}", shard[1024:]))

    def tokens_of(self, name: str, contents: bytes, *options: str) -> list[int]:
        Path(name).write_bytes(contents)
        self.command(name, "--overwrite", *options)
        return self.shard()

    @contextlib.contextmanager
    def refusal(self, phrase: str) -> Iterator[None]:
        with self.assertRaises(SystemExit) as stop:
            yield
        self.assertIn(phrase, str(stop.exception.code))

    def test_text_gives_the_same_file_however_it_was_saved(self) -> None:
        text = random_text(random.Random(1), 600, 900).replace("\r", "\r.")
        self.assertGreater(len(text), 3 * Sizes(0).piece // 2)
        self.assertTrue(self.tokens_of("a.txt", text.encode()) == self.expected(text))
        plain = Path("out.bin").read_bytes()
        self.tokens_of("b.txt.gz", gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")))
        self.assertTrue(Path("out.bin").read_bytes() == plain)

    def test_each_record_is_a_document_in_every_format(self) -> None:
        rows = [{"id": 1, "text": text} for text in self.documents]
        parquet, table = io.BytesIO(), io.StringIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
        csv.writer(table, delimiter=";").writerows([["id", "Text"], [], *([1, text] for text in self.documents)])
        frames = [pyarrow.compress(half, "zstd", asbytes=True) for half in (self.lines[:50], self.lines[50:])]
        files = {
            "a.jsonl": self.lines,
            "windows.jsonl": b"\xef\xbb\xbf\r\n" + self.lines.replace(b"\n", b"\r\n \r\n").rstrip(),
            "lines.txt": self.lines,
            "a.json.gz": gzip.compress(self.lines),
            "a.jsonl.zst": b"".join(frames),
            "a.jsonl.bz2": bz2.compress(self.lines),
            "packed": lzma.compress(self.lines),
            "array.json": json.dumps(rows, indent=2).encode(),
            "strings.json": json.dumps(self.documents).encode(),
            "a.parquet": parquet.getvalue(),
            "a.csv": table.getvalue().encode(),
        }
        with mock.patch.object(records, "READ_CHARACTERS", 7):
            for name, contents in files.items():
                self.assertEqual(self.tokens_of(name, contents), self.expected(*self.documents), name)
        self.assertEqual(self.tokens_of("a.jsonl", self.lines, "--plain"), self.expected(self.lines.decode()))
        self.assertEqual(self.tokens_of("b.jsonl", b'{"body": "a"}', "--field", "body"), self.expected("a"))
        self.assertEqual(
            bytes(self.tokens_of("a.jsonl", self.lines, "--bytes")).decode(), "\n".join([*self.documents, ""])
        )

    def test_a_folder_is_its_data_files_in_order(self) -> None:
        for name in ("b/2.txt", "b/1.txt", "a.txt", "README.md", ".git/HEAD"):
            Path("set", name).parent.mkdir(parents=True, exist_ok=True)
            Path("set", name).write_text(name)
        for _ in range(2):
            self.command("set", "--out", "set/out.bin")
            self.assertEqual(self.shard("set/out.bin"), self.expected("a.txt", "b/1.txt", "b/2.txt"))

    def test_what_is_not_a_corpus_is_named_and_the_old_output_is_kept(self) -> None:
        Path("out.bin").write_text("old")
        packed = gzip.compress(random.Random(0).randbytes(99_000).hex().encode())
        for name, contents, phrase in [
            ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}\n', 'a.jsonl: line 3 has no string "text" among ["body"]'),
            ("a.jsonl", b'{"text": "a"}\n{"text": "b\n{"text": "c"}', "a.jsonl: line 2 is not JSON"),
            ("a.json", b'[{"text": "a"},', "lacks a comma or its end"),
            ("chat", b'{"messages": [{"role": "user", "content": "a"}]}\n', "has no chat template"),
            ("a.jsonl", b'{"text": "a"}\n{"prompt": "a", "completion": "b"}\n', "line 2 holds an example"),
            ("a.gz", packed[:-99], "a.gz is damaged"),
            ("a.gz", packed[:20] + bytes(99) + packed[119:], "a.gz is damaged"),
            ("a.zst", pyarrow.compress(self.lines, "zstd", asbytes=True)[:-9], "a.zst is damaged"),
            ("a.parquet", b"PAR1\x15 and no more", "a.parquet is damaged"),
            ("a.txt", "some text".encode("utf-16"), "UTF-16"),
            ("a.txt", "some text".encode("utf-16-be"), "UTF-16"),
            ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8"),
            ("a.txt", b"%PDF-1.4\n", "PDF"),
            ("a.txt", b"", "no text"),
        ]:
            with self.subTest(phrase), self.refusal(phrase):
                self.tokens_of(name, contents)
            self.assertEqual([path.read_text() for path in Path().glob("*out*")], ["old"])

    def test_a_document_has_one_bos_and_one_eos(self) -> None:
        for text in ("<s>the fox", "the fox</s>", "<s>the fox</s>"):
            self.assertEqual(self.tokens_of("a.txt", text.encode()), self.expected("the fox"))
        self.assertEqual(self.tokens_of("a.txt", b"the fox</s>\n").count(EOS), 1)
        self.assertEqual(self.tokens_of("a.txt", b"the</s>fox").count(EOS), 2)
        self.assertEqual(self.tokens_of("a.txt", b"the fox", "--no-eos"), self.expected("the fox")[:-1])

    def test_the_folder_is_read_as_transformers_reads_it(self) -> None:
        size = self.trained.get_vocab_size()
        limited = tokenizers.Tokenizer.from_str(self.trained.to_str())
        limited.enable_truncation(2)
        limited.enable_padding(length=50)
        self.save(limited, eos_token=None, added_tokens_decoder={size: {"content": "<tool>", "special": True}})
        with self.refusal("names no EOS"):
            self.tokens_of("a.txt", b"a")
        Path("model/config.json").write_text('{"model_type": "llama", "eos_token_id": [1, 2]}')
        self.assertEqual(self.tokens_of("a.txt", b"<tool>" * 3), [BOS, size, size, size, EOS])

    def test_a_tokenizer_file_is_used_in_place_of_the_one_beside_it(self) -> None:
        other = train("no words")
        other.save("model/other.json")
        self.assertEqual(
            self.tokens_of("a.txt", b"the fox", "--tokenizer", "model/other.json"), [*other.encode("the fox").ids, EOS]
        )
        Path("bare").mkdir()
        Path("bare/config.json").write_text('{"model_type": "llama"}')
        with self.refusal("bare"):
            self.command("a.txt", "--tokenizer", "bare")

    def test_large_ids_are_exact(self) -> None:
        wide = tokenizers.Tokenizer(
            models.WordLevel({"<unk>": 0, "</s>": EOS} | {f"{n}": n for n in range(2, 65537)}, "<unk>")
        )
        wide.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.save(wide)
        self.assertEqual(self.tokens_of("a.txt", b"65535 65536"), [65535, 65536, EOS])

    def test_an_output_is_replaced_only_by_its_maker_or_on_request(self) -> None:
        self.tokens_of("a.txt", b"the")
        Path("a.txt").write_text("fox")
        Path("b.txt").write_text("brown")
        self.command("a.txt")
        with self.refusal("--overwrite"):
            self.command("b.txt")
        with self.refusal("none of the inputs"):
            self.command("out.bin", "--overwrite")
        with open(".out.bin.weft.lock", "wb") as other_job, self.refusal("another job"):
            fcntl.flock(other_job, fcntl.LOCK_EX)
            self.command("a.txt")
        self.assertEqual(self.shard(), self.expected("fox"))

    def test_a_shorter_result_leaves_no_shard_of_a_longer_one(self) -> None:
        with mock.patch.object(shards, "SHARD_TOKENS", 1 << 20):
            self.assertEqual(len(self.tokens_of("a.txt", b"a" * (1 << 20) + b"b", "--bytes")), 1 << 20)
            self.assertEqual(self.shard("out_001.bin"), list(b"b\n"))
            self.tokens_of("a.txt", b"a", "--bytes")
        self.assertFalse(Path("out_001.bin").exists())

    def test_the_record_tells_tokenizers_apart_by_what_their_ids_mean(self) -> None:
        self.tokens_of("a.txt", b"the fox")
        extended = tokenizers.Tokenizer.from_str(self.trained.to_str())
        extended.add_tokens(["<tool>"])
        self.save(extended, "extended", eos_token="<tool>")
        self.command("--check", "out.bin", "--tokenizer", "extended")
        self.save(train("split", seed=1), "other")
        with contextlib.redirect_stderr(io.StringIO()), self.refusal("3"):
            self.command("--check", "out.bin", "--tokenizer", "other")

    def test_version_1_of_the_record_is_read_and_written(self) -> None:
        fixture = ROOT / "tests/fixtures/tokenized-v1"
        self.command("--check", str(fixture / "text.bin"), "--tokenizer", str(fixture))
        self.command(str(fixture / "text.txt"), "--tokenizer", str(fixture))
        self.assertEqual(Path("out.bin").read_bytes(), (fixture / "text.bin").read_bytes())


if __name__ == "__main__":
    unittest.main()
