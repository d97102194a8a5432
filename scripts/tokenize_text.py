#!/usr/bin/env python3
# /// script
# requires-python = ">=3.10"
# dependencies = ["jinja2", "pyarrow", "transformers"]
# ///
"""Turns a corpus into token files for `weft train`, with AutoTokenizer's ids, in bounded memory.

A text file is one document. So is each record of JSON Lines, a JSON array, Parquet or CSV. Files may be compressed
with gzip, Zstandard, bzip2 or xz, and a folder stands for the files in it. Each document gets the tokenizer's own
special tokens, such as BOS, and then EOS, unless it has them already.

Records with "messages", "prompt" and "completion", or "input_ids" give a document file, which also says which tokens
to train on. Conversations are rendered with the tokenizer's chat template.
"""

import argparse
import io
import itertools
import re
import signal
import sys
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from weft_tokenize import InputError
from weft_tokenize.corpus import Corpus, list_files
from weft_tokenize.documents import DocumentWriter
from weft_tokenize.labels import Labeller, Prepared
from weft_tokenize.records import Records
from weft_tokenize.shards import ShardWriter, read_record
from weft_tokenize.tokenizer import Tokenizer, digest, tokenize_as_bytes

OTHER_TOKENIZER_STATUS, NO_TOKENIZER_STATUS = 3, 4


