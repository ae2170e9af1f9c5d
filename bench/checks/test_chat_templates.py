"""Chats against Transformers, with each of the real templates that TRL's package holds.

The tokens must be Transformers' own. It knows the learnt ones only where a template marks them with
`{% generation %}`, and there they must be the same too. Any other template must teach each answer
and nothing of another message. Where Transformers' texts of the conversation before and after an
answer are both the start of the whole text, it must teach exactly their difference.
"""

import importlib.metadata
import os
import re
from collections import Counter
from pathlib import Path

import datasets
import jinja2
import pyarrow
import pytest
import tokenizers
import transformers
import whaam

from tests.fed_tokens import Example, echo, training_example

MAX_LENGTH = 8192
VOCABULARY_SIZE = 384
TEMPLATES = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
MARK = re.compile(r"\{%[-+]?\s*endgeneration")
# Each message below starts with a word that tells whether it is a question or an answer.
QUESTION = re.compile("Q(?:system|sky|grass|snow|weather|result)")
ANSWER = re.compile("A(?:blue|green|white|warm)")
REFUSAL = "cannot tell which text the chat template writes"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def call(arguments):
    function = {"name": "forecast", "arguments": arguments}
    return {"id": "call00001", "type": "function", "function": function}


SYSTEM = say("system", "Qsystem, be brief.")
TURNS = [
    say("user", "Qsky, is it blue?"),
    say("assistant", "Ablue, très bleu."),
    say("user", " Qgrass?\n"),
    say("assistant", "Agreen"),
    say("user", "Qsnow?"),
    say("assistant", "Awhite.\n"),
]
ARGUMENTS = {"town": "Kim's <Café> & 東京", "days": 2, "items": [1e-5, 0.5, True], "by": None}
PROPERTIES = {
    "town": {"type": "string", "description": "Where, as in 'Zürich'"},
    "days": {"type": "integer", "description": "How long", "default": 1},
    "units": {"type": "array", "description": "Which", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["town"]}
FUNCTION = {"name": "forecast", "description": "Tells <the> weather.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RESULT = say("tool", "Qresult 21", name="forecast", tool_call_id="call00001")


def with_tools(calling):
    messages = [SYSTEM, say("user", "Qweather?"), calling, RESULT, say("assistant", "Awarm")]
    return {"messages": messages + TURNS[:2], "tools": TOOLS}


REASONED = [
    turn | {"reasoning_content": "Hmm, well."} if turn["role"] == "assistant" else turn
    for turn in TURNS[:4]
]
RECORDS = {
    "one turn": {"messages": TURNS[:2]},
    "three turns": {"messages": TURNS},
    "system": {"messages": [SYSTEM, *TURNS[:4]]},
    "parts": {"messages": [parts(message) for message in [SYSTEM, *TURNS[:4]]]},
    "reasoning": {"messages": REASONED},
    "no thinking": {"messages": TURNS[:4], "chat_template_kwargs": {"enable_thinking": False}},
    "prompt": {"prompt": [SYSTEM, *TURNS[:3]], "completion": TURNS[3:]},
    "tool call": with_tools(say("assistant", "", tool_calls=[call(ARGUMENTS)])),
    "call as text": with_tools(say("assistant", None, tool_calls=[call('{"town": "Rome"}')])),
}


def save_tokenizer(folder, template):
    """A tokenizer of bytes, so that whaam gets no hint of where a template's tags end."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def apply(tokenizer, record, messages, **options):
    variables = record.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(messages, record.get("tools"), **variables, **options)


def messages_of(record):
    return record.get("messages") or record["prompt"] + record["completion"]


def marked_runs(tokenizer, record):
    """The runs of tokens in Transformers' mask, after any prompt and its generation prompt."""
    encoded = apply(tokenizer, record, messages_of(record), return_assistant_tokens_mask=True)
    ids = encoded["input_ids"]
    is_learnt = [False, *map(bool, encoded["assistant_masks"][1:])]
    if "prompt" in record:
        text = tokenizer.decode(ids)
        prompt = apply(
            tokenizer, record, record["prompt"], add_generation_prompt=True, tokenize=False
        )
        last_question = record["prompt"][-1]["content"].strip()
        shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
        if not text.startswith(prompt):
            # Neither half a tag nor an earlier answer is learnt where the two texts differ.
            shared = max(re.sub(r"<[^>]*$", "", shared), text[: text.index(last_question)], key=len)
        prompt_len = len(tokenizer.encode(shared))
        is_learnt[:prompt_len] = [False] * prompt_len
    return Example(ids, is_learnt).learnt_runs()


def check_unmarked(tokenizer, record, text, learnt):
    messages = messages_of(record)
    first = len(record.get("prompt", []))
    assert not QUESTION.search("".join(learnt))
    answers = ANSWER.findall(str(messages[first:]))
    assert ANSWER.findall("".join(learnt)) == [word for word in answers if word in text]

    for turn in range(first, len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        before = apply(
            tokenizer, record, messages[:turn], add_generation_prompt=True, tokenize=False
        )
        after = apply(tokenizer, record, messages[: turn + 1], tokenize=False)
        # One of Llama's templates always ends by opening another turn.
        after = after.removesuffix("<|start_header_id|>assistant<|end_header_id|>\n\n")
        if text.startswith(after) and after.startswith(before) and after != before:
            assert after[len(before) :] in learnt


def compare(tokenizer, folder, record):
    """What became of the record. It fails if whaam differs from Transformers."""
    try:
        ids = apply(tokenizer, record, messages_of(record))["input_ids"]
    except (jinja2.TemplateError, TypeError):
        return "not taken by the template in Transformers"
    try:
        example = training_example(record, folder, VOCABULARY_SIZE, max_length=MAX_LENGTH)
    except whaam.Error as error:
        assert REFUSAL in str(error)
        return "refused by name"

    text = tokenizer.decode(ids)
    assert tokenizer.decode(example.ids) == text
    assert example.ids == ids
    learnt = tokenizer.batch_decode(example.learnt_runs())
    if MARK.search(tokenizer.chat_template):
        assert learnt == tokenizer.batch_decode(marked_runs(tokenizer, record))
        return "same tokens and mask"
    check_unmarked(tokenizer, record, text, learnt)
    return "same tokens, and the answers learnt"


@pytest.mark.filterwarnings("ignore:the data")
@pytest.mark.parametrize("name", NAMES)
def test_a_template_gives_what_it_gives_in_transformers(name, tmp_path, show):
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = save_tokenizer(tmp_path, template)
    outcomes = Counter(compare(tokenizer, tmp_path, record) for record in RECORDS.values())
    show("; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    assert any(outcome.startswith("same") for outcome in outcomes)


@pytest.mark.parametrize("form", ["memory", "parquet", "jsonl"])
@pytest.mark.parametrize("inferred_by", ["arrow", "datasets"])
def test_a_data_set_gives_the_tokens_of_its_records(form, inferred_by, tmp_path, monkeypatch):
    """Arrow fills each object with the keys of the others, and `datasets` makes them JSON texts."""
    # The fingerprint only names a cache, and the locked dill cannot pickle Arrow's tables for it.
    monkeypatch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: "fingerprint")
    template = (TEMPLATES / "qwen2_5.jinja").read_text(encoding="utf-8")
    tokenizer = save_tokenizer(tmp_path, template)
    records = []
    for arguments in ({"town": "Rome"}, {"days": 2}):
        schema = {"type": "object", "properties": {key: PROPERTIES[key] for key in arguments}}
        tools = [{"type": "function", "function": FUNCTION | {"parameters": schema}}]
        calling = say("assistant", "", tool_calls=[call(arguments)])
        records.append(with_tools(calling) | {"tools": tools})
    if inferred_by == "arrow":
        data = datasets.Dataset(pyarrow.Table.from_pylist(records))
    else:
        data = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    if form != "memory":
        path = tmp_path / f"data.{form}"
        (data.to_parquet if form == "parquet" else data.to_json)(path)
        data = path

    rows = whaam.predict(echo(is_language_model=True), data, tokenizer=tmp_path, max_length=2048)
    for row, record in zip(rows, records, strict=True):
        text = tokenizer.decode(row["ids"][row["mask"] == 1, 0].astype(int))
        assert text == apply(tokenizer, record, record["messages"], tokenize=False)
