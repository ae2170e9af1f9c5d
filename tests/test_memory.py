"""Ways to train in less memory give the results of the plain way."""

import json
import re
from functools import partial

import numpy as np
import pytest
import whaam
from helpers import DIGITS, digits, linear, make_model, normal

WIDTH = 16
WORDS = 400


def language_model(layers=6, mixing="Identity(x{i})"):
    """Residual blocks between a tied embedding and its logits."""
    block = f"""m{{i}} = {mixing}
        n{{i}} = LayerNormalization(m{{i}}, scale{{i}})
        h{{i}} = MatMul(n{{i}}, up{{i}})
        g{{i}} = Gelu(h{{i}})
        d{{i}} = MatMul(g{{i}}, down{{i}})
        x{{j}} = Add(x{{i}}, d{{i}})"""
    blocks = "\n".join(block.format(i=i, j=i + 1) for i in range(layers))
    graph = f"""(int64[n, t] ids) => (float[n, t, {WORDS}] y) {{
        x0 = Gather(table, ids) {blocks} head = Transpose(table) y = MatMul(x{layers}, head) }}"""
    shapes = {"scale": (WIDTH,), "up": (WIDTH, 8 * WIDTH), "down": (8 * WIDTH, WIDTH)}
    weights = {}
    for name, shape in shapes.items():
        for layer in range(layers):
            weights[f"{name}{layer}"] = normal(*shape, seed=layer) / 8
    return make_model(graph, table=normal(WORDS, WIDTH) / 4, **weights)


def tokens(rows, length=48):
    ids = np.random.default_rng(0).integers(WORDS, size=(rows, length + 1))
    return {"ids": ids[:, :-1], "labels": np.where(ids[:, 1:] % 5, ids[:, 1:], -100)}


def speckled_digits(count):
    """A blank background would sit exactly on ReLU's kink, where rounding decides the slope."""
    batch = {key: x[:count] for key, x in digits("test").items()}
    return batch | {"pixels": batch["pixels"] + normal(count, 64)}


def trainer_of(model, output="y", **options):
    optimizer = whaam.SGD(lr=0.1, momentum=0.9)
    return whaam.Trainer(model, loss=whaam.CrossEntropy(output), optimizer=optimizer, **options)


def assert_same_training(plain, other, batch):
    for _ in range(3):
        assert other.step(batch)["loss"] == pytest.approx(plain.step(batch)["loss"], rel=1e-5)
    assert_same_weights(plain, other)


def assert_same_weights(plain, other):
    weights = other.weights()
    for name, want in plain.weights().items():
        np.testing.assert_allclose(weights[name], want, rtol=1e-4, atol=1e-5)


def total(plan):
    return plan["state_bytes"] + plan["workspace_bytes"]


def smallest_limit(model, batch, output="y"):
    with pytest.raises(whaam.Error, match="smallest limit") as refusal:
        trainer_of(model, output, memory_limit=1).step(batch)
    return int(re.search(r"would work is (\d+) bytes", str(refusal.value))[1])


