"""Tests the documents that weft-tokenize makes of conversations and other examples. Skipped without its packages."""

import contextlib
import gzip
import importlib.util
import io
import itertools
import json
import os
import struct
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

if not all(importlib.util.find_spec(name) for name in ("transformers", "pyarrow", "jinja2")):
    sys.exit(77)

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts"))
sys.dont_write_bytecode = True

import pyarrow
import pyarrow.parquet
import tokenizers

import tokenize_text
from weft_tokenize.examples import Tokens, example_of, without_padding

TOKENIZER = tokenizers.Tokenizer(
    tokenizers.models.BPE(
        {token: n for n, token in enumerate([*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġy"])},
        [("Ġ", "y")],
    )
)
TOKENIZER.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = tokenizers.decoders.ByteLevel()
TOKENIZER.add_special_tokens(["<s>", "</s>", "<end>", "<assistant>"])
TOKENIZER.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TOOLS = "{% for tool in tools or [] %}can {{ tool.name }};{% endfor %}"
CUE = "{% if add_generation_prompt %}<assistant>{% endif %}"


def template(content: str = "{{ m.content }}", before: str = "", after: str = CUE) -> str:
    return "<s>" + before + "{% for m in messages %}<{{ m.role }}>" + content + "<end> {% endfor %}" + after


def chat(*contents: str, system: str = "") -> list[dict[str, Any]]:
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


class Examples(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(scratch.name)
        Path("model").mkdir()
        TOKENIZER.save("model/tokenizer.json")
        self.use(template("{{ m.content }}" + CALLS, TOOLS))

    def use(self, chat_template: str) -> None:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": chat_template}
        Path("model/tokenizer_config.json").write_text(json.dumps(settings))

    def read(self, name: str, *options: str) -> list[str]:
        """Each document's text, in order, with the tokens that have a label in brackets."""
        with contextlib.redirect_stdout(io.StringIO()):
            tokenize_text.main(["--tokenizer", "model", "--out", "out.bin", "--overwrite", name, *options])
        data = Path("out.bin").read_bytes()
        _, count, documents, _, notes = struct.unpack_from("<5q", data, 8)
        self.notes = json.loads(data[-notes:])
        values = struct.unpack_from(f"<{2 * count}i{documents}q", data, 1024)
        pairs = list(zip(values[:count], values[count : 2 * count], strict=True))
        self.assertTrue(all(label in (token, -100) for token, label in pairs))
        return [
            "".join(
                ("[{}]" if trained else "{}").format(TOKENIZER.decode([token for token, _ in run], False))
                for trained, run in itertools.groupby(pairs[start:end], key=lambda pair: pair[1] >= 0)
            )
            for start, end in itertools.pairwise([*sorted(values[2 * count :]), count])
        ]

    def marked(self, record: Any, *options: str) -> list[str]:
        Path("a.jsonl").write_text(json.dumps(record))
        return self.read("a.jsonl", *options)

    def assert_refused(self, record: Any, phrase: str) -> None:
        Path("a.jsonl").write_text('{"input_ids": [1, 2]}\n\n' + json.dumps(record))
        with self.subTest(phrase), self.assertRaises(SystemExit) as stop:
            self.read("a.jsonl")
        self.assertRegex(str(stop.exception.code), f"a.jsonl: line 3 .*{phrase}")

    def test_the_replies_and_their_ends_are_trained_on(self) -> None:
        record = {"messages": chat("Hi", "Hi", "<assistant>Hi", "世🙂", "Bye", system="S")}
        marked = "<s><system>S<end> <user>Hi<end> <assistant>[Hi<end> ]<user><assistant>Hi<end> <assistant>[世🙂<end> ]"
        self.assertEqual(self.marked(record), [marked + "<user>Bye<end> "])
        self.assertEqual(self.notes["stops"], [TOKENIZER.token_to_id("<end>")])
        self.assertIn("\n  trained | 世🙂<end> \n  context | <user>Bye", self.notes["sample"])
        self.assertEqual(
            self.marked({"messages": chat("a", "b")}, "--train-on", "all"), ["<s>[<user>a<end> <assistant>b<end> ]"]
        )
        self.assertEqual(self.marked({"messages": chat("a", "b")[1:]}), ["<s><assistant>[b<end> ]"])

    def test_every_spelling_of_a_conversation_is_the_same(self) -> None:
        messages = chat("a", "b", system="S")
        speakers = [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]
        parts = [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        expected = self.marked({"messages": messages})
        for record in (
            {"conversations": speakers, "system": "S"},
            {"messages": parts, "prompt": "a", "tools": []},
            {"messages": json.dumps(messages)},
            {"prompt": messages[:2], "completion": messages[2:]},
        ):
            self.assertEqual(self.marked(record), expected, record)
        self.assertEqual(self.marked({"chosen": messages}, "--field", "chosen"), expected)

        line = json.dumps({"messages": messages})
        Path("b.gz").write_bytes(gzip.compress(f"\r\n{line}\r\n \r\n{line}".encode("utf-8-sig")))
        Path("b.json").write_text(json.dumps([{"messages": messages}] * 2, indent=2))
        rows = [{"messages": messages}, {"messages": [message | {"weight": 1} for message in messages]}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "b.parquet")
        for name in ("b.gz", "b.json", "b.parquet"):
            self.assertEqual(self.read(name), expected * 2, name)

    def test_a_call_is_trained_on_and_its_result_is_not(self) -> None:
        call = {"name": "f", "arguments": '{"x":1}'}
        openai = [{"role": "assistant", "content": None, "tool_calls": [{"function": call}]}]
        sharegpt = [{"from": "function_call", "value": json.dumps(call)}]
        for turn in (openai, sharegpt):
            messages = [*chat("a"), *turn, {"role": "tool", "content": "2"}, *chat("", "b")[1:]]
            self.assertEqual(
                self.marked({"messages": messages, "tools": '[{"name": "f"}]'}),
                ['<s>can f;<user>a<end> <assistant>[f({"x": 1})<end> ]<tool>2<end> <assistant>[b<end> ]'],
            )

    def test_tags_say_what_is_trained_on_and_a_weight_of_0_leaves_a_reply_out(self) -> None:
        tagged = "{% if m.role == 'user' %}{{ m.content }}{% else %}: {%- generation %}\n{{ m.content }}"
        messages = chat("a", "b", "c", "d")
        Path("own.jinja").write_text(template(tagged + "{% endgeneration -%} {% endif %}"))
        self.assertEqual(
            self.marked({"messages": messages}, "--chat-template", "own.jinja"),
            ["<s><user>a<end> <assistant>:[b]<end> <user>c<end> <assistant>:[d]<end> "],
        )
        messages[1]["weight"] = 0
        self.assertIn(
            ":b<end> <user>c<end> <assistant>:[d]",
            self.marked({"messages": messages}, "--chat-template", "own.jinja")[0],
        )
        self.assertIn(">b<end> <user>c<end> <assistant>[d", self.marked({"messages": messages})[0])

    def test_a_reply_keeps_the_reasoning_that_the_template_drops_from_history(self) -> None:
        self.use(template("{% if m.role == 'assistant' and loop.last %}({{ m.why }}){% endif %}{{ m.content }}"))
        messages = chat("a", "b", "c", "b", "e", "f")
        messages[1]["why"] = "1"
        turns = [f"<user>{q}<end> <assistant>[{a}<end> ]" for q, a in (("a", "(1)b"), ("c", "()b"), ("e", "()f"))]
        self.assertEqual(self.marked({"messages": messages}), ["<s>" + "".join(turns)])

    def test_reasoning_that_the_template_leaves_out_is_counted(self) -> None:
        messages = chat("a", "b", "c", "d", "e", "f")
        messages[1]["reasoning_content"], messages[3]["thinking"], messages[5]["reasoning"] = " 1\n", "2", ""
        self.marked({"messages": messages})
        self.assertEqual(self.notes["reasoning_left_out"], 2)
        self.use(template("{{ (m.reasoning_content or m.thinking) | trim if loop.last }}{{ m.content }}"))
        self.marked({"messages": messages})
        self.assertNotIn("reasoning_left_out", self.notes)
        self.marked({"messages": messages}, "--train-on", "all")
        self.assertEqual(self.notes["reasoning_left_out"], 2)

    def test_each_reply_gets_its_own_prompt_where_the_template_moves_the_system_message(self) -> None:
        system = "{{ messages[0].content if loop.last and (m.role, messages[0].role) == ('user', 'system') }}"
        self.use(template(system + "{{ m.content }}").replace("in messages", "in messages if m.role != 'system'"))
        self.assertEqual(
            self.marked({"messages": chat("a", "b", "c", "d", system="S")}),
            [
                "<s><user>Sa<end> <assistant>[b<end> ]",
                "<s><user>a<end> <assistant>b<end> <user>Sc<end> <assistant>[d<end> ]",
            ],
        )

    def test_a_mask_that_cannot_be_known_is_refused(self) -> None:
        for after in (CUE.replace(">{", ">think:{"), "<assistant>"):
            self.use(template(after=after))
            self.assert_refused({"messages": chat("a", "b")}, "can't be known")

    def test_what_the_template_would_leave_out_is_refused(self) -> None:
        self.use(template("{{ m.content | upper }}").replace("in messages", "in messages if m.role != 'system'"))
        self.assertEqual(self.marked({"messages": chat("q", "w")}), ["<s><user>Q<end> <assistant>[W<end> ]"])
        self.assert_refused({"messages": chat("a", "b", system="Be kind")}, "system message, which")
        self.assert_refused({"messages": chat("a", "b"), "tools": [{"name": "f"}]}, '"tools", which')
        called = {"role": "assistant", "tool_calls": [{"name": "look_up"}]}
        self.assert_refused({"messages": [*chat("a"), called]}, "tool call, which")

    def test_a_completion_is_trained_on_from_the_token_that_starts_it_to_one_eos(self) -> None:
        self.assertEqual(self.marked({"prompt": "a: ", "completion": "yes"}), ["<s>a:[ yes</s>]"])
        self.assertEqual(self.marked({"prompt": "<s>a", "completion": "b</s>"}), ["<s>a[b</s>]"])
        self.assertEqual(self.marked({"prompt": "a", "completion": "b"}, "--train-on", "all"), ["<s>[ab</s>]"])
        Path("a.csv").write_text('Prompt;Completion\r\n"a;";b\r\n')
        self.assertEqual(self.read("a.csv"), ["<s>a;[b</s>]"])

    def test_ids_take_their_labels_from_masks_and_lose_their_padding(self) -> None:
        ids = TOKENIZER.encode("abcd", add_special_tokens=False).ids
        record = {"input_ids": ids, "completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}
        self.assertEqual(self.marked(record), ["ab[c]"])
        self.assertEqual(self.marked(record, "--train-on", "all"), ["a[bc]"])

    def test_other_tools_ways_of_leaving_tokens_out_are_honoured(self) -> None:
        record = {"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}
        self.assertEqual(example_of(record, "text", train_on_all=False), Tokens([5, 6, 7], [-100, -100, 7]))
        messages = [*chat("a", "b"), *chat("c", "d")]
        flagged = self.marked({"messages": [messages[0], messages[1] | {"train": False}, *messages[2:]]})
        self.assertEqual(flagged, self.marked({"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]}))
        self.assertNotEqual(flagged, self.marked({"messages": messages}))

    def test_the_nulls_that_parquet_adds_go_at_any_depth(self) -> None:
        padded = [{"function": {"arguments": {"city": "Lima", "ticker": None}}, "id": None}]
        self.assertEqual(without_padding(padded), [{"function": {"arguments": {"city": "Lima"}}}])

    def test_a_text_beside_a_conversation_is_taken_with_a_note(self) -> None:
        record = {"text": "t", "messages": chat("a", "b")}
        self.assertIn("[b<end> ]", self.marked(record, "--field", "none")[0])
        with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(io.StringIO()) as output:
            tokenize_text.main(["--tokenizer", "model", "--out", "text.bin", "a.jsonl"])
        self.assertIn("3 tokens", output.getvalue())
        self.assertIn("--field none", errors.getvalue())

    def test_a_bad_record_is_named_by_its_line(self) -> None:
        for record, phrase in [
            ({"messages": chat("a")}, "no reply"),
            ({"messages": []}, "no reply"),
            ({"messages": "hello"}, "must be a list"),
            ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
            ({"messages": [{"role": "user"}]}, 'no "content"'),
            ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "text alone"),
            ({"messages": chat("a", "\ud800")}, "surrogate"),
            ({"prompt": "a", "completion": chat("b")}, "both must be"),
            ({"input_ids": [1, 2], "labels": [1]}, "as many"),
            ({"input_ids": [1, 2], "labels": [1, -1]}, "-100"),
            ({"input_ids": [1, 2.5]}, "2.5"),
            ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "packed already"),
            ({"text": "a"}, "holds plain text"),
        ]:
            self.assert_refused(record, phrase)
        self.use("{{ raise_exception('Roles must alternate') }}")
        self.assert_refused({"messages": chat("a", "b")}, "Roles must alternate")
        self.assertEqual(list(Path().glob("*out*")), [])

    def test_version_1_is_written_with_no_tokenizer(self) -> None:
        fixture = ROOT / "tests/fixtures/documents-v1"
        with contextlib.redirect_stdout(io.StringIO()):
            tokenize_text.main(["--out", "out.bin", str(fixture / "documents.jsonl")])
        self.assertEqual(Path("out.bin").read_bytes(), (fixture / "documents.bin").read_bytes())


if __name__ == "__main__":
    unittest.main()
