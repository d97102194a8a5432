"""Checks the records that say which tokens to train on, and brings their many spellings into one.

An error's message continues the record's place, as in "line 3 has no reply".
"""

import json
from dataclasses import dataclass
from typing import Any

from . import InputError

IGNORED = -100
CONVERSATION_KEYS = ["messages", "conversations", "conversation"]
MASK_KEYS = ["completion_mask", "assistant_masks", "loss_mask"]
TURN_FLAGS = ["weight", "train", "training", "loss"]
# A record that has one of these is an example. The others are read only beside them.
LEADING_KEYS = ["input_ids", *CONVERSATION_KEYS, "completion"]
EXAMPLE_KEYS = [*LEADING_KEYS, *MASK_KEYS, "labels", "label", "attention_mask", "position_ids", "seq_lengths"]
EXAMPLE_KEYS += ["prompt", "system", "tools", "functions", "chat_template_kwargs"]
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "function_response": "tool"}

Message = dict[str, Any]


@dataclass
class Tokens:
    """`labels[i]` is predicted from the ids before i."""

    ids: list[int]
    labels: list[int]


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Conversation:
    messages: list[Message]
    replies: list[int]  # The indexes of the messages to train on.
    variables: dict[str, Any]  # For the template, such as the tools.


Example = Tokens | Completion | Conversation


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.60}"


def parsed(value: Any, kind: Any, what: str) -> Any:
    """Tables and OpenAI's format keep nested values as strings of JSON."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        found = None
    if not isinstance(found, kind):
        raise InputError(f"has {shown(value)} as {what}, which must be {'an object' if kind is dict else 'a list'}")
    return found


def without_nulls(value: Any) -> Any:
    """A null in a message stands for a key that it lacks."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def without_padding(value: Any) -> Any:
    """Parquet gives every object, at any depth, the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in without_nulls(value).items()}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def integers(record: dict[str, Any], key: str, count: int | None = None) -> list[int]:
    values = parsed(record[key], list, f'"{key}"')
    for value in values:
        if not isinstance(value, int) or not (0 <= value < 1 << 31 or (key == "labels" and value == IGNORED)):
            allowed = "integers from 0 up" + f", and {IGNORED} for no label" * (key == "labels")
            raise InputError(f'has {shown(value)} in "{key}", which takes {allowed}')
    if count not in (None, len(values)):
        raise InputError(f'has {count} "input_ids" and {len(values)} "{key}", which must be as many')
    return values


def tokens_of(record: dict[str, Any], train_on_all: bool) -> Tokens:
    ids = integers(record, "input_ids")
    if isinstance(record.get("label"), list) and "labels" not in record:
        raise InputError('has a list as "label"; name it "labels", or remove it to train on every id')
    given = {key: integers(record, key, len(ids)) for key in ("labels", "attention_mask", *MASK_KEYS) if key in record}
    lengths, positions = (integers(record, key) if key in record else [] for key in ("seq_lengths", "position_ids"))
    kept = [index for index, bit in enumerate(given.get("attention_mask", [1] * len(ids))) if bit]
    if len(lengths) > 1 or any(positions[index : index + 1] == [0] for index in kept[1:]):
        raise InputError("holds several documents that are packed already; give each a record of its own")
    labels = ids
    if not train_on_all:
        labels = given.get("labels", ids)
        for mask in (given[key] for key in MASK_KEYS if key in given):
            labels = [label if bit else IGNORED for label, bit in zip(labels, mask, strict=True)]
    return Tokens([ids[index] for index in kept], [labels[index] for index in kept])


def content_of(value: Any, role: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    if role == "tool":
        return json.dumps(value, ensure_ascii=False, default=str)
    raise InputError(f"has a message whose content is {shown(value)}, and weft trains on text alone")


def tool_call_of(value: Any) -> dict[str, Any]:
    """As templates expect it, with the arguments as an object."""
    call = without_nulls(parsed(value, dict, "a tool call"))
    function = parsed(call.get("function", call), dict, "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise InputError(f"has a tool call with no name: {shown(value)}")
    arguments = parsed(function.get("arguments") or {}, dict, "a tool call's arguments")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def message_of(value: Any) -> Message:
    message = without_nulls(parsed(value, dict, "a message"))
    speaker = message.pop("role", message.pop("from", None))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise InputError(f"has a message whose role is {shown(speaker)}; write system, user, assistant or tool")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if speaker == "function_call":
        calls, content = content, None
    if calls := parsed(calls or [], list | dict, '"tool_calls"'):
        message["tool_calls"] = [tool_call_of(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise InputError(f'has a message of the {role} with no "content"')
    return {"role": role, "content": content_of("" if content is None else content, role), **message}


def messages_of(record: dict[str, Any], key: str) -> list[Message]:
    return [message_of(value) for value in parsed(record[key], list, f'"{key}"')]


def is_reply(message: Message) -> bool:
    """OpenAI's format leaves a turn out of the loss with a weight of 0, and other tools with a flag."""
    for key in TURN_FLAGS:
        if message.get(key, 1) not in (0, 1):
            raise InputError(f'has a message whose "{key}" is {shown(message[key])}, and it must be 0 or 1')
    return message["role"] == "assistant" and all(message.get(key, 1) for key in TURN_FLAGS)


def conversation_of(record: dict[str, Any], context: list[Message], rest: list[Message]) -> Conversation:
    """Only the assistant's turns among the `rest` are replies."""
    if record.get("system") and all(message["role"] != "system" for message in context + rest):
        context = [{"role": "system", "content": content_of(record["system"], "system")}, *context]
    variables = dict(without_nulls(parsed(record.get("chat_template_kwargs") or {}, dict, '"chat_template_kwargs"')))
    if tools := parsed(record.get("tools") or record.get("functions") or [], list, '"tools"'):
        variables["tools"] = tools
    replies = [index for index, message in enumerate(rest, len(context)) if is_reply(message)]
    return Conversation(context + rest, replies, variables)


def example_of(record: dict[str, Any], field: str, train_on_all: bool) -> Example | None:
    """None for a record of no such kind. `field` may name the key of a conversation."""
    # A null completion is an error, unless the record is of another kind.
    record = {key: value for key, value in record.items() if value is not None or key == "completion"}
    named = [field] if isinstance(record.get(field), list) else []
    key = next((key for key in (*named, *LEADING_KEYS) if key in record), None)
    if key is None:
        return None
    if key == "input_ids":
        return tokens_of(record, train_on_all)
    if key != "completion":
        return conversation_of(record, [], messages_of(record, key))
    prompt, completion = record.get("prompt"), record["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    if isinstance(prompt, list) and isinstance(completion, list):
        return conversation_of(record, messages_of(record, "prompt"), messages_of(record, "completion"))
    raise InputError(
        f'has {shown(prompt)} as "prompt" and {shown(completion)} as "completion"; both must be strings, or both lists '
        "of messages"
    )
