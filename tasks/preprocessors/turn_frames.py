"""Learns what a chat template writes around an answer, from made-up conversations."""

import functools
import json
import os
import re
from typing import Any, NamedTuple

from tasks.vocabularies.chat_template import ChatTemplate, ConversationError, Message, marker

# Some messages, each as its role and its extras.
Lead = tuple[tuple[str, str], ...]

QUESTION: Lead = (("user", ""),)
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": _PARAMETERS},
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Start(NamedTuple):
    """What lies between the text of a message and that of the answer to it."""

    header: str  # As far as all answers have it.
    prompt: str  # With all that the template writes when it prompts for an answer.
    opening: str  # The part of the header that is not the end of the message before.


class TurnFrames:
    """`special` matches the tokenizer's special tokens. `variables` are from `for_probes`."""

    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self._template, self._special = template, special
        self.start = functools.lru_cache(1024)(self._start)
        self.end = functools.lru_cache(1024)(self._end)

    def _start(self, lead: Lead, variables: str) -> Start:
        """For an answer that follows such messages."""
        rest = [_said("assistant", "first"), _said("user", "next"), _said("assistant", "last")]
        prompt, _ = self._after(lead, [], variables, prompts=True)
        closing, _ = self._after(lead, [], variables)
        text, found = self._after(lead, rest, variables)
        if not 0 <= found.get("first", -1) <= found.get("next", -1) <= found.get("last", -1):
            raise unknown_mask("does not keep the messages in order")
        header = os.path.commonprefix([prompt, text[: found["first"]]])
        opening = header[len(os.path.commonprefix([header, closing])) :]
        if not opening and text[len(header) : found["first"]].strip():
            raise unknown_mask(f"does not prompt for an answer after a message of '{lead[-1][0]}'")
        return Start(header, prompt, opening)

    def _end(self, extras: str, variables: str) -> list[set[str]]:
        """The special tokens with which such an answer ends, each with its alternatives.

        They are those that follow it whether or not the conversation goes on.
        """
        lead, following = (*QUESTION, ("assistant", extras)), _said("user", "next")
        if extras:
            call = json.loads(extras)["tool_calls"][-1]
            named = {"name": call.get("function", call)["name"], "tool_call_id": call.get("id")}
            following = _said("tool", "next") | {key: text for key, text in named.items() if text}
        text, found = self._after(lead, [following], variables)
        within = self._special.findall(text[: found.get("next")])
        at_end = self._special.findall(self._after(lead, [], variables)[0])
        start = self.start(QUESTION, variables)
        if not start.opening:  # Such a template may prompt for another answer unasked.
            prompt = self._special.findall(start.prompt)
            shared = len(os.path.commonprefix([at_end[::-1], prompt[::-1]]))
            at_end = at_end[: len(at_end) - shared + (shared == len(prompt))]
        if not at_end or not within:
            raise unknown_mask("does not end each answer with a special token")
        common = os.path.commonprefix([at_end, within])
        return [{token} for token in common] or [{at_end[0], within[0]}]

    def _after(
        self, lead: Lead, rest: list[Message], variables: str, prompts: bool = False
    ) -> tuple[str, dict[str, int]]:
        """What is rendered after the lead's own text, and the markers in it."""
        messages = [message_of(role, "?", extras) for role, extras in lead]
        messages = [each | {"content": ""} if "tool_calls" in each else each for each in messages]
        messages[-1] = marked(messages[-1], "lead")
        text, places = self._template.render(
            messages + rest, json.loads(variables or "{}"), prompts
        )
        found = dict(reversed(places))
        start = found.get("lead+", found.get("lead"))
        if start is None:
            raise unknown_mask(f"leaves out a last message of '{lead[-1][0]}'")
        return text[start:], {label: place - start for label, place in found.items()}


def for_probes(values: dict[str, Any]) -> str:
    """A conversation's variables as JSON, with made-up tools, so that many share what is learnt."""
    if "tools" in values:
        values = {**values, "tools": [_TOOL]}
    return json.dumps(values) if values else ""


def unknown_mask(reason: str) -> ConversationError:
    """The error for a template that does this."""
    return ConversationError(
        f"its loss mask cannot be worked out: the chat template {reason}. Give a template= that"
        " puts each answer between {% generation %} and {% endgeneration %}"
    )


def message_of(role: str, content: str, extras: str) -> Message:
    """From the features that a `Chat` gives."""
    if not extras:
        return {"role": role, "content": content}
    message = {"role": role, "content": content, **json.loads(extras)}
    # As in transformers, since templates read a message's reasoning under different names.
    for key in [key for key in _REASONING_KEYS if key in message][:1]:
        message = {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def marked(message: Message, label: object) -> Message:
    """With a marker after its text, and `label+` after its last tool call's name."""
    content, calls = message["content"], message.get("tool_calls")
    kept = content.rstrip()  # A template may trim the rest.
    if kept or not calls:
        message = {**message, "content": kept + marker(label) + content[len(kept) :]}
    if calls:
        function = calls[-1].get("function", calls[-1])
        named = {**function, "name": function["name"] + marker(f"{label}+")}
        last = {**calls[-1], "function": named} if "function" in calls[-1] else named
        message = {**message, "tool_calls": [*calls[:-1], last]}
    return message


def _said(role: str, label: str) -> Message:
    return {"role": role, "content": marker(label)}
