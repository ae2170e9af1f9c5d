"""Chats: the text that a template gives, and which parts of it are learnt.

Expected texts are those of Transformers. The templates imitate one trait each of a real one, and
bench/checks has the real ones.
"""

import itertools
import json
import time

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import whaam
from fed_tokens import echo, save_tokenizer, spell, training_example
from helpers import make_model, normal, result

OPENING = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"


def turns(body="{{ m.content }}<|end|>", opening=OPENING):
    return "{% for m in messages %}<|start|>{{ m.role }}:" + body + "{% endfor %}" + opening


PLAIN = turns()
MARKED = turns(
    "{% if m.role == 'assistant' %}{%- generation -%}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|end|>"
)
CALLS = turns(
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>"
)
THINKING = turns(
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ m.content }}<|end|>"
)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in texts]


COLOURS = chat("Sky?", "Blue", "Grass?", "Green")
HELLO = "<|start|>user:Hi<|end|><|start|>assistant:Hello<|end|>"


def train(folder, template, record, max_length=512, **config):
    """The text that a language model is fed, and the runs of it that are learnt."""
    save_tokenizer(folder, bos_token="<s>", eos_token="</s>", chat_template=template, **config)
    example = training_example(record, folder, max_length=max_length)
    return spell(example.ids), [spell(run) for run in example.learnt_runs()]


@pytest.mark.parametrize(
    ("template", "learnt"),
    [
        pytest.param(PLAIN, ["Blue<|end|>", "Green<|end|>"], id="plain"),
        pytest.param(MARKED, ["Blue", "Green"], id="marked"),
        pytest.param(THINKING, ["Blue<|end|>", "<think></think>Green<|end|>"], id="Qwen3"),
        pytest.param(
            turns("{% if loop.last and m.role == 'user' %}Be brief.{% endif %}{{ m.content }}</s>"),
            ["Blue</s>", "Green</s>"],
            id="Mistral Nemo",
        ),
        pytest.param(
            turns(
                "{{ m.content }}"
                "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
            ),
            ["Blue<|end|>", "Green<|return|>"],
            id="gpt-oss",
        ),
        pytest.param(
            turns(opening="{{ '<|start|>assistant:' if add_generation_prompt else '<|stop|>' }}"),
            ["Blue<|end|>", "Green<|end|><|stop|>"],
            id="Phi-3",
        ),
        pytest.param(
            turns(
                "{{ m.content }}",
                "{{ '<|start|>assistant:' if add_generation_prompt else '</s>' }}",
            ),
            ["Blue", "Green</s>"],
            id="no closing tag",
        ),
        pytest.param(
            turns(opening="{% if add_generation_prompt %}<|start|>assistant:<think>\n{% endif %}"),
            ["Blue<|end|>", "Green<|end|>"],
            id="DeepSeek-R1",
        ),
        pytest.param(
            turns(opening="<|start|>assistant:"), ["Blue<|end|>", "Green<|end|>"], id="always open"
        ),
    ],
)
def test_exactly_the_answers_are_learnt(tmp_path, template, learnt):
    text, found = train(tmp_path, template, {"messages": COLOURS})
    assert found == learnt
    record = {"prompt": COLOURS[:3], "completion": COLOURS[3:]}
    assert train(tmp_path, template, record) == (text, learnt[1:])


def test_answers_that_repeat_other_messages_are_told_apart(tmp_path):
    _, learnt = train(tmp_path, THINKING, {"messages": chat(*["user"] * 4, "Left open")})
    assert learnt == ["user<|end|>"] * 2


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (PLAIN, ["Blue<|end|>", "Green<|end|>", "Red<|end|>"]),
        (MARKED, ["Blue", "Green", "Red"]),
        (THINKING, ["Blue<|end|>", "Green<|end|>", "<think></think>Red<|end|>"]),
    ],
)
@pytest.mark.parametrize("weights", [(0, 1, 1), (None, 0.0, 1.0), (1, 0, 0)])
def test_an_answer_with_the_weight_0_is_not_learnt(tmp_path, template, answers, weights):
    messages = chat("Sky?", "Blue", "Grass?", "Green", "Blood?", "Red")
    text, _ = train(tmp_path, template, {"messages": messages})
    for message, weight in zip(messages[1::2], weights, strict=True):
        message["weight"] = weight
    learnt = [answer for answer, weight in zip(answers, weights, strict=True) if weight != 0]
    assert train(tmp_path, template, {"messages": messages}) == (text, learnt)


