"""Tokenizers, chat templates, and decoders as they are published."""

import itertools
import json

import numpy as np
import onnx
import pytest
import whaam
from helpers import call, make_model, normal, result, rows, run_in_onnxruntime, write_table

WORDS = ["<end>", "<unknown>", "<start>", "user", "assistant", *"abcdefghijk"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role.strip() }} {{ m['content'] }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


@pytest.fixture
def tokenizer(tmp_path):
    """One token for each word. It pads with its end token."""

    def start(kind):
        return {"SpecialToken": {"id": "<start>", "type_id": kind}}

    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 1}}
    special = {"<start>": {"id": "<start>", "ids": [2], "tokens": ["<start>"]}}
    description = {
        "model": {
            "type": "WordLevel",
            "vocab": {word: at for at, word in enumerate(WORDS)},
            "unk_token": "<unknown>",
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start(0), first],
            "pair": [start(0), first, start(1), second],
            "special_tokens": special,
        },
    }
    config = {"eos_token": {"content": "<end>"}, "pad_token": "<end>", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def encoder(folder):
    inputs = "int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids"
    body = "w = Gather(words, input_ids) k = Gather(kinds, token_type_ids) s = Add(w, k) last_hidden_state = Tanh(s)"
    graph = f"({inputs}) => (float[n, t, 8] last_hidden_state) {{ {body} }}"
    onnx.save(make_model(graph, words=normal(16, 8), kinds=normal(2, 8)), folder / "encoder.onnx")
    return folder / "encoder.onnx"


def branch(keys, name):
    """One layer of attention. Its keys are its values, and it sees the mask only as positions."""
    return f"""{name} () => (float[n, t, 16] logits, float[n, 1, all, 8] {name}_present)
        <float[8, 16] out = {{{", ".join(map(str, normal(8, 16).ravel() / 4))}}}> {{
        word = Gather(words, input_ids)  place = Gather(places, position_ids)  sum = Add(word, place)
        x = Unsqueeze(sum, one)  new = MatMul(x, key)  {name}_present = {keys}
        turned = Transpose<perm=[0, 1, 3, 2]>({name}_present)  scores = MatMul(x, turned)
        total = Shape<start=2, end=3>({name}_present)  count = Squeeze(total)  before = Range(zero, count, step)
        query_position = Unsqueeze(position_ids, axes)  later = Greater(before, query_position)
        kept = Where(later, low, scores)
        shares = Softmax(kept)  seen = MatMul(shares, {name}_present)  both = Add(seen, x)
        flat = Squeeze(both, one)  logits = MatMul(flat, out)
    }}"""


def decoder(folder):
    """Two branches under an If, as Optimum merges them."""
    inputs = "int64[n, t] input_ids, int64[n, all] attention_mask, int64[n, t] position_ids, float[n, 1, p, 8] past, bool[1] use_cache_branch"
    cached = branch("Concat<axis=2>(past, new)", "cached")
    first = branch("Identity(new)", "first")
    body = f"logits, present = If<then_branch={cached}, else_branch={first}>(use_cache_branch)"
    numbers = {
        "one": np.array([1]),
        "axes": np.array([1, 3]),
        "zero": np.int64(0),
        "step": np.int64(1),
        "low": np.float32(-1e9),
    }
    weights = {"words": normal(16, 8) / 2, "places": normal(24, 8) / 2, "key": normal(8, 8) / 3}
    graph = f"({inputs}) => (float[n, t, 16] logits, float[n, 1, all, 8] present) {{ {body} }}"
    onnx.save(make_model(graph, **numbers, **weights), folder / "decoder.onnx")
    return folder / "decoder.onnx"


def decode(path, tokens, past=None):
    """The logits and the new KV cache, from ONNX Runtime."""
    before = 0 if past is None else past.shape[2]
    feed = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, before + len(tokens)), np.int64),
        "position_ids": before + np.arange(len(tokens))[None],
        "past": np.zeros((1, 1, 0, 8), np.float32) if past is None else past,
        "use_cache_branch": np.array([past is not None]),
    }
    outputs = run_in_onnxruntime(path, feed)
    return outputs["logits"], outputs["present"]


