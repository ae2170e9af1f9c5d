"""What each rank does in test_distributed.py: ``python ranks_program.py FUNCTION ARGUMENT...``."""

import os
import sys
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal, stored_weights

WORDS, WIDTH, LENGTH = 61, 8, 5


def transformer(layers=3):
    """A decoder with dropout, whose embedding is also its last layer."""
    lines = [
        "word = Gather(words, input_ids)  t = Shape<start=1>(input_ids)  n = Squeeze(t)",
        "at = Range(zero, n, step)  place = Gather(places, at)  x0 = Add(word, place)",
        "own = Unsqueeze(at, one)  later = Greater(at, own)",
    ]
    weights = {"words": normal(WORDS, WIDTH), "places": normal(LENGTH, WIDTH)}
    for at in range(layers):
        lines.append(
            f"""n{at} = LayerNormalization(x{at}, g{at})  q{at} = MatMul(n{at}, wq{at})
            k{at} = Transpose<perm=[0, 2, 1]>(n{at})  s{at} = MatMul(q{at}, k{at})
            m{at} = Where(later, low, s{at})  p{at} = Softmax(m{at})  a{at} = MatMul(p{at}, n{at})
            h{at} = MatMul(a{at}, wo{at})  e{at} = Gelu(h{at})  d{at} = Dropout(e{at}, ratio, on)
            x{at + 1} = Add(x{at}, d{at})"""
        )
        weights[f"g{at}"] = 1 + normal(WIDTH, seed=at) / 8
        weights[f"wq{at}"], weights[f"wo{at}"] = normal(2, WIDTH, WIDTH, seed=at) / 3
    lines.append(f"turned = Transpose(words)  logits = MatMul(x{layers}, turned)")
    constants = {"zero": 0, "step": 1, "one": [1], "on": True}
    constants |= {"low": np.float32(-1e9), "ratio": np.float32(0.2)}
    graph = f"(int64[b, t] input_ids) => (float[b, t, {WORDS}] logits) {{ {' '.join(lines)} }}"
    return make_model(graph, **weights, **constants)


def sentences(count):
    """The first has no label that counts."""
    tokens = np.random.default_rng(count).integers(0, WORDS, (count, LENGTH))
    labels = np.where(tokens % 4 == 0, -100, tokens)
    labels[0] = -100 if count > 1 else tokens[0]
    return {"input_ids": tokens, "labels": labels}


def points(count):
    return {"x": normal(count, 4), "labels": np.arange(count) % 3}


def looked_up():
    """A table that only gathers read, so that its gradient is rows."""
    body = "e = Gather(words, input_ids)  h = Tanh(e)  logits = MatMul(h, out)"
    graph = f"(int64[b, t] input_ids) => (float[b, t, {WORDS}] logits) {{ {body} }}"
    return make_model(graph, words=normal(WORDS, WIDTH), out=normal(WIDTH, WORDS))


def branching():
    """Control flow in the middle of the model."""
    body = """h = MatMul(x, a)  top = ReduceMax<keepdims=0>(a)  is_high = Greater(top, zero)
        k = If(is_high) <then_branch = t () => (p) { p = Tanh(h) },
            else_branch = e () => (q) { q = Neg(h) }>
        l = MatMul(k, b)  kept = Compress<axis=1>(l, chosen)  y = MatMul(kept, c)"""
    weights = {"a": normal(4, 6), "b": normal(6, 6), "c": normal(4, 3), "zero": np.float32(0)}
    graph = f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}"
    return make_model(graph, **weights, chosen=np.arange(6) % 3 > 0)


