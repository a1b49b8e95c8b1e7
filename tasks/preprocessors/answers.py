"""Finds the assistant's turns in the text that a chat template makes.

Few templates mark them, and some render a turn differently once others follow. So a conversation
is rendered a second time, with a marker at the end of each message. An answer starts after what
the template writes when it prompts for one, and stops after its end-of-turn token.
"""

import functools
import json
import os
import re
from typing import Any, NamedTuple

from tasks.errors import TaskcacheError
from tasks.vocabularies.chat_template import (
    BLOCK_END,
    BLOCK_START,
    ChatTemplate,
    ConversationError,
    Message,
    Place,
    marker,
)

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ADVICE = "Give a template= that puts each answer between {% generation %} and {% endgeneration %}."
# Some templates insist on ids of nine letters.
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
# By role, what may come before a message of it.
_LEADS: dict[str, list[Message]] = {
    "assistant": [{"role": "user", "content": "?"}],
    "tool": [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    ],
}


class _Frame(NamedTuple):
    """What a template writes around an answer."""

    header: str  # From the end of the message before, as far as all answers have it.
    prompt: str  # The same, with all that it writes when it prompts for an answer.
    opening: str  # The part of the header that is not the end of that message.
    ends: tuple[str, ...]  # The end-of-turn tokens.


