"""Finds the assistant's turns in a rendered conversation.

Without `generation` markers, a turn is what the template writes between the prompt for that answer and the end of the
conversation up to it. Those shorter renderings need not be prefixes of the whole: a template may drop earlier
reasoning, or move the system prompt. So a number, the *anchor*, goes into each message, and they are compared from it:

    whole       ... Hi 1701there<end><assistant>Hello<end><user>And 1703now ...
    prompt      ... Hi 1701there<end><assistant>                      gives the start
    answered    ... Hi 1701there<end><assistant><think>Hello<end>     its ending gives the end

The anchors count only if the text is the same once they are taken out again.
"""

import bisect
import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from feedline.text._encoders import Span
from feedline.text._template import ChatTemplate, Message

_QUESTION, _ANSWER, _FOLLOW_UP = "731904586201", "731904586202", "731904586203"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _NO_ARGUMENTS}}]
_INDEX_DIGITS = 6
_REWRITES = "the template does not write an answer's text once and as it is"


class _TurnLayout(NamedTuple):
    """What a template writes around the text of an answer."""

    has_prompt: bool  # whether it writes the header when it is asked for a prompt, and only then
    written: str  # all that follows the text, if the answer is last
    final: str  # the part of that which belongs to the turn
    inner: str  # the part which it also writes if the conversation goes on


class _Anchors:
    """Numbers that stand for indices, and are made from the text so that it cannot hold them."""

    def __init__(self, text: str) -> None:
        digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        self._prefix = f"{int.from_bytes(digest):020}"
        self._pattern = re.compile(rf"{self._prefix}(\d{{{_INDEX_DIGITS}}})")
        self.width = len(self._prefix) + _INDEX_DIGITS

    def make(self, index: int) -> str:
        return f"{self._prefix}{index:0{_INDEX_DIGITS}}"

    def find(self, text: str) -> list[tuple[int, int]]:
        """The place and the index of each."""
        return [(match.start(), int(match[1])) for match in self._pattern.finditer(text)]

    def remove(self, text: str) -> str:
        return self._pattern.sub("", text)


class TurnFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self.template = template
        used = [token for token in added_tokens if token.strip() and token in template.source]
        used += filter(None, template.named_tokens.values())
        self._control = re.compile("|".join([*map(re.escape, sorted(used, key=len, reverse=True)), r"<[^<>\s]+>"]))
        self._layouts: dict[bool, _TurnLayout | None] = {}

    def find(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """The characters to train on in `text`, which is the rendering of `messages`."""
        anchors = _Anchors(text)
        if self.template.has_markers:
            marked = self.template.render(messages, tools, marks=(anchors.make(0), anchors.make(1)))
            if anchors.remove(marked) == text:
                return _pair_marks(anchors.find(marked), anchors.width)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns:
            return []
        anchored = list(messages)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index + 1 in turns:
                anchored[index] = _insert_anchor(message, anchors.make(index))
        whole = self.template.render(anchored, tools)
        if anchors.remove(whole) != text:
            anchored, whole = messages, text
        found = anchors.find(whole)
        edges: list[int] = []
        for index in turns:
            start, end = self._find_turn(anchored, tools, whole, index, anchors, found)
            if edges and start < edges[-1]:
                _fail(index, "it overlaps the answer before it")
            edges += start, end
        places = [place for place, _ in found]
        edges = [edge - anchors.width * bisect.bisect_left(places, edge) for edge in edges]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _find_turn(
        self,
        messages: list[Message],
        tools: Any,
        whole: str,
        index: int,
        anchors: _Anchors,
        found: list[tuple[int, int]],
    ) -> Span:
        # A moved system prompt may lie anywhere, so the nearest message counts and not the nearest place.
        nearest, base = max(((owner, place) for place, owner in found if owner < index), default=(None, 0))

        def render_from_anchor(some: list[Message], *, prompt: bool = False) -> str:
            try:
                text = self.template.render(some, tools, prompt=prompt)
            except Exception as error:
                _fail(index, f"the template fails on the conversation up to there ({error})")
            if (place := 0 if nearest is None else text.rfind(anchors.make(nearest))) < 0:
                _fail(index, "the template leaves out the message before it when that is the last")
            return text[place:]

        layout, is_last = self._get_layout(tools, index), index + 1 == len(messages)
        start = base + self._measure_lead(messages, index, whole[base:], render_from_anchor, layout)
        turn = whole[start:] if is_last else render_from_anchor(messages[: index + 1])[start - base :]
        closing = layout.final if is_last else layout.inner
        if turn.endswith(layout.written):
            turn = turn.removesuffix(layout.written) + closing
        else:  # a tool call may have an ending of its own
            turn = turn.removesuffix(layout.written[len(layout.final) :]).rstrip()
            closing = next((last[0] for last in self._control.finditer(turn) if last.end() == len(turn)), turn[-1:])
        limit = min((place for place, owner in found if place >= start and owner != index), default=len(whole))
        end, matched = _find_longest_suffix(turn, whole, start, limit)
        if turn and matched < max(len(closing), 1):
            _fail(index, "the template ends it in another way once more messages follow")
        # Where nothing closes every turn, the model stops with the token that comes next.
        if not closing and (stop := self._control.match(whole, end)):
            end = stop.end()
        return start, end

    def _measure_lead(
        self, messages: list[Message], index: int, rest: str, render: Callable[..., str], layout: _TurnLayout
    ) -> int:
        """How much of `rest`, the whole text from the anchor on, comes before the turn."""
        before = messages[:index]
        if before and layout.has_prompt:
            lead = render(before, prompt=True)
            shared = self._count_shared(lead, rest)
            # A prompt may go on past the header to open the reasoning, where an answer in the history does not.
            if shared == len(lead) or shared > self._count_shared(lead, render(before)):
                return shared
        lead, has_answer, _ = render([*before, _make_answer(messages)]).partition(_ANSWER)
        if not has_answer:
            _fail(index, _REWRITES)
        shared = self._count_shared(lead, rest)
        # Only what opens an answer's text may be missing, such as empty reasoning, and no part of what came before.
        if shared < len(lead) and (
            self._control.sub("", lead[shared:]).strip()
            or (before and shared < self._count_shared(lead, render(before)))
        ):
            _fail(index, "the template writes what comes before it in another way once more messages follow")
        return shared

    def _count_shared(self, first: str, second: str) -> int:
        """The length of the common prefix, without a part of a control token: `<think>` starts like `<tool_call>`."""
        if second.startswith(first):
            return len(first)
        count = bisect.bisect(range(1, len(first) + 1), False, key=lambda size: not second.startswith(first[:size]))
        for match in self._control.finditer(first, max(count - 100, 0), count + 100):
            if match.start() < count < match.end():
                return match.start()
        return count

    def _get_layout(self, tools: Any, index: int) -> _TurnLayout:
        if (has_tools := tools is not None) not in self._layouts:
            self._layouts[has_tools] = self._probe_layout(_TOOLS if has_tools else None)
        return self._layouts[has_tools] or _fail(index, _REWRITES)

    def _probe_layout(self, tools: Any) -> _TurnLayout | None:
        roles = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _FOLLOW_UP))
        plain: list[Message] = [{"role": role, "content": text} for role, text in roles]
        in_parts: list[Message] = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in roles]
        system: Message = {"role": "system", "content": "s"}
        for probe in (plain, in_parts, [system, *plain]):
            try:
                asked, prompt = (self.template.render(probe[:-2], tools, prompt=flag) for flag in (False, True))
                lead, written = self.template.render(probe[:-1], tools).split(_ANSWER)
                _, following = self.template.render(probe, tools).split(_ANSWER)
            except Exception:  # a template may take only one of these forms, and refuses the others in its own way
                continue
            inner = written[: self._count_shared(written, following)]
            # Some templates end every conversation with the header of another answer, which starts like the user's.
            first = self._control.search(inner)
            if first and inner != written and lead.endswith(written[first.end() :]):
                inner = inner[: first.end()]
            inner = inner.rstrip() or inner
            final = inner if first else written.rstrip() or written
            return _TurnLayout(not asked.startswith(prompt), written, final, inner)
        return None


