"""Renders a conversation with a chat template, and finds the text that the assistant writes.

A template may mark that text with {% generation %} tags. For any other, a reply is what the template adds to the prompt
that the model would be given for it:

    prompt    <user>Hi<end><assistant>                 the earlier messages, with the generation prompt
    whole     <user>Hi<end><assistant>Hello<end>       the same messages and the reply

An error's message continues the record's place, as in "line 3 has no reply".
"""

import re
from dataclasses import dataclass
from typing import Any

from . import InputError, require
from .examples import Conversation, Message

GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")
MARK = "\ufdd0weft\ufdd1"  # Unicode keeps these two characters out of all text.
REASONING_KEYS = ["reasoning_content", "reasoning", "thinking"]
WAY_OUT = "give --chat-template a template that"


@dataclass
class Draft:
    """A document before it is tokenised."""

    text: str
    spans: list[tuple[int, int]]  # The characters to train on.
    ends_turns: bool = True  # Whether each span ends where a reply does.


def count_lost_reasoning(chat: Conversation, drafts: list[Draft], train_on_all: bool) -> int:
    """How many of the messages to train on have reasoning that is in none of the drafts."""
    messages = chat.messages if train_on_all else [chat.messages[index] for index in chat.replies]
    return sum(
        any(
            isinstance(text := message.get(key), str) and all(text.strip() not in draft.text for draft in drafts)
            for key in REASONING_KEYS
        )
        for message in messages
    )