class Answers:
    """`special` matches the tokenizer's special tokens."""

    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self._template, self._special = template, special
        self._frame = functools.lru_cache(1024)(self._probe)

    def text_and_spans(
        self, roles: list[str], contents: list[str], extras: list[str], variables: str
    ) -> tuple[str, list[int]]:
        """A conversation's text, and the characters at which answers start and stop, in turns."""
        messages = list(map(_message, roles, contents, extras))
        values = json.loads(variables) if variables else {}
        text, blocks = self._template.render(messages, values)
        ends = self._ends_of_messages(messages, values, text)
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        is_trained = [messages[index].get("weight", 1) for index in answers]
        if blocks:
            return text, self._spans_of_blocks(text, blocks, is_trained)
        spans: list[int] = []
        for index in (index for index, wanted in zip(answers, is_trained, strict=True) if wanted):
            before = (roles[index - 1], extras[index - 1]) if index else ("user", "")
            spans += self._span(text, ends, index, self._frame(*before, variables))
        if spans != sorted(spans):
            raise _unknown("does not keep the messages in order")
        return text, spans

    def _ends_of_messages(
        self, messages: list[Message], values: dict[str, Any], text: str
    ) -> dict[int, int]:
        """By message, where it ends in the text. That of a tool call ends with its name."""
        marked = []
        for index, message in enumerate(messages):
            # A template may leave out an empty system message.
            is_left = message["role"] == "system" and not message["content"].strip()
            marked.append(message if is_left else _marked(message, index))
        same, places = self._template.render(marked, values)
        if same != text:
            raise _unknown("depends on how a message ends")
        found = dict(reversed(places))
        ends = {}
        for index, message in enumerate(messages):
            label = f"{index}+" if "tool_calls" in message else str(index)
            if label in found:
                ends[index] = max(found[label], found.get(str(index), 0))
            elif marked[index] is not message:
                what = "the tool calls of " if "tool_calls" in message else ""
                raise ConversationError(
                    f"the chat template leaves out {what}message {index + 1} ('{message['role']}')"
                )
        return ends

    def _span(self, text: str, ends: dict[int, int], index: int, frame: _Frame) -> list[int]:
        end = ends[index]
        header = frame.header if index - 1 in ends else frame.opening
        start = text.find(header, ends.get(index - 1, 0), end) if header else -1
        if start < 0:
            raise _unknown(f"starts message {index + 1} otherwise than it prompts for an answer")
        prompt = header + frame.prompt.removeprefix(frame.header)
        start += len(prompt if text.startswith(prompt, start, end) else header)
        limit = ends.get(index + 1, len(text))
        first = None
        for match in self._special.finditer(text, end, limit):
            if match[0] in frame.ends:
                return [start, match.end()]
            first = first or match
        if first is None:
            raise _unknown(f"ends message {index + 1} without a special token")
        return [start, first.end()]  # Llama 3 ends some tool calls with a token of their own.

    def _spans_of_blocks(self, text: str, blocks: list[Place], is_trained: list[Any]) -> list[int]:
        labels, places = map(list, zip(*blocks, strict=True))
        if labels != [BLOCK_START, BLOCK_END] * (len(labels) // 2):
            raise _unknown("has one generation block within another")
        if all(is_trained):
            is_trained = [True] * (len(places) // 2)
        elif len(is_trained) != len(places) // 2:
            raise _unknown("has no generation block for each answer, of which some have no weight")
        spans: list[int] = []
        for start, stop, wanted in zip(places[::2], places[1::2], is_trained, strict=True):
            # Some leave the end-of-turn token outside.
            following = self._special.search(text, stop)
            is_next = following and not text[stop : following.start()].strip()
            if following and is_next and not self._special.search(text, start, stop):
                stop = following.end()
            spans += [start, stop] if wanted else []
        return spans

    def _probe(self, role: str, extras: str, variables: str) -> _Frame:
        """From a made-up conversation, in which an answer follows a message like this one."""
        values = json.loads(variables) if variables else {}
        lead = [*_LEADS.get(role, ()), _marked(_message(role, "?", extras), "before")]
        first, last = ({"role": "assistant", "content": marker(n)} for n in ("first", "last"))
        rest = [first, {"role": "user", "content": marker("next")}, last]

        def tail(messages: list[Message], prompts: bool) -> tuple[str, dict[str, int]]:
            text, places = self._template.render(messages, values, prompts)
            found = dict(reversed(places))
            start = max(found.get("before", -1), found.get("before+", -1))
            if start < 0:
                raise _unknown(f"cannot prompt for an answer after a message of '{role}'")
            return text[start:], {label: place - start for label, place in found.items()}

        (prompt, _), (closing, _) = tail(lead, True), tail(lead, False)
        text, found = tail(lead + rest, False)
        if not 0 <= found.get("first", -1) <= found.get("next", -1) <= found.get("last", -1):
            raise _never("does not keep the messages in order")
        header = os.path.commonprefix([prompt, text[: found["first"]]])
        opening = header[len(os.path.commonprefix([header, closing])) :]
        if not opening and text[len(header) : found["first"]].strip():
            raise _never("does not prompt for an answer when add_generation_prompt is true")
        stretches = text[found["first"] : found["next"]], text[found["last"] :]
        ends = [match[0] for match in map(self._special.search, stretches) if match]
        if len(ends) < len(stretches):
            raise _never("does not end each answer with a special token")
        return _Frame(header, prompt, opening, tuple(ends))


def _message(role: str, content: str, extras: str) -> Message:
    if not extras:
        return {"role": role, "content": content}
    message = {"role": role, "content": content, **json.loads(extras)}
    # As in transformers, since templates read a message's reasoning under different names.
    for key in [key for key in _REASONING_KEYS if key in message][:1]:
        message = {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _marked(message: Message, label: object) -> Message:
    """The marker comes before any last spaces, which a template may trim."""
    content, calls = message["content"], message.get("tool_calls")
    kept = content.rstrip()
    if kept or not calls:
        message = {**message, "content": kept + marker(label) + content[len(kept) :]}
    if calls:
        function = calls[-1].get("function", calls[-1])
        named = {**function, "name": function["name"] + marker(f"{label}+")}
        last = {**calls[-1], "function": named} if "function" in calls[-1] else named
        message = {**message, "tool_calls": [*calls[:-1], last]}
    return message


def _unknown(reason: str) -> ConversationError:
    return ConversationError(f"its loss mask cannot be worked out: the chat template {reason}")


def _never(reason: str) -> TaskcacheError:
    return TaskcacheError(
        f"The loss mask cannot be worked out: the chat template {reason}.", remedy=_ADVICE
    )
