"""Brings the usual layouts of a conversation to one: OpenAI's messages."""

import json
from typing import Any, NamedTuple

from tasks.sources.bad_rows import BadRowError

# The keys of a row that any layout reads.
LISTS = ("messages", "conversations", "conversation")
OTHER_KEYS = (
    *("prompt", "completion", "instruction", "input", "output", "history"),
    *("system", "tools", "chat_template_kwargs"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "ipython": "tool"},
}
_PLAIN_KEYS = {"role", "content", "from", "value"}


class Conversation(NamedTuple):
    """One example. The lists have an item for each message, and JSON is "" where it has nothing."""

    roles: list[str]
    contents: list[str]
    extras: list[str]  # The message's other keys, such as `tool_calls` and `weight`, as JSON.
    variables: str  # What else the template is given, such as `tools`, as JSON.


def of_row(row: dict[str, Any], column: str | None) -> Conversation:
    """Raises a `BadRowError` for a row that is no conversation, or has no answer."""
    key = column or next((key for key in LISTS if row.get(key) is not None), None)
    prompt, completion = row.get("prompt"), row.get("completion")
    if key is not None:
        messages = _list(row, key)
    elif isinstance(prompt, str) and isinstance(completion, str):
        if not completion.strip():
            raise BadRowError("the completion is empty")
        if row.get("system") or row.get("tools"):
            raise BadRowError("a prompt that is text has no place for 'system' or 'tools'")
        return Conversation(["prompt", "completion"], [prompt, completion], ["", ""], "")
    elif prompt is not None and completion is not None:
        messages = [{**_object(each), "weight": 0} for each in _turns(row, "prompt", "user")]
        messages += _turns(row, "completion", "assistant")
    elif row.get("instruction") is not None and row.get("output") is not None:
        messages = _of_alpaca(row)
    else:
        raise BadRowError(
            "a conversation has 'messages', 'conversations', 'instruction' and 'output', or"
            f" 'prompt' and 'completion', but this has {list(row)[:20]}; column= names another list"
        )
    roles, contents, extras = map(list, zip(*map(_message, messages), strict=True))
    if not any(map(_is_answer, roles, contents, extras)):
        raise BadRowError("the conversation has no answer to train on")
    if row.get("system") and roles[0] != "system":
        roles, extras = ["system", *roles], [{}, *extras]
        contents = [_text(row["system"]), *contents]
    if row.get("system") and _text(row["system"]) != contents[0]:
        raise BadRowError("its 'system' differs from its first message, which is one too")
    return Conversation(roles, contents, list(map(_as_json, extras)), _variables(row))


def _list(row: dict[str, Any], key: str) -> list[Any]:
    value = _parsed(row.get(key))
    if not isinstance(value, list) or not value:
        raise BadRowError(f"'{key}' must be a list of messages, but is {value!r:.60}")
    return value


def _turns(row: dict[str, Any], key: str, role: str) -> list[Any]:
    return [{"role": role, "content": row[key]}] if isinstance(row[key], str) else _list(row, key)


def _of_alpaca(row: dict[str, Any]) -> list[dict[str, Any]]:
    question = "\n\n".join(filter(None, (_text(row["instruction"]), _text(row.get("input")))))
    pairs = [*(_list(row, "history") if row.get("history") else ()), [question, row["output"]]]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRowError("'history' must be a list of [question, answer]")
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(given: Any) -> tuple[str, str, dict[str, Any]]:
    """Its role, its text and its other keys."""
    message = given if type(given) is dict else _object(given)
    name = message.get("role") or message.get("from")
    role = _ROLES.get(name.lower()) if isinstance(name, str) else None
    if role is None:
        raise BadRowError(f"the role {name!r:.40} is unknown; the known ones are {list(_ROLES)}")
    content = message.get("content", message.get("value"))
    if type(content) is str and len(message) == 2 and name != "function_call":
        return role, content, {}
    extras = {k: v for k, v in message.items() if v is not None and k not in _PLAIN_KEYS}
    if name == "function_call":
        extras["function_call"], content = _parsed(content), None
    if functions := extras.pop("function_call", None):
        functions = functions if isinstance(functions, list) else [functions]
        extras["tool_calls"] = [{"type": "function", "function": each} for each in functions]
    if calls := _parsed(extras.pop("tool_calls", None)):
        extras["tool_calls"] = _checked_calls(calls)
    elif content is None:
        raise BadRowError(f"a message of '{name}' has no 'content', only {list(message)}")
    if extras.get("weight", 1) not in (0, 1):
        raise BadRowError(f"a message's weight must be 0 or 1, but is {extras['weight']!r:.40}")
    return role, _text(content), extras


def _checked_calls(calls: Any) -> list[dict[str, Any]]:
    calls = list(map(_object, calls if isinstance(calls, list) else [calls]))
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(f"the tool call {call!r:.80} names no function")
    return calls


def _is_answer(role: str, content: str, extras: dict[str, Any]) -> bool:
    has_something = (content and not content.isspace()) or "tool_calls" in extras
    return role == "assistant" and bool(has_something and extras.get("weight", 1))


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRowError(f"a message must be text, but is {content!r:.80}")
    return "".join(map(str, texts))


def _variables(row: dict[str, Any]) -> str:
    variables = _object(row["chat_template_kwargs"]) if row.get("chat_template_kwargs") else {}
    if tools := _parsed(row.get("tools")):
        tools = tools if isinstance(tools, list) else [tools]
        variables = {**variables, "tools": list(map(_object, tools))}
    return _as_json(variables)


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(parsed := _parsed(value), dict):
        raise BadRowError(f"{value!r:.60} is not an object")
    return parsed


def _parsed(value: Any) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise BadRowError(f"{value!r:.60} is text, where JSON belongs") from None


def _as_json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) if value else ""