def test_recomputation_gives_the_same_bits_in_less_memory():
    model = language_model(12)
    batch = tokens(4)
    plain = trainer_of(model)
    thrifty = trainer_of(model, recompute=True)
    assert thrifty.plan(batch)["workspace_bytes"] < 0.4 * plain.plan(batch)["workspace_bytes"]
    np.testing.assert_equal(thrifty.gradients(batch), plain.gradients(batch))


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("share", [0.9, 0.6, 0.35])
def test_a_limit_is_kept_with_the_same_results(rows, share):
    model = language_model()
    batch = tokens(rows, 336 // rows)
    plain = trainer_of(model)
    free = plain.plan(batch)
    limit = free["state_bytes"] + int(share * free["workspace_bytes"])
    limited = trainer_of(model, memory_limit=limit)
    assert total(limited.plan(batch)) <= limit
    assert_same_training(plain, limited, batch)


def test_a_limit_that_is_already_met_changes_nothing():
    model = language_model()
    batch = tokens(4)
    free = trainer_of(model).plan(batch)
    assert trainer_of(model, memory_limit=total(free)).plan(batch) == free


@pytest.mark.parametrize(
    ("model", "output", "batch"),
    [
        (language_model(2), "y", tokens(3)),
        (language_model(2, "Softmax <axis = 0> (x{i})"), "y", tokens(3)),
        (DIGITS / "model.onnx", "logits", speckled_digits(48)),
    ],
    ids=["separate examples", "examples that interact", "convolutions"],
)
def test_the_smallest_limit_is_named_and_works(model, output, batch):
    limit = smallest_limit(model, batch, output)
    with pytest.raises(whaam.Error, match=f"would work is {limit} bytes"):
        trainer_of(model, output, memory_limit=limit - 1).plan(batch)
    plain = trainer_of(model, output)
    assert limit < total(plain.plan(batch))
    assert_same_training(plain, trainer_of(model, output, memory_limit=limit), batch)


def on_sequences(body, **weights):
    """A classifier of each position of ``x``. ``body`` turns ``h`` into ``g``, both 8 wide."""
    graph = (
        f"(float[n, t, 8] x) => (float[n, t, 3] y) {{ h = MatMul(x, a) {body} y = MatMul(g, z) }}"
    )
    return make_model(graph, a=normal(8, 8) / 4, z=normal(8, 3), **weights)


def recurrent(op, gates):
    body = f"""by_time = Transpose <perm = [1, 0, 2]> (h)
        states = {op} <hidden_size = 8> (by_time, w, r)
        squeezed = Squeeze(states, one) g = Transpose <perm = [1, 0, 2]> (squeezed)"""
    weights = {"w": normal(1, 8 * gates, 8) / 4, "r": normal(1, 8 * gates, 8, seed=1) / 4}
    return on_sequences(body, **weights, one=[1])


REPEATED = """g = Loop (three, , h) <body = b (int64 i, bool c, float[n, t, 8] s)
    => (bool c, float[n, t, 8] r) { m = MatMul(s, w) r = Tanh(m) }>"""
BRANCHING = """total = ReduceSum <keepdims = 0> (x) is_high = Greater(total, zero)
    g = If (is_high) <then_branch = t () => (p) { wide = MatMul(h, up) p = MatMul(wide, down) },
        else_branch = e () => (q) { q = Neg(h) }>"""
SELECTING = """is_high = Greater(x, zero) places = NonZero(is_high) rows = Transpose(places)
    picked = GatherND(h, rows) mean = ReduceMean(picked) g = Add(h, mean)"""
ZERO = np.float32(0)
SEQUENCE_MODELS = {
    "plain": on_sequences(
        "u = MatMul(h, up) v = Gelu(u) g = MatMul(v, down)",
        up=normal(8, 256) / 4,
        down=normal(256, 8) / 16,
    ),
    "RNN": recurrent("RNN", 1),
    "LSTM": recurrent("LSTM", 4),
    "loop": on_sequences(REPEATED, w=normal(8, 8), three=3),
    "branch": on_sequences(BRANCHING, up=normal(8, 64) / 8, down=normal(64, 8) / 8, zero=ZERO),
    "sizes from data": on_sequences(SELECTING, zero=ZERO),
}


def sequences(count, length):
    labels = np.arange(count * length).reshape(count, length) % 3
    return {"x": normal(count, length, 8), "labels": labels}


def accumulate_steps(model, limit):
    trainer = trainer_of(model, accumulate=2, clip_norm=1.0, memory_limit=limit)
    trainer.step(sequences(2, 6))
    trainer.step(sequences(2, 6))


def fit_with_longer_validation(model, limit, **options):
    trainer = trainer_of(model, memory_limit=limit, **options)
    trainer.fit(sequences(7, 3), epochs=2, batch_size=4, validation=sequences(2, 60))


def evaluate_batch(model, limit):
    trainer_of(model, memory_limit=limit).evaluate(sequences(2, 6))


def run_session(model, limit):
    whaam.Session(model, memory_limit=limit).run({"x": normal(2, 6, 8)})


WORKS = {
    "accumulate": accumulate_steps,
    "fit": fit_with_longer_validation,
    "thrifty fit": partial(fit_with_longer_validation, accumulate=3, recompute=True),
    "evaluate": evaluate_batch,
    "session": run_session,
}


def named_limit(work, limit):
    with pytest.raises(whaam.Error, match="smallest limit") as refusal:
        work(limit)
    return int(re.search(r"would work is (\d+) bytes", str(refusal.value))[1])


@pytest.mark.parametrize("work", WORKS)
@pytest.mark.parametrize("model", SEQUENCE_MODELS)
def test_the_limit_that_is_named_works_for_all_that_follows(model, work):
    under_limit = partial(WORKS[work], SEQUENCE_MODELS[model])
    limit = named_limit(under_limit, 1)
    under_limit(limit)
    # Where values decide sizes, whaam also tries a batch that the data need not have.
    if model not in ("branch", "sizes from data"):
        assert named_limit(under_limit, limit - 1) == limit


@pytest.mark.parametrize("job", ["train", "evaluate", "predict"])
def test_the_limit_that_a_job_names_covers_its_longest_text(job, tmp_path):
    words = {"type": "WordLevel", "vocab": {"<pad>": 0, "a": 1}, "unk_token": "<pad>"}
    tokenizer = {"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    graph = """(int64[n, t] input_ids) => (float[n, 2] y) { x = Gather(table, input_ids)
        h = MatMul(x, up) g = Softmax(h) m = ReduceMean <keepdims = 0> (g, one)
        y = MatMul(m, down) }"""
    model = make_model(graph, table=normal(2, 8), up=normal(8, 64), down=normal(64, 2), one=[1])
    lengths = [2, 3, 4, 90, 5, 6, 7]
    records = [{"text": "a " * length, "label": length % 2} for length in lengths]
    options = {"tokenizer": tmp_path, "batch_size": 2}
    if job == "train":
        options |= {"epochs": 2, "out": tmp_path / "out.onnx"}

    def under_limit(limit):
        getattr(whaam, job)(model, records, memory_limit=limit, **options)

    under_limit(named_limit(under_limit, 1))


def test_the_need_of_an_rnn_is_named_without_taking_it():
    graph = """(float[t, n, 1] x) => (float[t, 1, n, 512] y) {
        y = RNN <hidden_size = 512> (x, w, r) }"""
    model = make_model(graph, w=normal(1, 512, 1), r=normal(1, 512, 512))
    feed = {"x": np.zeros((4096, 1024, 1), np.float32)}
    limit = named_limit(lambda limit: whaam.Session(model, memory_limit=limit).run(feed), 1 << 22)
    assert limit > 4095 * 1024 * 512 * 4


def test_a_session_keeps_a_limit():
    path = DIGITS / "model.onnx"
    feed = {"pixels": digits("test")["pixels"]}
    plain = whaam.Session(path)
    limited = whaam.Session(path, memory_limit=total(plain.plan(feed)) // 4)
    np.testing.assert_allclose(limited.run(feed)["logits"], plain.run(feed)["logits"], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"passes": False}])
def test_accumulated_steps_update_as_one_large_batch(options):
    model = language_model(2)
    batch = tokens(6)
    batch["labels"][:1] = -100
    whole = trainer_of(model, **options)
    parts = trainer_of(model, accumulate=3, **options)
    for _ in range(2):
        before = parts.weights()
        for rows in (slice(0, 1), slice(1, 4), slice(4, 6)):
            np.testing.assert_equal(parts.weights(), before)
            with pytest.raises(whaam.Error, match="out of range"):
                parts.step(batch | {"labels": batch["labels"] + WORDS})
            parts.step({key: array[rows] for key, array in batch.items()})
        whole.step(batch)
        assert_same_weights(whole, parts)


@pytest.mark.parametrize("largest", [0.01, 100])
def test_gradients_are_clipped_by_their_joint_norm(largest):
    batch = {"x": normal(5, 4), "labels": np.arange(5) % 3}
    trainer = trainer_of(linear(), clip_norm=largest)
    before = trainer.weights()
    gradients = trainer.gradients(batch)
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
    factor = min(1, largest / norm)
    trainer.step(batch)
    for name, after in trainer.weights().items():
        np.testing.assert_allclose(after, before[name] - 0.1 * factor * gradients[name], atol=1e-6)
