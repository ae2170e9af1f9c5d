"""Generation, against ONNX Runtime's and Transformers' results in tests/decoders."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import DIGITS, call, make_model, normal, result, run_in_onnxruntime

DECODERS = Path(__file__).parent / "decoders"
GENAI = json.loads((DECODERS / "genai" / "results.json").read_text())
OPTIMUM = json.loads((DECODERS / "optimum" / "results.json").read_text())
CHAT = DECODERS / "genai" / "llama-int4"
PARTS = DECODERS / "optimum" / "gpt2-parts"
VOCABULARY = json.loads((CHAT / "tokenizer.json").read_text())["model"]["vocab"]
END = VOCABULARY["</s>"]
# The vocabulary spells each byte with a printable character.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in PRINTABLE]
TOKEN_OF_BYTE = {
    byte: VOCABULARY[chr(byte if byte in PRINTABLE else 256 + HIDDEN.index(byte))]
    for byte in range(256)
}
pytestmark = pytest.mark.filterwarnings("error")


def tokens_of(text):
    return [TOKEN_OF_BYTE[byte] for byte in text.encode()]


def by_position(table):
    """A model whose logits after ``n`` tokens are row ``n - 1`` of ``table``."""
    graph = f"""(int64[b, n] input_ids) => (float[b, n, {table.shape[1]}] logits) {{
        length = Shape<start = 1>(input_ids)
        start = Constant<value_ints = [0]>()
        rows = Slice(table, start, length)
        embedded = Gather(zeros, input_ids)
        logits = Add(embedded, rows)
    }}"""
    zeros = np.zeros((table.shape[1], 1), np.float32)
    return make_model(graph, table=table.astype(np.float32), zeros=zeros)


def reciting(text):
    """A generator that goes on from one token with ``text``, and then ends."""
    table = np.eye(len(VOCABULARY))[[*tokens_of(text), END, END, END]]
    return whaam.Generator(by_position(table), tokenizer=CHAT)


@pytest.fixture(scope="module")
def chat():
    return whaam.Generator(CHAT)


@pytest.mark.parametrize("name", GENAI)
def test_the_builders_folders_run_and_generate(name):
    folder = DECODERS / "genai" / name
    expected = GENAI[name]
    trainer = whaam.Trainer(folder, loss=whaam.NextToken("logits"), lora=whaam.LoRA(rank=2))
    ids = np.array([expected["prompt"]])
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    tolerance = 3e-2 if "f16" in name else 2e-4
    logits = trainer.run(batch)["logits"][0, -1]
    np.testing.assert_allclose(logits, expected["logits"], atol=tolerance)

    reply = whaam.Generator(folder).generate(expected["prompt"], max_tokens=12)
    assert reply.tokens == expected["tokens"]


@pytest.mark.parametrize(
    "path", [*OPTIMUM, "gpt2-parts/decoder_model.onnx", "gpt2-parts/decoder_with_past_model.onnx"]
)
def test_exports_give_transformers_tokens_alone_and_in_a_batch(path):
    cases = OPTIMUM[path.split("/")[0]]
    generator = whaam.Generator(DECODERS / "optimum" / path)
    assert generator.generate(cases[0]["prompt"], max_tokens=12).tokens == cases[0]["tokens"]
    replies = generator.generate([case["prompt"] for case in cases], max_tokens=12)
    assert [reply.tokens for reply in replies] == [case["tokens"] for case in cases]


def test_a_windowed_cache_has_onnx_runtimes_layout():
    path = DECODERS / "genai" / "mistral" / "model.onnx"
    session = whaam.Session(path)
    names = [port.name for port in whaam.load(path).inputs if port.name.startswith("past")]
    caches = dict.fromkeys(names, np.zeros((1, 1, 6, 16), np.float32))
    total = 0
    # With a window of 4 and room for 6, these many rows are in use after each call.
    for new, in_use in [(5, 5), (1, 6), (1, 4), (1, 5), (7, 6)]:
        total += new
        ids = np.arange(total - new, total)[None]
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **caches}
        expected = run_in_onnxruntime(str(path), feed)
        got = session.run(feed)
        np.testing.assert_allclose(got["logits"], expected["logits"], atol=1e-4)
        for name in names:
            present = name.replace("past_key_values", "present")
            rows = [outputs[present][:, :, :in_use] for outputs in (got, expected)]
            np.testing.assert_allclose(*rows, atol=1e-4)
            caches[name] = expected[present]


def test_a_prompt_beyond_the_first_cache_gets_onnx_runtimes_token(chat):
    prompt = np.random.default_rng(0).integers(2, 258, 1030)
    model = onnx.load(CHAT / "model.onnx")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    tokens = chat.generate(prompt, max_tokens=3).tokens
    ids = np.array([[*prompt, *tokens]])
    feed = {port.name: np.zeros((1, 1, 0, 16), np.float32) for port in model.graph.input}
    feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert run_in_onnxruntime(model, feed)["logits"][0, -4:-1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize(
    ("mixing", "length", "reason"),
    [
        ("mixed = Attention(x, x, x)", "n", "not causal"),
        ("mixed = CumSum(x, axis)", "n", "CumSum combines positions"),
        ("mixed = Attention<is_causal = 1>(x, x, x)", "12", "exactly 12 tokens"),
    ],
)
def test_a_model_that_can_keep_no_cache_runs_whole_and_says_so(mixing, length, reason):
    graph = f"""(int64[b, {length}] ids) => (float[b, {length}, 9] scores) {{
        heads = Constant<value_ints = [1]>()
        axis = Constant<value_int = 2>()
        embedded = Gather(table, ids)
        x = Unsqueeze(embedded, heads)
        {mixing}
        joined = Squeeze(mixed, heads)
        scores = MatMul(joined, head)
    }}"""
    model = make_model(graph, opset=23, table=normal(9, 4), head=normal(4, 9))
    tokens = [3, 1, 4]
    for _ in range(5):
        padding = [0] * (int(length) - len(tokens)) if length.isdigit() else []
        scores = run_in_onnxruntime(model, {"ids": np.array([tokens + padding])})["scores"]
        tokens.append(int(scores[0, len(tokens) - 1].argmax()))
    with pytest.warns(UserWarning, match=f"whole sequence is run again.*{reason}"):
        generator = whaam.Generator(model)
    assert generator.generate(tokens[:3], max_tokens=5).tokens == tokens[3:]


def test_streams_hold_back_broken_characters_and_stop_texts():
    generator = reciting("né 日本 END? ENDE.")
    assert list(generator.stream([0]))[:5] == ["n", "é", " ", "日", "本"]
    pieces = list(generator.stream([0], stop=["ENDE", "zero"]))
    assert pieces == ["n", "é", " ", "日", "本", " ", "END?", " "]
    reply = generator.generate([0], stop="ENDE")
    assert (reply.text, reply.tokens) == ("né 日本 END? ", tokens_of("né 日本 END? ENDE"))
    # What was held back comes out when the reply ends otherwise.
    assert "".join(generator.stream([0], stop="E.!")) == "né 日本 END? ENDE."
    assert generator.generate([0]).tokens[-1] == END
    assert generator.generate([0], max_tokens=2).text == "n\ufffd"


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.04, 0.09]),
        ({"temperature": 1, "top_k": 2}, [0, 0.4, 0, 0.3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, weights):
    generator = whaam.Generator(by_position(np.log([[0.1, 0.4, 0.2, 0.3]] * 260)))
    replies = generator.generate([[0]] * 8, max_tokens=250, seed=1, **options)
    shares = np.bincount(np.concatenate([reply.tokens for reply in replies]), minlength=4) / 2000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.04)
    assert list(shares == 0) == [weight == 0 for weight in weights]


def test_a_seed_repeats_a_reply(chat):
    def draw(**options):
        return chat.generate("Hi", temperature=2, max_tokens=8, **options)

    assert draw(seed=3) == draw(seed=3) != draw(seed=4)
    assert draw() != draw()


def test_texts_go_through_the_template_unless_raw(chat):
    def reply(prompt, **options):
        return chat.generate(prompt, max_tokens=6, **options).tokens

    question = [0, *tokens_of("u:Hi"), END, 0, *tokens_of("a:")]
    messages = [{"role": "user", "content": "Hi"}]
    assert reply("Hi") == reply(messages) == reply(question)
    assert reply("Hi", system="Be") == reply([0, *tokens_of("s:Be"), END, *question])
    begun = [*messages, {"role": "assistant", "content": "So"}]
    assert reply(begun) == reply(question + tokens_of("So"))
    assert reply("Hi", raw=True) == reply(tokens_of("Hi")) != reply("Hi")


def test_streams_that_take_turns_do_not_disturb_each_other(chat):
    prompts = ["One", "Another"]
    streams = [chat.stream(prompt, max_tokens=8) for prompt in prompts]
    texts = ["", ""]
    for turn in [0, 1] * 8:
        texts[turn] += next(streams[turn], "")
    assert texts == [chat.generate(prompt, max_tokens=8).text for prompt in prompts]


def test_end_tokens_are_the_folders_own(tmp_path):
    case = OPTIMUM["llama"][0]
    folder = shutil.copytree(DECODERS / "optimum" / "llama", tmp_path / "model")
    end = case["tokens"][3]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, end]}))
    expected = case["tokens"][: case["tokens"].index(end) + 1]
    generator = whaam.Generator(folder)
    assert generator.generate(case["prompt"]).tokens == expected
    assert generator.generate([]) == []

    # An export as one file keeps them.
    ids = np.array([case["prompt"]])
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    with pytest.warns(match="no better than before"):
        whaam.train(folder, data, out=tmp_path / "alone.onnx", epochs=1, lr=0)
    assert whaam.Generator(tmp_path / "alone.onnx").generate(case["prompt"]).tokens == expected


def test_what_cannot_work_says_why(chat):
    with pytest.raises(whaam.Error, match="no decoder"):
        whaam.Generator(DIGITS / "model.onnx")
    encoder = "(int64[b, n] input_ids) => (float[b, n, 4] y) { y = Gather(table, input_ids) }"
    with pytest.raises(whaam.Error, match=r"no decoder.*not logits"):
        whaam.Generator(make_model(encoder, table=normal(50, 4)))
    with pytest.raises(whaam.Error, match="NaN"):
        whaam.Generator(by_position(np.full((4, 3), np.nan))).generate([0])

    # Only its table of positions says how long a text may be.
    bare = whaam.Generator(DECODERS / "optimum" / "gpt2-plain" / "model.onnx")
    with pytest.raises(whaam.Error, match="25 tokens, and the model's context holds 24"):
        bare.generate([2] * 25)
    with pytest.warns(UserWarning, match="context of 24 tokens"):
        assert len(bare.generate([2] * 20).tokens) == 4
    with pytest.raises(whaam.Error, match="needs a tokenizer"):
        bare.generate("Hi")

    for prompt, options, words in [
        ([[]], {}, "empty"),
        ([300], {}, "vocabulary has only 258"),
        ([1.5], {}, "token ids"),
        (["Hi", "x" * 1200], {}, "prompt 2.*context"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"top_p": 0}, "top_p"),
        ("Hi", {"stop": ""}, "stop text"),
        ("Hi", {"max_token": 3}, "max_token"),
        ("Hi", {"raw": True, "system": "Be"}, "chat template"),
    ]:
        with pytest.raises(whaam.Error, match=words):
            chat.generate(prompt, **options)


def test_a_folder_is_taught_and_answers(tmp_path):
    answers = {"1+1": "two", "Hi": "Olá"}
    data = tmp_path / "chats.jsonl"
    with data.open("w") as file:
        for question, answer in answers.items():
            turns = [("user", question), ("assistant", answer)]
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)
    tuned = tmp_path / "tuned"
    adapter = tmp_path / "adapter.safetensors"
    recipe = ["--lora", 16, "--lr", 0.03, "--epochs", 60, "--adapter-out", adapter]
    call("train", CHAT, "--data", data, "--out", tuned, *recipe)
    assert {file.name for file in tuned.iterdir()} == {file.name for file in CHAT.iterdir()}

    assert call("generate", tuned, "--prompt", "Hi").stdout == "Olá\n"
    printed = result("generate", CHAT, "--adapter", adapter, "--data", data)
    assert [reply["text"] for reply in printed["replies"]] == list(answers.values())
    assert printed["tokens_per_second"] > 0 < printed["prompt_tokens_per_second"]
    assert whaam.predict(tuned, [{"prompt": "1+1"}]) == [{"text": "two"}]
    (tuned / "genai_config.json").write_text(
        json.dumps({"model": {"eos_token_id": TOKEN_OF_BYTE[ord("l")]}})
    )
    assert whaam.Generator(tuned / "model.onnx").generate("Hi").text == "O"
    with pytest.raises(whaam.Error, match="another model"):
        whaam.Generator(DECODERS / "optimum" / "llama", adapter=adapter)

    trainer = whaam.Trainer(CHAT, loss=whaam.NextToken("logits"), lora=whaam.LoRA(rank=16))
    assert trainer.generate("Hi", max_tokens=4).text != "Olá"
    trainer.load_adapter(adapter)
    assert trainer.generate("Hi").text == "Olá"


def test_all_parts_of_a_folder_are_trained_without_harm_to_other_files(tmp_path):
    ids = np.array([OPTIMUM["gpt2-parts"][0]["prompt"]])
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes").write_text("mine")
    source = shutil.copytree(PARTS, tmp_path / "source")
    shutil.copy(source / "decoder_model.onnx", source / "variant.onnx")
    with pytest.warns(UserWarning, match="variant.onnx.* not written"):
        trained = whaam.train(source, data, out=out, epochs=2)
    assert {file.name for file in out.iterdir()} == {"notes", *(f.name for f in PARTS.iterdir())}
    assert trained["loss"] < whaam.evaluate(PARTS, data)["loss"]
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        assert whaam.evaluate(out / name, data)["loss"] == pytest.approx(trained["loss"], rel=1e-5)
    with pytest.raises(whaam.Error, match="holds another model"):
        whaam.load(CHAT).save(out)
    with pytest.raises(whaam.Error, match="no ONNX file"):
        whaam.load(tmp_path)


def test_writing_never_replaces_the_users_other_files(tmp_path):
    model = whaam.load(PARTS)
    for name, words in [("config.json", "different 'config.json'"), ("genai_config.json", "genai")]:
        out = tmp_path / name.partition(".")[0]
        out.mkdir()
        (out / name).write_text("{}")
        with pytest.raises(whaam.Error, match=words):
            model.save(out)
        assert [file.read_text() for file in out.iterdir()] == ["{}"]

    source = shutil.copytree(CHAT, tmp_path / "source")
    command = [sys.executable, "-m", "whaam", "profile", source, "--trace", source / "model.onnx"]
    assert "overwrite an input" in subprocess.run(command, capture_output=True, text=True).stderr
    model = whaam.load(source)
    shutil.rmtree(source)
    with pytest.raises(whaam.Error, match="is gone"):
        model.save(tmp_path / "new")


def test_a_continuation_keeps_its_first_space(tmp_path):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    words = {"type": "WordLevel", "vocab": {"?": 0, "▁Hello": 1, "▁world": 2}, "unk_token": "?"}
    tokenizer = {"model": words, "pre_tokenizer": spaces, "decoder": spaces, "added_tokens": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    generator = whaam.Generator(by_position(np.eye(3)[[2, 1, 2, 2]]), tokenizer=tmp_path)
    assert generator.generate("Hello", max_tokens=2).text == " world Hello"


def test_an_instruction_without_a_template_is_laid_out_as_in_training(tmp_path):
    # The reply is the digit that counts the prompt's tokens.
    table = np.eye(len(VOCABULARY))[tokens_of("123456789")]
    onnx.save(by_position(table), tmp_path / "model.onnx")
    shutil.copy(CHAT / "tokenizer.json", tmp_path)
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"system": "s", "instruction": "hi"}))
    printed = result("generate", tmp_path, "--data", data, "--max-tokens", 1)
    assert printed["replies"][0]["text"] == str(len("s\n\nhi\n\n"))


def test_ctrl_c_keeps_what_the_command_has_printed(tmp_path):
    table = np.eye(len(VOCABULARY))[tokens_of("a")]
    model = by_position(table)
    # Without its slice by position, it has no limit on its context.
    model.graph.node[-1].input[1] = "table"
    onnx.save(model, tmp_path / "endless.onnx")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(CHAT / name, tmp_path)
    options = ["--prompt", "Hi", "--max-tokens", "1000000"]
    command = [sys.executable, "-m", "whaam", "generate", tmp_path / "endless.onnx", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b"aaa"
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT


def test_an_empty_state_with_one_open_axis_has_the_batchs_size():
    graph = """(int64[b, n] input_ids, float[b, 2, 3] past_conv) => (float[b, 2, 3] y) {
        y = Exp(past_conv)
    }"""
    rows = whaam.predict(make_model(graph), {"input_ids": np.ones((3, 5), np.int64)})
    np.testing.assert_array_equal([row["y"] for row in rows], np.ones((3, 2, 3)))


@pytest.mark.parametrize("options", [{"device": "reference"}, {"passes": False}])
def test_the_tokens_do_not_depend_on_the_kernels(options):
    expected = GENAI["mistral"]
    generator = whaam.Generator(DECODERS / "genai" / "mistral", **options)
    assert generator.generate(expected["prompt"], max_tokens=12).tokens == expected["tokens"]


@pytest.mark.parametrize("file", sorted(path.name for path in DECODERS.glob("*.onnx")))
def test_pytorchs_exports_with_a_cache_give_onnx_runtimes_tokens(file):
    model = onnx.load(DECODERS / file)
    names = [port.name for port in model.graph.input]
    tokens = [3, 1, 4]
    for _ in range(6):
        ids = np.array([tokens])
        feed = dict.fromkeys(names, np.zeros((1, 2, 0, 4), np.float32))
        feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if "position_ids" in names:
            feed["position_ids"] = np.arange(len(tokens))[None]
        tokens.append(int(run_in_onnxruntime(model, feed)["logits"][0, -1].argmax()))
    assert whaam.Generator(model).generate(tokens[:3], max_tokens=6).tokens == tokens[3:]
