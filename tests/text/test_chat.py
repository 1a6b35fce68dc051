import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.text.vocabulary import decode, write_tokenizer

pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = "{% for call in m.tool_calls %}<tool>{{ call.function | tojson }}</tool>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"


def each(body, after=PROMPT, before=TOOLS):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


PLAIN = each("<|start|>{{ m.role }}:{{ m.content | trim }}" + CALLS + "<|end|>\n")
MARKED = each(
    "<|start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}"
    + CALLS
    + "<|end|>{% endgeneration %}{% else %}{{ m.content | trim }}<|end|>{% endif %}{{ '\\n' }}"
)
# Only the answers after the last question keep their reasoning.
REASONING = each(
    "<|start|>{{ m.role }}:{% if m.role == 'assistant' and loop.index0 > last.index %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content + '' }}" + CALLS + "<|end|>\n",
    before=TOOLS
    + "{% set last = namespace(index=0) %}"
    + each("{% if m.role == 'user' %}{% set last.index = loop.index0 %}{% endif %}", "", ""),
)
TEMPLATES = {
    "plain": PLAIN,
    "marked": MARKED,
    "reasoning": REASONING,
    "prompt opens reasoning": REASONING.replace(PROMPT, PROMPT.replace(":", ":<think>")),
    "no prompt": PLAIN.replace(PROMPT, ""),
    "always a prompt": PLAIN.replace(PROMPT, "<|start|>assistant:"),
    "eos after all": PLAIN.replace(PROMPT, PROMPT.replace("{% endif", "{% else %}{{ eos_token }}{% endif")),
    "only eos": each("{{ m.role }}: {{ m.content }}{{ '\\n\\n' if not loop.last }}", "{{ eos_token }}"),
    "moved system": each(
        "{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.revindex < 3 and messages[0].role == 'system' }}"
        " {{ m.content }}[/Q]"
        "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}",
        "",
        "{{ bos_token }}",
    ),
    "next role ends": each("<|{{ m.role }}|>{{ m.content }}", "{{ '<|assistant|>' if add_generation_prompt }}"),
    "calls end apart": each(
        "<|start|>{{ m.role }}:{{ m.content }}" + CALLS + "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"
    ),
    "blank line": each(
        "<|start|>{{ m.role }}\n\n{{ m.content }}<|end|>", "{{ '<|start|>assistant\\n\\n' if add_generation_prompt }}"
    ),
}


def say(role, content=None, **more):
    return {"role": role, "content": content, **more}


TALK = [
    say("system", "Be brief."),
    say("user", "Hi"),
    say("assistant", "Hi", reasoning_content="easy"),
    say("user", "Say <|end|> 🙂"),
    say("assistant", "Hé 🙂", reasoning_content="hard"),
]
FUNCTION = {"name": "add", "arguments": {"a": 1}}
SCHEMAS = [{"type": "function", "function": {"name": "add", "description": "<é>"}}]
CALL = '<tool>{"name": "add", "arguments": {"a": 1}}</tool>'
TOOL_TALK = [
    say("user", "Add it"),
    say("assistant", "", tool_calls=[{"function": FUNCTION}]),
    say("tool", '{"sum": 1}'),
    say("assistant", "One"),
    say("user", "Thanks"),
]
BOTH = ["Hi<|end|>", "Hé 🙂<|end|>"]


@pytest.fixture
def chat(tmp_path):
    def make(template, **options):
        write_tokenizer(tmp_path, chat_template=template, bos_token="<s>", eos_token="</s>")
        return fl.text.Chat(tmp_path, **options)

    return make


def run(transform, messages, **fields):
    return fl.from_sequence([{"messages": messages, **fields}]).map(transform)[0]