@pytest.mark.parametrize(
    ("weight", "message"), [(0, "every answer has the weight 0"), (0.5, "2 has the weight 0.5")]
)
def test_weights_that_cannot_be_followed_are_refused(tmp_path, weight, message):
    with pytest.raises(whaam.Error, match=message):
        train(tmp_path, PLAIN, {"messages": [COLOURS[0], COLOURS[1] | {"weight": weight}]})


def test_an_answer_without_a_loss_is_not_learnt(tmp_path):
    messages = chat("Sky?", "Blue", "Grass?", "Green")
    _, both = train(tmp_path, PLAIN, {"messages": messages})
    messages[1]["loss"] = False
    assert train(tmp_path, PLAIN, {"messages": messages})[1] == both[1:]


@pytest.mark.parametrize("role", ["model", "Assistant", "gpt"])
def test_an_answer_under_another_role_is_refused(tmp_path, role):
    messages = chat("Sky?", "Blue", "Grass?", "Green")
    messages[1]["role"] = role
    with pytest.raises(whaam.Error, match=f"message 2 has the role '{role}'"):
        train(tmp_path, PLAIN, {"messages": messages})


@pytest.mark.parametrize("field", ["value", "text", "function_call"])
def test_a_body_that_the_template_does_not_read_is_refused(tmp_path, field):
    record = {"messages": [COLOURS[0], {"role": "assistant", field: "Blue"}]}
    with pytest.raises(whaam.Error, match=f"message 2 has no 'content'.* read its '{field}'"):
        train(tmp_path, PLAIN, record)
    assert train(tmp_path, turns("{{ m.content or m." + field + " }}"), record)[1] == ["Blue"]


@pytest.mark.parametrize(
    ("record", "warning"),
    [
        ({"answer": "Blue", "question": "Sky?"}, "'answer' is taken for the prompt"),
        ({"chosen": COLOURS[:2], "rejected": COLOURS[2:]}, "'rejected' is learnt"),
        ({"system": "Be brief.", "prompt": "Sky?", "completion": "Blue"}, "'system' is not read"),
    ],
)
def test_doubtful_columns_for_a_prompt_get_a_warning(tmp_path, record, warning):
    with pytest.warns(match=warning):
        train(tmp_path, PLAIN, record)


def test_a_greeting_is_learnt(tmp_path):
    assert train(tmp_path, PLAIN, {"messages": COLOURS[1:]})[1] == ["Blue<|end|>", "Green<|end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "completion": chat("Hi", "Hello")[1:]},
        {"prompt": chat("Hi"), "completion": "Hello"},
        {"prompt": chat("Hi"), "completion": chat("Hi", "Hello")[1]},
        {"messages": [json.dumps(message) for message in chat("Hi", "Hello")]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"id": "a1", "conversation": chat("Hi", "Hello")},
        {"output": "Hello", "input": "", "instruction": "Hi"},
    ],
)
def test_each_form_of_a_chat_gives_the_same(tmp_path, record):
    assert train(tmp_path, PLAIN, record) == (HELLO, ["Hello<|end|>"])


def test_sharegpt_may_have_a_system_message_and_tool_calls(tmp_path):
    said = {
        "human": "Time?",
        "function_call": '{"name":"clock"}',
        "observation": "12",
        "gpt": "Noon",
    }
    messages = [{"from": speaker, "value": value} for speaker, value in said.items()]
    text, learnt = train(tmp_path, CALLS, {"system": "Be brief", "conversations": messages})
    assert text.startswith("<|start|>system:Be brief<|end|><|start|>user:Time?")
    assert "<|start|>tool:12" in text
    assert learnt == ['{"name": "clock"}<|end|>', "Noon<|end|>"]