def wide():
    """Several buckets, and a weight whose shards are larger than one."""
    body = "p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) s = MatMul(r, d) y = MatMul(s, e)"
    sizes = pairwise([4, 1801, 1801, 601, 1801, 3])
    weights = {name: normal(*own) / own[0] ** 0.5 for name, own in zip("abcde", sizes, strict=True)}
    return make_model(f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", **weights)


def cases():
    tokens, classes = {"loss": whaam.NextToken("logits")}, {"loss": whaam.CrossEntropy("y")}
    momentum = {"optimizer": whaam.SGD(lr=0.1, momentum=0.9)}
    yield transformer(), sentences, tokens | {"optimizer": whaam.AdamW(lr=0.01, eps=1e-4)}
    lamb = {"optimizer": whaam.Lamb(lr=0.01, eps=1e-4), "clip_norm": 0.1, "accumulate": 2}
    yield transformer(), sentences, tokens | lamb
    yield (
        transformer(),
        sentences,
        tokens | momentum | {"lora": whaam.LoRA(rank=2), "recompute": True},
    )
    yield looked_up(), sentences, tokens | momentum
    yield linear(), points, classes | momentum | {"device": "reference", "clip_norm": 0.1}
    yield branching(), points, classes | momentum
    yield linear(), lambda count: {"x": normal(count, 4)}, momentum | {"loss": "y"}


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=2e-5, err_msg=name)


def train_as_one(mode, folder):
    """Every call gives what it does in one process, also on batches smaller than the job."""
    for number, (model, batch_of, options) in enumerate(cases()):
        alone = whaam.Trainer(model, threads=1, **options)
        together = whaam.Trainer(model, distributed=mode, **options)
        batch = batch_of(7)
        assert together.plan(batch)["state_bytes"] > 0
        assert_close(together.gradients(batch), alone.gradients(batch))
        for count in (7, 1, 16, 2, 7):
            assert_close(together.step(batch_of(count)), alone.step(batch_of(count)))
        assert_close(together.weights(), alone.weights())
        assert_close(together.run(batch), alone.run(batch))
        for count in (7, 2):
            assert_close(together.evaluate(batch_of(count)), alone.evaluate(batch_of(count)))

        # A checkpoint goes from many ranks to one process, and from there back.
        path = Path(folder) / f"{number}.safetensors"
        together.save_checkpoint(path)
        resumed = [whaam.Trainer(model, distributed=own, **options) for own in (False, mode)]
        alone.step(batch)
        for trainer in resumed:
            trainer.load_checkpoint(path)
            trainer.step(batch)
            assert_close(trainer.weights(), alone.weights())
        resumed[1].export(path.with_suffix(".onnx"))
        alone.export(own := path.with_suffix(f".{together.rank}.onnx"))
        assert_close(
            *(stored_weights(onnx.load(file)) for file in (path.with_suffix(".onnx"), own))
        )


def fill_buckets(mode):
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.1), "threads": 1}
    alone, together = (whaam.Trainer(wide(), distributed=own, **options) for own in (False, mode))
    for count in (5, 3):
        assert_close(together.step(points(count)), alone.step(points(count)))
    assert_close(together.weights(), alone.weights())


def survive_divergence(mode):
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.1)}
    alone, together = (whaam.Trainer(linear(), distributed=own, **options) for own in (False, mode))
    batch = points(6)
    batch["x"][5] = np.nan
    with pytest.raises(whaam.Error, match="NaN or infinite"):
        together.step(batch)
    assert_close(together.step(points(6)), alone.step(points(6)))
    assert_close(together.weights(), alone.weights())


def share_statistics(mode, folder):
    """The running mean is linear in the batch, so it does not depend on the ranks."""
    body = "h = BatchNormalization(x, scale, bias, mean, variance)  y = MatMul(h, w)"
    weights = {
        name: 1 + normal(4, seed=at) / 8
        for at, name in enumerate(["scale", "bias", "mean", "variance"])
    }
    model = make_model(
        f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", w=normal(4, 3), **weights
    )
    options = {"loss": whaam.CrossEntropy("y"), "batch_norm": "update"}
    with pytest.warns(UserWarning, match="BatchNorm sees only a part"):
        trainers = [whaam.Trainer(model, distributed=own, **options) for own in (False, mode)]
    means = []
    for trainer in trainers:
        trainer.step(points(50))
        path = Path(folder) / f"{len(means)}-{0 if means else os.getpid()}.onnx"
        trainer.export(path)
        means.append(stored_weights(onnx.load(path))["mean"])
    np.testing.assert_allclose(*means, rtol=1e-5)
    assert not np.allclose(means[0], weights["mean"])


