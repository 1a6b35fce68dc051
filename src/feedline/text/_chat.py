"""`Chat`: conversations to token ids and labels."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._checks import check_choice
from feedline.dataset._form import Form
from feedline.dataset._protocols import Transform
from feedline.dataset._token_fields import IGNORED_LABEL
from feedline.errors import ConfigError
from feedline.plan._types import Keys
from feedline.text._encoders import Span
from feedline.text._fields import replace_field, replace_form, take_field
from feedline.text._messages import clean_messages, clean_tools
from feedline.text._open import open_tokenizer
from feedline.text._template import ChatTemplate, Message
from feedline.text._turns import TurnFinder
from feedline.workers._context import current


class Chat(Transform):
    """Replaces the messages in `field` by "tokens" and "labels", int64 arrays, through the model's chat template.

    `tokenizer` is a tokenizer.json or its folder, a name on the Hugging Face Hub, or a tokenizer of `transformers`.
    Labels are not shifted. With `train_on="assistant"` they are -100 outside the assistant's turns, which include the
    end-of-turn token and not the header; with `"all"` they equal the tokens. A sample's "tools" go to the template.
    """

    releases_gil = False  # templates run in Python
    random = False
    _pure_ = True

    def __init__(self, tokenizer: Any, *, field: str = "messages", train_on: str = "assistant") -> None:
        if not isinstance(field, str):
            raise ConfigError(f"field={field!r} must name the one field that holds the messages")
        self._field, self._train_on = field, check_choice("train_on", train_on, ("assistant", "all"))
        opened = open_tokenizer(tokenizer)
        self._encoder, sources = opened.encoder, opened.find_templates()
        if "default" not in sources:
            raise ConfigError(
                "the tokenizer has no default chat template; give the folder or Hub name of a chat model, save a "
                "chat_template.jinja beside the tokenizer.json, or set `chat_template` on a tokenizer of Transformers"
            )
        added, named, now = self._encoder.list_added_tokens(), opened.list_named_tokens(), datetime.datetime.now()
        self._finders = {
            name: TurnFinder(ChatTemplate(source, named, now), added)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        self._forbidden = []
        if opened.settings.get("sanitize_control_tokens"):
            templates = "".join(sources.values())
            self._forbidden = [
                token for token, special in added.items() if special or (token.strip() and token in templates)
            ]

    def apply(self, samples: Sequence[Any], keys: Keys) -> Sequence[Any]:
        texts, spans = [], []
        for sample, value in zip(samples, take_field(samples, self._field), strict=True):
            tools = clean_tools(sample.get("tools")) if isinstance(sample, Mapping) else None
            text, turns = self._render(clean_messages(value, self._field), tools)
            texts.append(text)
            spans.append([(start, end) for start, end in turns if start < end])
        if self._train_on == "all":
            encoded = [(ids, [(0, len(ids))]) for ids in self._encoder.encode(texts)]
        else:
            encoded = self._encoder.encode_marked(texts, spans)
        tokens = [np.array(ids, np.int64) for ids, _ in encoded]
        labels = [np.full_like(ids, IGNORED_LABEL) for ids in tokens]
        for ids, targets, (_, turns) in zip(tokens, labels, encoded, strict=True):
            for start, end in turns:
                targets[start:end] = ids[start:end]
            if not any(start < end for start, end in turns):
                current().warn(
                    "nothing to train on",
                    f"a conversation has nothing to train on, so all its labels are {IGNORED_LABEL}; filter out those "
                    'with no message whose role is "assistant", or pass train_on="all"',
                )
        return replace_field(samples, self._field, {"tokens": tokens, "labels": labels})

    def _render(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        self._check_control_tokens(messages, tools)
        finder = self._finders["tool_use" if tools is not None and "tool_use" in self._finders else "default"]
        try:
            text = finder.template.render(messages, tools)
        except Exception:
            if all("content" in message for message in messages):
                raise
            # A tool call often has no content, and many templates take for granted that there is some.
            messages = [{"content": ""} | message for message in messages]
            text = finder.template.render(messages, tools)
        return text, finder.find(messages, tools, text) if self._train_on == "assistant" else []

    def _check_control_tokens(self, messages: list[Message], tools: Any) -> None:
        """Transformers would spell these out, so the ids would differ from its own."""
        given = json.dumps([messages, tools], ensure_ascii=False) if self._forbidden else ""
        for token in self._forbidden:
            if token in given:
                raise ValueError(
                    f"the conversation holds the control token {token!r}, and the tokenizer sets "
                    "sanitize_control_tokens, which Chat does not apply; filter such samples out, or turn that off"
                )

    def _result_form_(self, given: Form) -> Form:
        return replace_form(given, self._field, ["tokens", "labels"])
