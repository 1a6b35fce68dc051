"""Checks a conversation and its tools, and turns them into the plain data that templates expect."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.text._template import Message

_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")


def clean_messages(value: Any, field: str) -> list[Message]:
    messages = _to_plain(value)
    if not isinstance(messages, list) or not messages:
        raise ValueError(
            f"{field!r} must be a list of at least one message, not {value!r:.60}; filter such samples out, or "
            "convert them in a `map`"
        )
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(
                f'a message must be like {{"role": "user", "content": "Hi"}}, and {field!r} has {message!r:.80}; '
                "convert it in a `map`"
            )
        # Templates know reasoning by two names, and Transformers gives them both.
        if found := [message[name] for name in _REASONING_NAMES if name in message]:
            message["reasoning_content"] = found[0]
            message.setdefault("thinking", found[0])
    return messages


def clean_tools(value: Any) -> list[Any] | None:
    """Tables often hold the tools as JSON text, since their schemas differ."""
    try:
        tools = json.loads(value or "null") if isinstance(value, str) else _to_plain(value)
        if isinstance(tools, list):
            tools = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
    except ValueError as error:
        raise ValueError(f'"tools" holds text that is not JSON ({error}); convert or drop it in a `map`') from None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f'"tools" must be a list of JSON schemas, not {value!r:.60}; convert or drop it in a `map`')
    return tools


def _to_plain(value: Any) -> Any:
    """A copy without the keys that hold `None`, which Parquet adds to give all records of a column the same keys."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {name: _to_plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return _to_plain(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    # A template only asks whether a picture is there, and must not reach an object's methods.
    return f"<{type(value).__name__}>"