class ChatTemplate:
    def __init__(self, auto: Any) -> None:
        if not auto.chat_template:
            raise InputError(
                "holds a conversation, but the tokenizer has no chat template. Start from the model's instruct "
                "version, or give --chat-template a Jinja file"
            )
        require("jinja2", "holds a conversation, whose template")
        self.auto = auto
        self.has_checked_prompt = False

    def render(self, chat: Conversation, messages: list[Message], prompt: bool, template: str | None = None) -> str:
        settings = {"chat_template": template, "tokenize": False, "add_generation_prompt": prompt}
        try:
            text = self.auto.apply_chat_template(messages, **(chat.variables | settings))
        except Exception as error:  # A template may raise anything.
            raise InputError(f"is refused by the chat template ({error!s:.300})") from error
        text.encode()  # Half of a surrogate pair would fail later, with no line to name.
        return text

    def drafts(self, chat: Conversation, train_on_all: bool) -> list[Draft]:
        if not chat.messages or not (chat.replies or train_on_all):
            raise InputError("has no reply of the assistant to train on; remove it, or give --train-on all")
        if train_on_all:
            text = self.render(chat, chat.messages, prompt=False)
            self.check_kept(chat, range(len(chat.messages)), text, prompt=False)
            return [Draft(text, [(0, len(text))], ends_turns=chat.messages[-1]["role"] == "assistant")]
        template = self.auto.get_chat_template(tools=chat.variables.get("tools"))
        return [self.by_tags(chat, template)] if GENERATION_TAG.search(template) else self.by_prompts(chat)

    def check_kept(self, chat: Conversation, indexes: range, text: str, prompt: bool) -> None:
        """Templates pass over what they don't know in silence. `text` renders the messages up to the last of these."""
        messages = chat.messages[: indexes.stop]
        names = [call["function"]["name"] for index in indexes for call in messages[index].get("tool_calls", [])]
        if any(name not in text for name in names):
            raise InputError(f"has a tool call, which the chat template leaves out; {WAY_OUT} knows tools")
        if "tools" in chat.variables and indexes.start == 0:
            bare = Conversation(messages, [], chat.variables | {"tools": None})
            if self.render(bare, messages, prompt) == text:
                raise InputError(f'has "tools", which the chat template leaves out; {WAY_OUT} knows tools')
        for index in indexes:
            message = messages[index]
            if message["content"].strip() in text or "tool_calls" in message:
                continue
            # The template may only have escaped or trimmed it.
            if (
                self.render(chat, [*messages[:index], message | {"content": MARK}, *messages[index + 1 :]], prompt)
                == text
            ):
                role = message["role"]
                raise InputError(f"has a {role} message, which the chat template leaves out; {WAY_OUT} keeps it")

    def by_tags(self, chat: Conversation, template: str) -> Draft:
        marking = GENERATION_TAG.sub(rf"\1 if true %}}{MARK}{{% endif \2", template)
        parts = self.render(chat, chat.messages, prompt=False, template=marking).split(MARK)
        text = self.render(chat, chat.messages, prompt=False)
        self.check_kept(chat, range(len(chat.messages)), text, prompt=False)
        spans = [(len("".join(parts[:end])), len("".join(parts[: end + 1]))) for end in range(1, len(parts), 2)]
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if "".join(parts) != text or not spans or (turns != chat.replies and len(spans) != len(turns)):
            raise InputError(f"has replies that the template's tags don't tell apart; {WAY_OUT} tags each one once")
        return Draft(text, spans if turns == chat.replies else [spans[turns.index(index)] for index in chat.replies])

    def by_prompts(self, chat: Conversation) -> list[Draft]:
        """One document, or where the template's turns can't be joined up, a new one with the reply's own prompt."""
        drafts: list[Draft] = []
        last, so_far = -1, ""
        for index in chat.replies:
            prompt, reply = self.prompt_and_reply(chat, range(last + 1, index))
            between = self.text_between(chat, last, so_far, index, prompt) if drafts else None
            if between is None:
                drafts.append(Draft("", []))
            draft = drafts[-1]
            draft.text += (prompt if between is None else between) + reply
            draft.spans.append((len(draft.text) - len(reply), len(draft.text)))
            last, so_far = index, prompt + reply
        if last + 1 < len(chat.messages):
            whole = self.render(chat, chat.messages, prompt=False)
            drafts[-1].text += self.text_between(chat, last, so_far, len(chat.messages), whole) or ""
        return drafts

    def prompt_and_reply(self, chat: Conversation, context: range) -> tuple[str, str]:
        """For the message that follows `context`, which are those since the last reply."""
        index = context.stop
        whole = self.render(chat, chat.messages[: index + 1], prompt=False)
        prompt = self.render(chat, chat.messages[:index], prompt=True) if index else ""
        reply = whole.removeprefix(prompt)
        if reply == whole:
            # The reply opens the conversation, or the template drops the system message once a reply follows it.
            question = [{"role": "user", "content": "?"}]
            alone = self.render(chat, [*question, chat.messages[index]], prompt=False)
            reply = alone.removeprefix(self.render(chat, question, prompt=True))
            reply = reply if reply != alone and whole.endswith(reply) else ""
            prompt = prompt or whole.removesuffix(reply)
        if not reply or self.end_alike(prompt, reply):
            raise InputError(
                f"has a reply, message {index + 1}, that the chat template doesn't write as a continuation of its "
                f"prompt, so its tokens can't be known; {WAY_OUT} has {{% generation %}} tags, or give --train-on all"
            )
        if context:
            self.check_kept(chat, context, prompt, prompt=True)
        self.check_kept(chat, range(index, index + 1), whole, prompt=False)
        return prompt, reply

    def end_alike(self, prompt: str, reply: str) -> bool:
        """They do if the template writes its generation prompt always or never. One look is enough to tell."""
        if self.has_checked_prompt:
            return False
        self.has_checked_prompt = True
        first, second = (self.auto.encode(text.rstrip(), add_special_tokens=False)[-1:] for text in (prompt, reply))
        return first == second and any(token in self.auto.added_tokens_decoder for token in first)

    def text_between(self, chat: Conversation, last: int, so_far: str, end: int, text: str) -> str | None:
        """What follows reply `last` in `text`, which renders the messages before `end`. None if that can't be told.

        `so_far` renders the messages up to that reply. Qwen3's template, among others, writes a reply differently once
        it is history, without its reasoning. The reply's end is then found with a mark in place of its content.
        """
        if text.startswith(so_far):
            return text[len(so_far) :]
        plain = [
            {key: message[key] for key in ("role", "tool_calls") if key in message}
            | {"content": MARK if index == last else "."}
            if message["role"] == "assistant"
            else message
            for index, message in enumerate(chat.messages[: last + 1])
        ]
        ending = self.render(chat, plain, prompt=False).partition(MARK)[2]
        marked = self.render(chat, plain + chat.messages[last + 1 : end], prompt=end < len(chat.messages))
        history, _, rest = marked.partition(MARK)
        only_replies_change = not last or history.startswith(self.render(chat, plain[:last], prompt=False))
        between = rest[len(ending) :]
        return (
            between if only_replies_change and ending and rest.startswith(ending) and text.endswith(between) else None
        )
