"""Tests scripts/tokenize_text.py against encoding each whole document at once. Skipped without its packages."""

import gzip
import importlib.util
import json
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

if not (importlib.util.find_spec("tokenizers") and importlib.util.find_spec("tqdm")):
    sys.exit(77)

from tokenizers import Tokenizer

SCRIPT = Path(__file__).parents[2] / "scripts/tokenize_text.py"
# Several times the size of the pieces that the script reads.
TEXT = "".join(f"Line {number}: the  café is open, 世界.\n" + "\n" * (number % 3) for number in range(6000))
EOS = 1


class TokenizeText(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)

    def make_tokenizer(self, first_id: int = 2) -> Any:
        """Like Llama 2's, which starts with BOS and puts a space before whatever it is given."""
        merges = [["▁", "t"], ["▁t", "h"], ["▁th", "e"], ["▁", "▁"], ["\n", "\n"], ["▁", "L"], ["L", "i"]]
        tokens = sorted(set(TEXT.replace(" ", "▁"))) + ["".join(pair) for pair in merges]
        names = ["<s>", "</s>", *(f"<{number}>" for number in range(2, first_id)), *tokens]
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        spec = {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": name, **flags} for i, name in enumerate(names[:2])],
            "normalizer": {"type": "Sequence", "normalizers": spaces},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": template,
                "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
            "model": {"type": "BPE", "vocab": {name: i for i, name in enumerate(names)}, "merges": merges},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(spec))
        tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
        (self.folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def run_script(self, name: str, contents: bytes) -> subprocess.CompletedProcess[str]:
        (self.folder / name).write_bytes(contents)
        command = [sys.executable, str(SCRIPT), "--tokenizer", ".", "--out", "out.bin", name]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)

    def tokens_of(self, name: str, contents: bytes) -> list[int]:
        self.assertEqual(self.run_script(name, contents).stderr, "")
        shard = (self.folder / "out.bin").read_bytes()
        magic, version, count = struct.unpack_from("<3i", shard)
        code = {(20240520, 1): "H", (20240801, 7): "I"}[magic, version]
        return list(struct.unpack(f"<{count}{code}", shard[1024:]))

    def test_streaming_windows_text_gives_the_tokens_of_the_whole(self) -> None:
        expected = [*self.make_tokenizer().encode(TEXT).ids, EOS]
        self.assertTrue(self.tokens_of("a.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == expected)

    def test_each_record_is_a_document_and_large_ids_are_exact(self) -> None:
        tokenizer = self.make_tokenizer(first_id=65530)
        documents = ["the café", "世界 is\nopen"]
        lines = "\n\n".join(json.dumps({"text": text}) for text in documents)
        expected = [token for text in documents for token in [*tokenizer.encode(text).ids, EOS]]
        self.assertGreater(max(expected), 65535)
        self.assertEqual(self.tokens_of("a.jsonl.gz", gzip.compress(lines.encode())), expected)

    def test_a_bad_line_is_named_and_the_old_output_is_kept(self) -> None:
        self.make_tokenizer()
        (self.folder / "out.bin").write_text("old")
        result = self.run_script("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n')
        self.assertEqual(result.returncode, 1)
        self.assertIn('a.jsonl: line 2 has no string "text"', result.stderr)
        self.assertEqual([path.read_text() for path in self.folder.glob("out*")], ["old"])


if __name__ == "__main__":
    unittest.main()