def _fail(index: int, reason: str) -> NoReturn:
    raise ValueError(
        f"the assistant's turn in message {index} cannot be found, because {reason}; put {{% generation %}} and "
        '{% endgeneration %} around the answers in the chat template, or pass train_on="all"'
    )


def _pair_marks(marks: list[tuple[int, int]], width: int) -> list[Span]:
    """The spans between opening marks (index 0) and closing ones, in the text without them."""
    opened, spans = [], []
    for count, (place, closes) in enumerate(marks):
        if not closes:
            opened.append(place - count * width)
        elif opened:
            spans.append((opened.pop(), place - count * width))
    return spans


def _make_answer(messages: list[Message]) -> Message:
    """A stand-in whose content has the form that the others have."""
    in_parts = all(isinstance(message.get("content", []), list) for message in messages)
    return {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}] if in_parts else _ANSWER}


def _insert_anchor(message: Message, anchor: str) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": _insert_in_text(content, anchor)}
    if isinstance(content, list):
        for index, part in reversed(list(enumerate(content))):
            if isinstance(part, dict) and isinstance(part.get("text"), str):
                changed = part | {"text": _insert_in_text(part["text"], anchor)}
                return message | {"content": [*content[:index], changed, *content[index + 1 :]]}
    return message


def _insert_in_text(text: str, anchor: str) -> str:
    """Before the last word, or inside the only one, since templates trim a text and test its ends for tags."""
    if not (words := text.rsplit(None, 1)):
        return text
    place = len(text.rstrip()) - len(words[-1]) // (1 if len(words) > 1 else 2)
    return text[:place] + anchor + text[place:]


def _find_longest_suffix(turn: str, whole: str, start: int, limit: int) -> tuple[int, int]:
    """Where the longest suffix of `turn` that occurs in `whole[start:limit]` first ends, and its length."""
    if whole.startswith(turn, start, limit):
        return start + len(turn), len(turn)
    length = bisect.bisect(range(1, len(turn) + 1), False, key=lambda size: whole.find(turn[-size:], start, limit) < 0)
    return whole.find(turn[len(turn) - length :], start, limit) + length, length