def test_alpaca_has_its_input_after_the_instruction(tmp_path):
    record = {"instruction": "Add", "input": "1 2", "output": "3"}
    text, learnt = train(tmp_path, PLAIN, record | {"history": [["Hi", "Hello"]]})
    assert text == HELLO + "<|start|>user:Add\n\n1 2<|end|><|start|>assistant:3<|end|>"
    assert learnt == ["Hello<|end|>", "3<|end|>"]
    with pytest.warns(UserWarning, match="has no chat template"):
        assert train(tmp_path, None, record) == ("Add\n\n1 2\n\n3</s>", ["3</s>"])


def test_a_completion_that_is_other_json_stays_text(tmp_path):
    record = {"prompt": "Who?", "completion": '[{"role": "cook", "name": "Kim"}]'}
    assert train(tmp_path, PLAIN, record)[1] == [record["completion"] + "</s>"]


DATA = {"z": "Kim's <tea> & é", "items": [1, 2.0, 1e-05, 1e20, True, None], "empty": {}}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("data | tojson", json.dumps(DATA, ensure_ascii=False)),
        ("data | tojson(ensure_ascii=True)", json.dumps(DATA)),
        ("data | tojson(indent=2)", json.dumps(DATA, ensure_ascii=False, indent=2)),
        (
            "data | tojson(true, sort_keys=true, separators=(',', ':'))",
            json.dumps(DATA, sort_keys=True, separators=(",", ":")),
        ),
        ("{'b': 1, 'a': 2} | tojson", '{"b": 1, "a": 2}'),
        ("data", str(DATA)),
        ("data['items'] | join(' ')", "1 2.0 1e-05 1e+20 True None"),
        ("data.items() | map('first') | list", "['z', 'items', 'empty']"),
        ("[data is sequence, 'a' is sequence, none is iterable]", "[True, True, False]"),
        ("'a.b.c'.rsplit('.', 1) + ['ab'.removeprefix('a')]", "['a.b', 'c', 'b']"),
        ("'' | default('blank', boolean=true)", "blank"),
        ("missing | default(none)", "None"),
        ("'a.b.c'.split('.', maxsplit=1)", "['a', 'b.c']"),
        ("'a\\nb\\n' | indent(2)", "a\n  b\n"),
        ("'\\x1f a ' | trim", "a"),
        ("[tools, documents]", "[None, None]"),
    ],
)
def test_values_are_written_as_python_writes_them(tmp_path, expression, expected):
    record = {"messages": chat("Hi", "Hello"), "chat_template_kwargs": {"data": DATA}}
    text, _ = train(tmp_path, "{{ " + expression + " }}" + PLAIN, record)
    assert text == expected + HELLO


def test_blocks_take_their_line_and_loops_may_stop(tmp_path):
    start = "  {% for n in range(9) %}\r\n  {% if n == 2 %}{% break %}{% endif %}\r\n"
    start += "{{ n }}\r\n{% endfor %}"
    assert train(tmp_path, start + PLAIN, {"messages": chat("Hi", "Hello")})[0] == "0\n1\n" + HELLO


def test_a_template_may_ask_for_the_date(tmp_path):
    before = time.strftime("%d %b %Y")
    template = "{{ strftime_now('%d %b %Y') }}" + PLAIN
    text, _ = train(tmp_path, template, {"messages": chat("Hi", "Hello")})
    assert text in (before + HELLO, time.strftime("%d %b %Y") + HELLO)


TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])]])
def test_tools_and_documents_reach_the_template(tmp_path, tools):
    template = "{{ tools[0].function.name }} {{ documents[0].title }}" + PLAIN
    record = {"messages": chat("Hi", "Hello"), "tools": tools, "documents": [{"title": "Time"}]}
    assert train(tmp_path, template, record)[0] == "clock Time" + HELLO


