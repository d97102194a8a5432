"""Compares weft-tokenize with the tokenizers library's encode_batch, on the same text and the same cores.

weft-tokenize is timed from its input file to its synced shard, as one text file and as JSON Lines. encode_batch is
timed on documents that are already in memory, and its results are dropped. Loading the tokenizer is timed apart.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from tokenize_text import write_tokens
from weft_tokenize.corpus import Corpus
from weft_tokenize.labels import Labeller
from weft_tokenize.records import Records
from weft_tokenize.shards import ShardWriter
from weft_tokenize.tokenizer import Tokenizer

DOCUMENT_CHARACTERS, BATCH_DOCUMENTS = 2000, 1000


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and of CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a Hugging Face folder")
    parser.add_argument("text", type=Path, help="a text file, which is repeated up to --megabytes")
    parser.add_argument("--megabytes", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    args = parser.parse_args()

    start = time.perf_counter()
    tokenizer = Tokenizer(args.tokenizer)
    print(f"Importing transformers and loading the tokenizer: {time.perf_counter() - start:.1f} s")
    sample = args.text.read_text()
    text = sample * max(1, round(args.megabytes * 1e6 / len(sample.encode())))
    documents = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]

    def encode_batch() -> None:
        for first in range(0, len(documents), BATCH_DOCUMENTS):
            tokenizer.backend.encode_batch(documents[first : first + BATCH_DOCUMENTS])

    def weft_tokenize(path: Path) -> None:
        with ShardWriter(path.with_suffix(".bin"), tokenizer.largest_id, "", overwrite=True) as writer:
            corpus = Corpus([path], Records("text", Labeller(None, as_bytes=False, train_on_all=False)), plain=False)
            write_tokens(corpus, corpus, tokenizer, writer, add_eos=True)

    with tempfile.TemporaryDirectory() as scratch:
        plain, lines = Path(scratch, "a.txt"), Path(scratch, "a.jsonl")
        plain.write_text(text)
        lines.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        works: dict[str, Callable[[], None]] = {"encode_batch": encode_batch}
        works |= {"text": partial(weft_tokenize, plain), "JSON Lines": partial(weft_tokenize, lines)}
        rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(args.repeats)]

    best = {name: [min(times[name][clock] for times in rounds) for clock in (0, 1)] for name in works}
    megabytes, (base_wall, base_cpu) = len(text.encode()) / 1e6, best["encode_batch"]
    for name, (wall, cpu) in best.items():
        print(
            f"{name:12}  {megabytes / wall:5.2f} MB/s ({base_wall / wall:4.0%})"
            f"  {megabytes / cpu:5.2f} MB a CPU second ({base_cpu / cpu:4.0%})"
        )


if __name__ == "__main__":
    main()