def trained(row):
    tokens, labels = row["tokens"], row["labels"]
    assert tokens.dtype == labels.dtype == np.int64 and ((labels == tokens) | (labels == -100)).all()
    return [decode(list(run)) for kept, run in itertools.groupby(labels, lambda label: label >= 0) if kept]


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        *((name, BOTH) for name in ("plain", "marked", "no prompt", "always a prompt", "eos after all", "blank line")),
        ("reasoning", ["Hi<|end|>", "<think>hard</think>Hé 🙂<|end|>"]),
        ("prompt opens reasoning", ["Hi<|end|>", "hard</think>Hé 🙂<|end|>"]),
        ("only eos", [" Hi", " Hé 🙂</s>"]),
        ("moved system", ["Hi</s>", "Hé 🙂</s>"]),
        ("next role ends", ["Hi<|user|>", "Hé 🙂"]),
    ],
)
def test_only_the_answers_and_their_ends_are_trained_on(chat, name, turns):
    assert trained(run(chat(TEMPLATES[name]), TALK)) == turns


@pytest.mark.parametrize("name", ["plain", "marked", "reasoning", "prompt opens reasoning", "calls end apart"])
def test_tool_calls_are_trained_on_and_their_results_are_not(chat, name):
    row = run(chat(TEMPLATES[name]), TOOL_TALK, tools=SCHEMAS)
    assert trained(row) == [CALL + ("<|call|>" if name == "calls end apart" else "<|end|>"), "One<|end|>"]
    assert decode(row["tokens"]).startswith(json.dumps(SCHEMAS, ensure_ascii=False))


@pytest.mark.parametrize("name", ["plain", "marked", "no prompt", "eos after all"])
def test_answers_may_come_first_follow_each_other_and_be_empty(chat, name):
    answers = ["user:<|end|>", " padded ", ""]
    messages = [*(say("assistant", text) for text in answers), say("user", ""), say("assistant", "x")]
    assert trained(run(chat(TEMPLATES[name]), messages)) == [f"{text.strip()}<|end|>" for text in (*answers, "x")]


def test_content_may_be_a_list_of_parts(chat):
    template = each("<|start|>{{ m.role }}:{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>")
    messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in TALK]
    assert trained(run(chat(template), messages)) == BOTH


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_what_parquet_fills_with_none_changes_nothing(chat, tmp_path, backend):
    other = [say("user", "Go"), say("assistant", tool_calls=[{"function": {"name": "go", "arguments": {"b": "x"}}}])]
    samples = [
        {"messages": TOOL_TALK, "tools": SCHEMAS},
        {"messages": other, "tools": [{"function": {"name": "go"}}]},
        {"messages": TALK},
    ]
    samples = json.loads(json.dumps(samples, sort_keys=True))  # as pyarrow 17 orders the keys of what it stores
    pq.write_table(pa.Table.from_pylist(samples), tmp_path / "a.parquet")
    transform = chat(REASONING)
    with fl.Loader(fl.read_parquet(tmp_path / "a.parquet").map(transform), 3, backend=backend, collate=list) as loader:
        [rows] = loader
    for row, sample in zip(rows, samples, strict=True):
        assert row["labels"].tolist() == run(transform, **sample)["labels"].tolist()
        assert row.keys() == {"tools", "tokens", "labels"} and "null" not in decode(row["tokens"])