def test_tools_choose_the_template_for_them(tmp_path):
    record = {"messages": chat("Hi", "Hello")}
    named = [{"name": "tool_use", "template": "{{ tools | length }}" + PLAIN}]
    named.append({"name": "default", "template": PLAIN})
    assert train(tmp_path, named, record | {"tools": []})[0] == HELLO
    assert train(tmp_path, named, record | {"tools": TOOLS})[0] == "1" + HELLO

    # Files win over the setting.
    (tmp_path / "chat_template.jinja").write_text("A" + PLAIN + "\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{# tools #}B" + PLAIN)
    assert train(tmp_path, named, record)[0] == "A" + HELLO
    assert train(tmp_path, named, record | {"tools": TOOLS})[0] == "B" + HELLO


def test_every_special_token_reaches_the_template(tmp_path):
    token_map = {"sep_token": {"content": "|"}, "unk_token": "?"}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(token_map))
    template = "{{ bos_token + sep_token + unk_token + turn_token + image_token }}" + PLAIN
    config = {"unk_token": "!", "turn_token": "^", "extra_special_tokens": {"image_token": "#"}}
    text, _ = train(tmp_path, template, {"messages": chat("Hi", "Hello")}, **config)
    assert text == "<s>|?^#" + HELLO


def test_the_nulls_that_arrow_adds_are_dropped_and_others_kept(tmp_path):
    question, answer = chat("Find it", None)
    answer["tool_calls"] = [{"function": {"name": "find", "arguments": {"q": "tea", "n": None}}}]
    _, learnt = train(tmp_path, CALLS, {"messages": [question, answer]})
    assert learnt == ['{"name": "find", "arguments": {"q": "tea", "n": null}}<|end|>']
    _, learnt = train(tmp_path, CALLS, {"messages": [question | {"tool_calls": None}, answer]})
    assert learnt == ['{"name": "find", "arguments": {"q": "tea"}}<|end|>']


def test_arguments_that_parquet_holds_as_json_are_objects(tmp_path):
    def in_one_list(**fields):
        return pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays(fields.values(), fields))

    function = pa.StructArray.from_arrays([pa.array(['{"q":"tea"}'], pa.json_())], ["arguments"])
    answer = in_one_list(role=pa.array(["assistant"]), tool_calls=in_one_list(function=function))
    pq.write_table(pa.table({"prompt": ["Find it"], "completion": answer}), tmp_path / "a.parquet")
    assert train(tmp_path, CALLS, tmp_path / "a.parquet")[1] == [
        '{"arguments": {"q": "tea"}}<|end|>'
    ]


def test_content_may_be_a_list_of_parts(tmp_path):
    messages = chat(*([{"type": "text", "text": text, "image": None}] for text in ("Hi", "Hello")))
    template = turns(
        "{% for p in m.content %}{{ '#' if 'image' in p else p.text }}{% endfor %}<|end|>"
    )
    assert train(tmp_path, template, {"messages": messages}) == (HELLO, ["Hello<|end|>"])
    with pytest.warns(UserWarning, match="prints with its brackets"):
        train(tmp_path, PLAIN, {"messages": messages})


def test_reasoning_has_both_of_its_names(tmp_path):
    question, answer = chat("Hi", "Hello")
    template = turns("{{ m.thinking }}{{ m.reasoning_content }}{{ m.content }}<|end|>")
    record = {"messages": [question, answer | {"reasoning": "Hm. "}]}
    assert train(tmp_path, template, record)[1] == ["Hm. Hm. Hello<|end|>"]