def find_inputs(inputs: list[Path], out: Path) -> list[Path]:
    if out.suffix != ".bin" or any(out.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out is {out}, but it must end in .bin and be none of the inputs")
    # The output may lie in a folder of inputs.
    own = re.compile(re.escape(str(out.parent.resolve() / out.stem)) + r"(_\d{3,})?\.bin(\.partial)?")
    files = [
        file for path in inputs for file in list_files(path) if file == path or not own.fullmatch(str(file.resolve()))
    ]
    if not files:
        raise InputError(f"{inputs[0]} holds no files of data")
    return files


def load_tokenizer(args: argparse.Namespace) -> Tokenizer:
    tokenizer = Tokenizer(args.tokenizer, args.trust_remote_code)
    if args.chat_template:
        tokenizer.auto.chat_template = args.chat_template.read_text(encoding="utf-8-sig")
    return tokenizer


def report_progress(corpus: Corpus, writer: ShardWriter) -> None:
    writer.check_room(corpus.share_read())
    if sys.stdout.isatty():
        print(f"{corpus.share_read():.0%}  {sum(writer.counts):,} tokens\r", end="", flush=True)


def nothing_in(corpus: Corpus, what: str) -> InputError:
    return InputError(f"there is no {what} in {corpus.path}" + " or the files before it" * (len(corpus.files) > 1))


def write_tokens(
    corpus: Corpus, texts: Iterable[Any], tokenizer: Tokenizer | None, writer: ShardWriter, add_eos: bool
) -> list[Path]:
    for ids in tokenizer.tokenize(texts, add_eos) if tokenizer else tokenize_as_bytes(texts):
        writer.write(ids)
        report_progress(corpus, writer)
    if not any(writer.counts):
        raise nothing_in(corpus, "text")
    if tokenizer is None:
        return writer.commit({"bytes": True})
    passed_over = {"passed_over": key} if (key := corpus.records.passed_over) else {}
    return writer.commit(tokenizer.record(writer.largest_used) | passed_over)


def write_text(args: argparse.Namespace, corpus: Corpus, texts: Iterable[Iterable[str]], maker: str) -> None:
    if not (args.tokenizer or args.bytes):
        print(f"error: {corpus.path} is text; give --tokenizer FOLDER, or --bytes.", file=sys.stderr)
        sys.exit(NO_TOKENIZER_STATUS)
    # `weft train` says this itself, from the file's record, so that a run from the cache hears it too.
    if (key := corpus.records.passed_over) and (args.bytes or not args.no_sample):
        print(
            f'note: the records of {corpus.path} have both "{args.field}" and "{key}", and all of the text is trained '
            f'on. To use "{key}" instead, give --field none.',
            file=sys.stderr,
        )
    tokenizer = None if args.bytes else load_tokenizer(args)
    with ShardWriter(args.out, tokenizer.largest_id if tokenizer else 255, maker, args.overwrite) as writer:
        paths = write_tokens(corpus, texts, tokenizer, writer, add_eos=not args.no_eos)
    print(f"{sum(writer.counts):,} tokens in", *paths)


def write_examples(args: argparse.Namespace, corpus: Corpus, examples: Iterable[Prepared], maker: str) -> None:
    if args.no_eos:
        raise InputError("--no-eos is for plain text, since a reply's end is what teaches a model to stop")
    labeller = corpus.records.labeller
    with DocumentWriter(args.out, maker, args.overwrite) as writer:
        for batch in labeller.documents(examples):
            writer.add(batch)
            report_progress(corpus, writer)
        if writer.first is None:
            raise nothing_in(corpus, "token with a label")
        sample = labeller.show(writer.first)
        writer.finish(labeller.notes() | {"sample": sample})
        writer.commit(labeller.record(writer.largest_used))
    documents = f"{writer.documents:,} document" + "s" * (writer.documents != 1)
    print(f"{documents} of {writer.counts[0]:,} tokens, {writer.targets:,} trained, in {args.out}")
    if writer.left_out:
        print(f"Documents that have no label, and are left out: {writer.left_out:,}")
    if labeller.reasoning_left_out:
        print(f"Replies whose reasoning the chat template leaves out: {labeller.reasoning_left_out:,}")
    if not args.no_sample:
        print(f"The first document:\n{sample}")


def tokenize(args: argparse.Namespace) -> None:
    labeller = Labeller(partial(load_tokenizer, args) if args.tokenizer else None, args.bytes, args.train_on == "all")
    corpus = Corpus(find_inputs(args.inputs, args.out), Records(args.field, labeller), args.plain)
    maker = digest([str(path and path.resolve()) for path in [args.tokenizer, *args.inputs]])
    with closing(iter(corpus)) as rest:
        first = next(rest, None)
        if first is None:
            raise nothing_in(corpus, "text")
        documents: Iterable[Any] = itertools.chain([first], rest)
        (write_examples if isinstance(first, Prepared) else write_text)(args, corpus, documents, maker)


def check(args: argparse.Namespace) -> None:
    tokenizer = Tokenizer(args.tokenizer, args.trust_remote_code)
    for path in args.inputs:
        record = read_record(path)
        if not tokenizer.identity(record.get("largest", 0)).items() <= record.items():
            print(f'error: {path} was made with "{record.get("name", "bytes")}", another tokenizer.', file=sys.stderr)
            sys.exit(OTHER_TOKENIZER_STATUS)


def save(args: argparse.Namespace) -> None:
    if args.out.exists():
        raise InputError(f"{args.out} exists; choose another --out")
    Tokenizer(args.tokenizer, args.trust_remote_code).save(args.out, args.save_for)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="weft-tokenize", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", type=Path, nargs="*", metavar="FILE")
    tokens = parser.add_mutually_exclusive_group()
    tokens.add_argument("--tokenizer", type=Path, metavar="FOLDER", help="a Hugging Face folder, or one JSON file")
    tokens.add_argument("--bytes", action="store_true", help="write the text's UTF-8, for a model that reads bytes")
    parser.add_argument("--out", type=Path, metavar="FILE.bin")
    parser.add_argument("--overwrite", action="store_true", help="replace an --out that another command made")
    parser.add_argument("--field", default="text", help="the key or column of each record's text (default: text)")
    parser.add_argument(
        "--train-on", choices=["replies", "all"], default="replies", help="the tokens of an example that get a label"
    )
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja file, in place of the tokenizer's")
    parser.add_argument("--no-sample", action="store_true", help="don't show the first document")
    parser.add_argument("--plain", action="store_true", help="take JSON and CSV files as text, syntax and all")
    parser.add_argument("--no-eos", action="store_true", help="don't end each document with the EOS token")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code in the tokenizer's folder"
    )
    other = parser.add_argument_group("instead of tokenising").add_mutually_exclusive_group()
    other.add_argument("--check", action="store_true", help="exit with 3 unless this tokenizer made the token files")
    other.add_argument("--save-for", metavar="MODEL_TYPE", help="copy the tokenizer to the folder --out, for a model")
    args = parser.parse_intermixed_args(words)
    if not (args.out or args.check) or not (args.inputs or args.save_for):
        parser.error("give --out and at least one FILE")
    if not args.tokenizer and (args.check or args.save_for or args.chat_template):
        parser.error("--check, --save-for and --chat-template need --tokenizer")
    return args


def main(words: list[str]) -> None:
    args = parse_arguments(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        (check if args.check else save if args.save_for else tokenize)(args)
    except InputError as error:
        sys.exit(f"error: {error}.")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}.")
    except KeyboardInterrupt:
        sys.exit("Interrupted; nothing was written.")


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The sample may have letters that the locale lacks.
    main(sys.argv[1:])
