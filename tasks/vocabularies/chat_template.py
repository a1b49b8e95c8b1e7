"""A model's Jinja chat template, rendered in a sandbox to the text that transformers gives."""

import datetime
import functools
import json
import os
import pathlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from tasks.core.definition import Definition
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.vocabularies import tokenizer_files
from tasks.vocabularies.hugging_face import HuggingFace

Message = dict[str, Any]
Place = tuple[str, int]  # A marker's label, and where it stood in the text.

# The labels of the places where a `{% generation %}` block starts and ends.
BLOCK_START, BLOCK_END = "(", ")"
# No data holds it, and neither `tojson` nor a change of case alters it.
_FENCE = f"~{secrets.randbits(60)}~"


class ConversationError(Exception):
    """Says what is wrong with one conversation, to the code that knows where it is from."""


def marker(label: object) -> str:
    """Text to put in a message. `render` takes it out again, and tells where it landed."""
    return f"{_FENCE}{label}{_FENCE}"


@stable_name("ChatTemplate")
class ChatTemplate(Definition):
    """It loads nothing until it is first used. The arguments are those of `Task` and `Chat`."""

    def __init__(
        self,
        vocabulary: HuggingFace,
        template: str | os.PathLike[str] | None,
        variables: Mapping[str, Any],
    ) -> None:
        self.vocabulary, self._given, self._given_variables = vocabulary, template, variables

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._sources, "variables": self._variables}

    @functools.cached_property
    def date(self) -> datetime.date | None:
        """Today, if the template may print it. A process keeps one, also past midnight."""
        is_dated = any("strftime_now" in source for source in self._sources.values())
        return datetime.date.today() if is_dated else None

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], prompts: bool = False
    ) -> tuple[str, list[Place]]:
        """The text, and the markers that were in it. `prompts` is `add_generation_prompt`."""
        values = {**self._context, **variables}
        values["messages"], values["add_generation_prompt"] = messages, prompts
        template = self._compiled(values["tools"] is not None)
        try:
            # `Template.render` would spend most of its time copying the globals.
            text = "".join(template.root_render_func(template.new_context(values, shared=True)))
        except Exception as error:  # A template is a program, and may raise anything.
            raise ConversationError(f"the chat template fails on it: {error}") from None
        if _FENCE not in text:
            return text, []
        parts, places, at = text.split(_FENCE), [], 0
        for before, label in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            places.append((label, at))
        return "".join(parts[::2]), places

    def _compiled(self, has_tools: bool) -> jinja2.Template:
        sources = self._sources
        source = (has_tools and sources.get("tool_use")) or sources.get("default")
        if not source:
            raise TaskcacheError(
                f"The vocabulary '{self.vocabulary.name}' has no chat template, or it is not on"
                " disk and the Hub could not be asked for it.",
                remedy="Name the model's instruct version, or give Chat a template=.",
            )
        return _compile(source)

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        """By name. Some models have another for conversations with tools."""
        if isinstance(self._given, str) and ("{{" in self._given or "{%" in self._given):
            return {"default": self._given}
        if self._given is not None:
            try:
                return {"default": pathlib.Path(self._given).read_text("utf-8-sig")}
            except (OSError, ValueError) as error:
                raise TaskcacheError(
                    f"template= is neither Jinja nor a text file: {error}"
                ) from None
        own = tokenizer_files.chat_template(self.vocabulary.name, self.vocabulary.revision) or []
        if isinstance(own, str):
            return {"default": own}
        return {each["name"]: each["template"] for each in own}

    @functools.cached_property
    def _variables(self) -> dict[str, Any]:
        """The spellings of the special tokens, and the user's values."""
        vocabulary, file = self.vocabulary, self.vocabulary.file
        known = {
            f"{role}_token": file.tokens.get(id)
            for role, id in file.role_ids.items()
            if id is not None
        }
        known |= {name: token for name, token in file.config.items() if name.endswith("_token")}
        chosen = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        known |= {name: token for name, token in chosen.items() if token}
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in known.items()}
        tokens = {name: token for name, token in spelled.items() if isinstance(token, str)}
        return dict(sorted({**tokens, **self._given_variables}.items()))

    @functools.cached_property
    def _context(self) -> dict[str, Any]:
        return {
            **_environment().globals,
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: (self.date or datetime.date.today()).strftime(form),
            "tools": None,
            "documents": None,
            **self._variables,
        }


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which a template marks what the assistant says."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return marker(BLOCK_START) + caller() + marker(BLOCK_END)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's check of an attribute is slow, and goes by the object's type alone."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment


@functools.cache
def _compile(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TaskcacheError(f"The chat template, line {error.lineno}: {error}") from None


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML, and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