def generate(path, prompt):
    """Greedy decoding, up to the end token or nine tokens."""
    end = WORDS.index("<end>")
    tokens = prompt
    past = None
    written = []
    while end not in written and len(written) < 9:
        logits, past = decode(path, tokens, past)
        tokens = [logits[0, -1].argmax()]
        written += tokens
    return written


def expected_loss(path, *examples):
    """Each example is a text, in which the words that are learnt are upper case."""
    losses = []
    for example in examples:
        tokens = ids(example.lower())
        logits, _ = decode(path, tokens)
        for position, word in enumerate(example.split()):
            if word.isupper():
                scores = logits[0, position - 1]
                losses.append(np.logaddexp.reduce(scores) - scores[tokens[position]])
    return np.mean(losses)


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in turns]


@pytest.mark.parametrize(
    ("records", "examples"),
    [
        ([{"text": "a b c d"}, {"text": "e"}], ["<start> A B C D <END>", "<start> E <END>"]),
        (
            [
                {"prompt": "a b", "completion": "c"},
                {"prompt": "d <end>", "completion": "e f g <end>"},
            ],
            ["<start> a b C <END>", "<start> d <end> E F G <END>"],
        ),
        (
            [{"messages": chat("a", "b", "c", "d e")}, {"messages": chat("f", "g")}],
            [
                "user a <end> assistant B <END> user c <end> assistant D E <END>",
                "user f <end> assistant G <END>",
            ],
        ),
        (
            [{"prompt": chat("a"), "completion": chat("a", "b")[1:]}],
            ["user a <end> assistant B <END>"],
        ),
    ],
)
def test_only_what_is_learnt_counts(tokenizer, records, examples):
    model = decoder(tokenizer)
    data = write_records(tokenizer / "data.jsonl", *records)
    found = result("eval", model, "--data", data, "--tokenizer", tokenizer)
    loss = expected_loss(model, *examples)
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert found["perplexity"] == pytest.approx(np.exp(loss), rel=1e-5)


@pytest.mark.parametrize("options", [[], ["--lora", 8, "--lora-targets", "*"]])
def test_a_merged_decoder_learns_for_both_branches(tokenizer, options):
    taught = {"a b": "k j i h", "c": "d e"}
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in taught.items()]
    data = write_records(tokenizer / "data.jsonl", *records)
    model = decoder(tokenizer)
    out = tokenizer / "out.onnx"
    command = ["train", model, "--data", data, "--tokenizer", tokenizer, "--out", out]
    trained = result(*command, "--lr", 0.05, "--epochs", 120, *options)
    assert result("eval", out, "--data", data)["loss"] == pytest.approx(trained["loss"], abs=1e-5)
    onnx.checker.check_model(out, full_check=True)
    before = onnx.load(model).graph
    after = onnx.load(out).graph
    assert after.input == before.input
    assert after.output == before.output
    for prompt, answer in taught.items():
        assert generate(out, ids(f"<start> {prompt}")) == ids(f"{answer} <end>")


def test_a_batch_needs_only_tokens_and_a_mask(tmp_path):
    trainer = whaam.Trainer(decoder(tmp_path), loss=whaam.NextToken("logits"))
    batch = {
        "input_ids": np.array([ids("a b <end> <end>")]),
        "attention_mask": np.array([[1, 1, 1, 0]]),
    }
    assert trainer.evaluate(batch)["loss"] == pytest.approx(
        expected_loss(tmp_path / "decoder.onnx", "a B <END>")
    )
    with pytest.raises(whaam.Error, match="is fixed"):
        trainer.run(batch | {"use_cache_branch": np.array([True])})


@pytest.mark.parametrize("options", [[], ["--training"]])
def test_a_decoder_is_profiled_with_an_empty_cache(tmp_path, options):
    assert "past" not in call("profile", decoder(tmp_path), "--length", 8, *options).stderr