def everything(mode, folder):
    warnings.simplefilter("error")
    train_as_one(mode, folder)
    fill_buckets(mode)
    survive_divergence(mode)
    share_statistics(mode, folder)


def perceptron(stages=None):
    body = " ".join(f"h{at} = MatMul(x{at}, w{at})  x{at + 1} = Relu(h{at})" for at in range(8))
    weights = {f"w{at}": normal(64, 64, seed=at) for at in range(8)}
    model = make_model(f"(float[n, 64] x0) => (float[n, 64] x8) {{ {body} }}", **weights)
    for node, stage in zip(model.graph.node[::2], stages or [], strict=False):
        node.attribute.append(onnx.helper.make_attribute("__pipeline_stage", stage))
    return model


def hold_shares():
    """In units of one layer's weights, on four ranks."""

    def held(mode, stages=None):
        trainer = whaam.Trainer(perceptron(stages), loss="x8", distributed=mode)
        return trainer.plan({"x0": normal(8, 64)})["state_bytes"] // (64 * 64 * 4), trainer.rank

    assert [held(mode)[0] for mode in (True, "sharded", "pipeline")] == [24, 8 + 16 // 4, 2 * 4]
    layers, rank = held("pipeline", [0, 2, 2, 2, 2, 2, 5, 9])
    assert layers == [1, 5, 1, 1][rank] * 4


def reduce_in_the_model():
    """On two ranks, each of which has two of the four rows."""
    body = """h = MatMul(x, w)  total = ai.graphcore.ReplicatedAllReduce(h)
        half = ai.graphcore.ReplicatedReduceScatter(h)  t = ReduceSumSquare<keepdims=0>(total)
        s = ReduceSumSquare<keepdims=0>(half)  y = Add(t, s)"""
    x, w = normal(4, 4), normal(4, 3)
    model = make_model(f"(float[n, 4] x) => (float y) {{ {body} }}", w=w)
    model.opset_import.append(onnx.helper.make_opsetid("ai.graphcore", 1))
    trainer = whaam.Trainer(model, loss="y", optimizer=whaam.SGD(lr=0.01), distributed=True)
    # The loss is the mean of the ranks', each of which has all of the total and half of it again.
    both = x[:2] + x[2:]
    assert_close(trainer.step({"x": x}), {"loss": 1.5 * np.sum((both @ w) ** 2)})
    assert_close(trainer.weights(), {"w": w - 0.01 * 3 * both.T @ both @ w})


def beside_mpi4py(first):
    def trainer():
        return whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), distributed=True)

    early = trainer() if first == "whaam" else None
    from mpi4py import MPI

    own = early or trainer()
    assert own.rank == MPI.COMM_WORLD.rank
    assert len(set(MPI.COMM_WORLD.allgather(own.step(points(5))["loss"]))) == 1


def misbehave(how):
    """Rank 1 does."""
    is_odd = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1"
    does = {how: is_odd}.get
    model = linear(head="Tanh" if does("model") else "Identity")
    trainer = whaam.Trainer(
        model, loss=whaam.CrossEntropy("y"), seed=int(does("seed", 0)), distributed=True
    )
    batch = points(7 if does("data") or does("batch") else 6)
    if how == "label":
        batch["labels"][-1] = 7
    if does("raise"):
        raise RuntimeError("a bug of the user's")
    if does("call"):
        trainer.evaluate(batch)
    trainer.fit(batch) if how == "data" else trainer.step(batch)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