def test_tools_may_be_json_and_choose_the_template_for_tools(chat):
    transform = chat([{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": "!" + PLAIN}])
    assert decode(run(transform, TALK, tools=json.dumps(SCHEMAS))["tokens"]).startswith('![{"type"')
    assert decode(run(transform, TALK, tools=None)["tokens"]).startswith("<|start|>")


def test_a_template_file_takes_precedence(chat, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("!" + PLAIN)
    assert decode(run(pickle.loads(pickle.dumps(chat(PLAIN))), TALK)["tokens"]).startswith("!")


def test_all_tokens_can_be_trained_on(chat):
    row = fl.from_sequence([{"talk": TALK[:2], "id": 3}]).map(chat(PLAIN, field="talk", train_on="all"))[0]
    assert trained(row) == ["<|start|>system:Be brief.<|end|>\n<|start|>user:Hi<|end|>\n"] and row["id"] == 3
    assert not np.shares_memory(row["tokens"], row["labels"])


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
def test_nothing_to_train_on_gets_a_warning(chat, template):
    with pytest.warns(UserWarning, match="nothing to train on"):
        assert trained(run(chat(template), TALK[:2])) == []


@pytest.mark.parametrize(
    "template",
    [
        each("{{ m.role }}:{{ m.content | reverse }}<|end|>"),
        each("{{ m.role }}:{{ m.content }}({{ messages | length }})"),
        each("{{ m.role }}:{{ m.content }}<|end|>").replace("in messages", "in messages | reverse"),
        each("{{ m.role }}:{{ m.content }}<|end|>").replace("in messages", "in messages[-2:]"),
    ],
    ids=["rewritten", "counted", "reversed", "cut"],
)
def test_turns_that_cannot_be_found_are_an_error(chat, template):
    with pytest.raises(fl.SampleError, match=r"turn in message \d cannot be found.*generation"):
        run(chat(template), TALK)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"messages": None}, "list of at least one message"),
        ({"messages": []}, "list of at least one message"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, "a message must be like"),
        ({"messages": [say("user", "a"), say("assistant", "\ud800")]}, "lone surrogate"),
        ({"messages": TALK, "tools": "add"}, "not JSON"),
        ({"messages": TALK, "tools": {"name": "add"}}, "list of JSON schemas"),
    ],
)
def test_a_bad_sample_is_an_error(chat, sample, message):
    with pytest.raises(fl.SampleError, match=message):
        run(chat(PLAIN), **sample)


def test_neither_messages_nor_templates_run_code(chat):
    assert trained(run(chat(PLAIN), [say("user", "a"), say("assistant", "{{ 1 + 1 }}")])) == ["{{ 1 + 1 }}<|end|>"]
    with pytest.raises(fl.SampleError, match="SecurityError"):
        run(chat("{{ messages.__class__.__mro__ }}"), TALK)


def test_a_templates_refusal_is_passed_on(chat):
    with pytest.raises(fl.SampleError, match="refuses this conversation: no system"):
        run(chat("{{ raise_exception('no system') }}"), TALK)


def test_control_tokens_that_transformers_would_spell_out_are_an_error(tmp_path):
    transform = fl.text.Chat(write_tokenizer(tmp_path, chat_template=PLAIN, sanitize_control_tokens=True))
    assert trained(run(transform, TALK[:3])) == BOTH[:1]
    with pytest.raises(fl.SampleError, match="sanitize_control_tokens"):
        run(transform, TALK)


def test_bad_arguments_are_refused_at_once(chat):
    for template, options, message in [
        (None, {}, "no default chat template"),
        ("{% for %}", {}, "not valid Jinja at line 1"),
        (PLAIN, {"train_on": "user"}, "'assistant', 'all'"),
    ]:
        with pytest.raises(fl.ConfigError, match=message):
            chat(template, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_those_of_transformers(chat, tmp_path, name):
    transformers = pytest.importorskip("transformers")
    from_files = chat(TEMPLATES[name])
    fast = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    slow = transformers.ByT5Tokenizer(chat_template=TEMPLATES[name])
    cases = [(fast, from_files), (fast, fl.text.Chat(fast)), (slow, fl.text.Chat(slow))]
    for (tokenizer, transform), (messages, tools) in itertools.product(cases, [(TALK, None), (TOOL_TALK, SCHEMAS)]):
        masked = name == "marked" and tokenizer is fast
        own = tokenizer.apply_chat_template(messages, tools, return_dict=True, return_assistant_tokens_mask=masked)
        row = run(transform, messages, tools=tools)
        assert row["tokens"].tolist() == own["input_ids"]
        assert not masked or (row["labels"] >= 0).tolist() == own["assistant_masks"]