def test_pairs_are_truncated_counted_and_padded(tokenizer):
    model = whaam.load(encoder(tokenizer)).with_head("auto")
    model.save(tokenizer / "pooled.onnx")
    data = write_table(
        tokenizer / "data.csv",
        ["id", "one", "other"],
        [1, 2],
        ["a b c d e f", "a"],
        ["g h", "zebra"],
    )
    options = ["--tokenizer", tokenizer / "tokenizer.json", "--max-length", 7, "--json"]
    done = call("run", tokenizer / "pooled.onnx", "--data", data, *options)
    assert "1 of 2 examples were truncated to 7 tokens" in done.stderr
    feed = {
        "input_ids": np.array(
            [ids("<start> a b c <start> g h"), ids("<start> a <start> <unknown> a a a")]
        ),
        "attention_mask": np.array([[1] * 7, [1] * 4 + [0] * 3]),
        "token_type_ids": np.array([[0, 0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0, 0]]),
    }
    np.testing.assert_allclose(
        json.loads(done.stdout)["embedding"], whaam.Session(model).run(feed)["embedding"], atol=1e-6
    )


def test_a_text_classifier_carries_its_tokenizer(tokenizer):
    rng = np.random.default_rng(0)
    texts = []
    for index in range(60):
        words = ["a", "b", "c", "=1"] if index % 2 else ["d", "e", "f"]
        texts.append(" ".join(rng.choice(words, rng.integers(1, 9))))
    data = write_table(tokenizer / "data.csv", ["Review", "Mood"], texts, ["sad", "<b>glad"] * 30)
    out = tokenizer / "out.onnx"
    page = tokenizer / "report.html"
    command = ["train", encoder(tokenizer), "--data", data, "--label", "mood", "--out", out]
    command += ["--lr", 0.05, "--epochs", 10]
    assert "needs a tokenizer" in call(*command, "--head", "auto", status=1).stderr
    assert "--head auto" in call(*command, "--tokenizer", tokenizer, status=1).stderr
    call(
        *command, "--head", "auto", "--tokenizer", tokenizer, "--validation", 0.2, "--report", page
    )
    assert "&lt;b&gt;glad" in page.read_text()
    assert "<b>" not in page.read_text()
    (tokenizer / "tokenizer.json").unlink()
    assert result("eval", out, "--data", data)["f1"] == 1
    for row, text in zip(rows("run", out, "--data", data, "--batch-size", 7), texts, strict=True):
        # The quote keeps a spreadsheet from running the text as a formula.
        assert row["Review"] == (f"'{text}" if text.startswith("=") else text)
        assert row["class"] == row["Mood"]
        assert float(row[f"probability_{row['Mood']}"]) > 0.5


def test_each_call_of_a_custom_loss_takes_its_own_column(tokenizer):
    model = whaam.load(encoder(tokenizer)).with_head("auto")

    def loss(b):
        one = b.call(model, prefix="a/")["embedding"]
        other = b.call(model, prefix="b/")["embedding"]
        return whaam.MSE(one, labels=other)

    for others, is_zero in [(["b a", "c"], True), (["a", "c"], False)]:
        path = write_table(tokenizer / "data.csv", ["query", "answer"], ["a b", "c"], others)
        history = whaam.Trainer(model, loss=loss).fit(
            whaam.Data(path, tokenizer=tokenizer), epochs=1
        )
        assert (history[0]["loss"] < 1e-12) == is_zero


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, "record 2, column 'completion': the cell is empty"),
        ({"messages": chat("a")}, "record 1, column 'messages': the cell is empty"),
        ([1], "record 2 is no object"),
    ],
)
def test_bad_records_are_named(tokenizer, record, message):
    data = write_records(tokenizer / "data.jsonl", {"prompt": "a", "completion": "b"}, record)
    with pytest.raises(whaam.Error, match=message):
        whaam.Trainer(decoder(tokenizer), loss=whaam.NextToken("logits")).fit(
            whaam.Data(data, tokenizer=tokenizer)
        )