def test_what_a_template_leaves_out_gets_a_warning(tmp_path):
    question, answer = chat("Time?", "")
    answer["tool_calls"] = [{"function": {"name": "clock", "arguments": {}}}]
    with pytest.warns(UserWarning) as warnings:
        train(tmp_path, PLAIN, {"messages": [question, answer], "tools": TOOLS})
    assert "a tool call that the chat template leaves out" in str(warnings[0].message)
    assert "have tools, for which the chat template has no place" in str(warnings[1].message)


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{{ raise_exception('No colours') }}", {"messages": COLOURS}, "No colours"),
        (None, {"messages": COLOURS}, "has no chat template"),
        (PLAIN, {"messages": COLOURS[:1]}, "no message has the role 'assistant'"),
        (PLAIN, {"prompt": COLOURS[:2], "completion": COLOURS[2:3]}, "nothing to learn"),
        (PLAIN, {"prompt": str(COLOURS[:1]), "completion": str(COLOURS[1:2])}, "a JSON list"),
        ("{{ tools }}", {"messages": COLOURS, "tools": "clock"}, "'tools' must be a JSON list"),
        (
            PLAIN,
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "Kim", "value": "Yo"}]},
            "a message is from 'Kim'",
        ),
        (
            turns("{{ m.content }} ({{ messages | length }} messages)<|end|>"),
            {"messages": COLOURS},
            "cannot tell which text the chat template writes for message 2",
        ),
    ],
)
def test_a_chat_that_cannot_be_learnt_is_refused_by_name(tmp_path, template, record, message):
    with pytest.raises(whaam.Error, match=f"record 1, column .*{message}"):
        train(tmp_path, template, record)


@pytest.mark.parametrize(
    ("side", "text", "learnt"),
    [
        ("right", "<|start|>user:Sky?<|end|><|start|>assistant:Blue<|end|>", ["Blue<|end|>"]),
        ("left", ":<think></think>Green<|end|>", ["<think></think>Green<|end|>"]),
    ],
)
def test_a_very_long_chat_is_cut_on_the_tokenizers_side(tmp_path, side, text, learnt):
    record = {"messages": COLOURS * 2000}
    max_length = 27 if side == "right" else 9
    with pytest.warns(UserWarning, match="truncated"):
        assert train(tmp_path, THINKING, record, max_length, truncation_side=side) == (text, learnt)


@pytest.mark.parametrize(
    ("is_language_model", "record", "expected"),
    [
        (True, {"messages": chat("Hi", "Hello")}, HELLO),
        (True, {"messages": chat("Hi")}, "<|start|>user:Hi<|end|><|start|>assistant:"),
        (True, {"prompt": chat("Hi"), "completion": chat("Hi", "Hello")[1:]}, HELLO),
        (True, {"instruction": "Hi", "input": "", "output": "Hello"}, HELLO),
        (True, {"prompt": "Hi ", "completion": "Hello"}, "Hi Hello</s>"),
        (False, {"messages": chat("Hi"), "label": 1}, "<|start|>user:Hi<|end|>"),
    ],
)
def test_run_goes_through_the_template(tmp_path, is_language_model, record, expected):
    save_tokenizer(tmp_path, eos_token="</s>", chat_template=PLAIN)
    onnx.save(echo(is_language_model), tmp_path / "model.onnx")
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps(record))
    [ids] = result("run", tmp_path / "model.onnx", "--data", data, "--tokenizer", tmp_path)["ids"]
    assert spell(np.ravel(ids)) == expected


def test_a_run_resumes_though_the_date_in_its_template_has_changed(tmp_path):
    save_tokenizer(tmp_path, chat_template="{{ strftime_now('%S.%f') }}" + PLAIN)
    graph = "(int64[n, t] input_ids) => (float[n, t, 128] logits) { logits = Gather(w, input_ids) }"
    model = make_model(graph, w=normal(128, 128))
    options = {"tokenizer": tmp_path, "epochs": 1, "checkpoint": tmp_path / "run.safetensors"}
    out = tmp_path / "out.onnx"
    whaam.train(model, [{"messages": COLOURS}], out=out, **options)
    whaam.train(model, [{"messages": COLOURS}], out=out, resume=True, **options)
    with pytest.raises(whaam.Error, match="data"):
        whaam.train(model, [{"messages": COLOURS[:2]}], out=out, resume=True, **options)
