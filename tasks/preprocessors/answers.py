"""Finds the assistant's turns in the text that a chat template makes.

Few templates mark them, and some render a turn differently once others follow. So a conversation
is rendered a second time, with a marker at the end of each message. An answer starts after what
the template writes when it prompts for one, and stops after the tokens that end a turn.
"""

import itertools
import json
import re
from typing import Any

from tasks.preprocessors.turn_frames import (
    QUESTION,
    Lead,
    Start,
    TurnFrames,
    for_probes,
    marked,
    message_of,
    unknown_mask,
)
from tasks.vocabularies.chat_template import (
    BLOCK_END,
    BLOCK_START,
    ChatTemplate,
    ConversationError,
    Message,
    Place,
)


class Answers:
    """`special` matches the tokenizer's special tokens."""

    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self._template, self._special = template, special
        self._frames = TurnFrames(template, special)

    def text_and_spans(
        self, roles: list[str], contents: list[str], extras: list[str], variables: str
    ) -> tuple[str, list[int]]:
        """A conversation's text, and the characters at which answers start and stop, in turns."""
        messages = list(map(message_of, roles, contents, extras))
        values = json.loads(variables) if variables else {}
        text, blocks = self._template.render(messages, values)
        ends = self._ends_of_messages(messages, values, text)
        answers = [index for index, role in enumerate(roles) if role == "assistant"]
        is_trained = [messages[index].get("weight", 1) for index in answers]
        if blocks:
            return text, self._spans_of_blocks(text, blocks, is_trained)
        spans: list[int] = []
        shared = for_probes(values)
        for index in itertools.compress(answers, is_trained):
            start = self._frames.start(_lead(roles, extras, index), shared)
            calls = extras[index] if "tool_calls" in messages[index] else ""
            stop = self._stop(text, ends, index, self._frames.end(calls, shared))
            spans += _start(text, ends, index, start), stop
        if spans != sorted(spans):
            raise unknown_mask("does not keep the messages in order")
        return text, spans

    def _ends_of_messages(
        self, messages: list[Message], values: dict[str, Any], text: str
    ) -> dict[int, int]:
        """By message, where it ends in the text. One with tool calls ends with the last's name."""
        # A template may leave out an empty system message.
        wanted = [each["role"] != "system" or each["content"].strip() for each in messages]
        with_markers = [marked(each, n) if wanted[n] else each for n, each in enumerate(messages)]
        same, places = self._template.render(with_markers, values)
        if same != text:
            raise unknown_mask("depends on how a message ends")
        found = dict(reversed(places))
        ends = {}
        for index, message in itertools.compress(enumerate(messages), wanted):
            has_calls = "tool_calls" in message
            end = found.get(f"{index}+" if has_calls else str(index))
            if end is None:
                what = "the tool calls of " if has_calls else ""
                raise ConversationError(
                    f"the chat template leaves out {what}message {index + 1} ('{message['role']}')"
                )
            ends[index] = max(end, found.get(str(index), 0))
        return ends

    def _stop(self, text: str, ends: dict[int, int], index: int, tokens: list[set[str]]) -> int:
        stop, limit = ends[index], ends.get(index + 1, len(text))
        for alternatives in tokens:
            match = self._special.search(text, stop, limit)
            if match is None or match[0] not in alternatives:
                raise unknown_mask(f"ends message {index + 1} otherwise than it ends others")
            stop = match.end()
        return stop

    def _spans_of_blocks(self, text: str, blocks: list[Place], is_trained: list[Any]) -> list[int]:
        labels, places = map(list, zip(*blocks, strict=True))
        if labels != [BLOCK_START, BLOCK_END] * (len(labels) // 2):
            raise unknown_mask("has one generation block within another")
        if all(is_trained):
            is_trained = [True] * (len(places) // 2)
        elif len(is_trained) != len(places) // 2:
            raise unknown_mask(
                "does not have one generation block for each answer, as weights need"
            )
        spans: list[int] = []
        for start, stop, wanted in zip(places[::2], places[1::2], is_trained, strict=True):
            # Some leave the end-of-turn token outside.
            following = self._special.search(text, stop)
            is_next = following and not text[stop : following.start()].strip()
            if following and is_next and not self._special.search(text, start, stop):
                stop = following.end()
            spans += [start, stop] if wanted else []
        return spans


def _lead(roles: list[str], extras: list[str], index: int) -> Lead:
    """The messages before an answer that may decide how it starts."""
    if not index:
        return QUESTION
    if roles[index - 1] not in ("assistant", "tool"):
        return ((roles[index - 1], extras[index - 1]),)
    first = index - 1
    while first and roles[first] == "tool":
        first -= 1
    own = tuple(zip(roles[first:index], extras[first:index], strict=True))
    return own if roles[first] == "user" else QUESTION + own


def _start(text: str, ends: dict[int, int], index: int, frame: Start) -> int:
    header = frame.header if index - 1 in ends else frame.opening
    start = text.find(header, ends.get(index - 1, 0), ends[index]) if header else -1
    if start < 0:
        raise unknown_mask(f"starts message {index + 1} otherwise than it prompts for an answer")
    prompt = header + frame.prompt.removeprefix(frame.header)
    return start + len(prompt if text.startswith(prompt, start, ends[index]) else header)
