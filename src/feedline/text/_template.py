"""Renders a chat template as Transformers does, without importing it."""

import datetime
import json
import re
from typing import Any, NoReturn

from feedline._optional import require
from feedline.errors import ConfigError

Message = dict[str, Any]
_MARKS = "feedline_generation_marks"


class ChatTemplate:
    """A template is code from the model's authors, so it runs in Jinja's sandbox and sees only plain data."""

    def __init__(self, source: str, named_tokens: dict[str, str], now: datetime.datetime) -> None:
        self.source, self.named_tokens, self._now = source, named_tokens, now
        self.has_markers = re.search(r"{%[-+]?\s*generation\s*[-+]?%}", source) is not None
        jinja = require("jinja2", "fl.text.Chat", extra="text")
        if tuple(map(int, re.findall(r"\d+", jinja.__version__)[:3])) < (3, 1, 6):
            raise ConfigError(f"the sandbox of jinja2 {jinja.__version__} is unsafe; run `pip install -U jinja2`")
        environment = require("jinja2.sandbox", "fl.text.Chat").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_define_generation_tag(), "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        # One moment serves all workers and all renderings of a conversation, which are compared.
        environment.globals.update(named_tokens, raise_exception=_refuse, strftime_now=lambda form: now.strftime(form))
        try:
            self._compiled = environment.from_string(source)
        except jinja.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template is not valid Jinja at line {error.lineno}: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, (self.source, self.named_tokens, self._now)

    def render(
        self, messages: list[Message], tools: Any, *, prompt: bool = False, marks: tuple[str, str] = ("", "")
    ) -> str:
        """`prompt` asks for the header of an answer at the end. `marks` go around each `generation` block."""
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompt}
        return str(self._compiled.render(variables | {_MARKS: marks}))


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template refuses this conversation: {message}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _define_generation_tag() -> type:
    from jinja2 import ext, nodes

    class GenerationTag(ext.Extension):  # type: ignore[misc]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            call = self.call_method("enclose", [nodes.Name(_MARKS, "load")])
            return nodes.CallBlock(call, [], [], body).set_lineno(line)

        def enclose(self, marks: tuple[str, str], caller: Any) -> str:
            return f"{marks[0]}{caller()}{marks[1]}"

    return GenerationTag
