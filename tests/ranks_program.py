"""What each rank does in test_distributed.py: ``python ranks_program.py FUNCTION ARGUMENT...``.

Most functions compare a trainer that works ``together`` with the other ranks with one that works
``alone``. A failed assertion ends the job. The models and batches come first.
"""

import json
import os
import re
import sys
import warnings
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal, stored_weights, write_table
from PIL import Image
from sequence_data import RATE, write_wav

WORDS = 61
WIDTH = 8
LENGTH = 5


def decoder_layer(i):
    """The nodes from ``x{i}`` to ``x{i + 1}``: causal attention, an activation and a residual."""
    return f"""
        normed{i} = LayerNormalization(x{i}, g{i})
        queries{i} = MatMul(normed{i}, wq{i})
        keys{i} = Transpose<perm=[0, 2, 1]>(normed{i})
        scores{i} = MatMul(queries{i}, keys{i})
        masked{i} = Where(is_future, low, scores{i})
        attention{i} = Softmax(masked{i})
        thinned{i} = Dropout(attention{i}, ratio, on)
        mixed{i} = MatMul(thinned{i}, normed{i})
        projected{i} = MatMul(mixed{i}, wo{i})
        activated{i} = Gelu(projected{i})
        dropped{i} = Dropout(activated{i}, ratio, on)
        x{i + 1} = Add(x{i}, dropped{i})
    """


def transformer(layers=3):
    """A decoder with dropout, whose embedding is also its last layer."""
    body = """
        word = Gather(words, input_ids)
        length_list = Shape<start=1>(input_ids)
        length = Squeeze(length_list)
        positions = Range(zero, length, step)
        place = Gather(places, positions)
        x0 = Add(word, place)
        query_positions = Unsqueeze(positions, one)
        is_future = Greater(positions, query_positions)
    """
    weights = {"words": normal(WORDS, WIDTH), "places": normal(LENGTH, WIDTH)}
    for layer in range(layers):
        body += decoder_layer(layer)
        projections = normal(2, WIDTH, WIDTH, seed=layer) / 3
        weights[f"g{layer}"] = 1 + normal(WIDTH, seed=layer) / 8
        weights[f"wq{layer}"] = projections[0]
        weights[f"wo{layer}"] = projections[1]
    body += f"""
        unembedding = Transpose(words)
        logits = MatMul(x{layers}, unembedding)
    """
    constants = {"zero": 0, "step": 1, "one": [1], "on": True}
    constants |= {"low": np.float32(-1e9), "ratio": np.float32(0.2)}
    graph = f"(int64[b, t] input_ids) => (float[b, t, {WORDS}] logits) {{ {body} }}"
    return make_model(graph, **weights, **constants)


def looked_up():
    """A table that only gathers read, so that its gradient is rows."""
    body = "e = Gather(words, input_ids)  h = Tanh(e)  logits = MatMul(h, out)"
    graph = f"(int64[b, t] input_ids) => (float[b, t, {WORDS}] logits) {{ {body} }}"
    return make_model(graph, words=normal(WORDS, WIDTH), out=normal(WIDTH, WORDS))


def classifier(body, **weights):
    """A model from the four features ``x`` to the three logits ``y``."""
    return make_model(f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", **weights)


def branching():
    """Control flow, and a shape that depends on data, in the middle of the model."""
    body = """
        h = MatMul(x, a)
        top = ReduceMax<keepdims=0>(a)
        is_high = Greater(top, zero)
        k = If(is_high) <
            then_branch = t () => (p) { p = Tanh(h) },
            else_branch = e () => (q) { q = Neg(h) }
        >
        l = MatMul(k, b)
        kept = Compress<axis=1>(l, chosen)
        y = MatMul(kept, c)
    """
    weights = {"a": normal(4, 6), "b": normal(6, 6), "c": normal(4, 3)}
    return classifier(body, **weights, zero=np.float32(0), chosen=np.arange(6) % 3 > 0)


def wide():
    """Gradients that fill several buckets, and a weight whose shards are larger than a bucket."""
    body = "p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) s = MatMul(r, d) y = MatMul(s, e)"
    widths = [4, 1801, 1801, 601, 1801, 3]
    weights = {}
    for name, (rows, columns) in zip("abcde", pairwise(widths), strict=True):
        weights[name] = normal(rows, columns) / rows**0.5
    return classifier(body, **weights)


def perceptron(stages=()):
    """Eight layers of 64 x 64 weights. ``stages`` gives each its pipeline stage."""
    body = " ".join(f"h{i} = MatMul(x{i}, w{i})  x{i + 1} = Relu(h{i})" for i in range(8))
    weights = {f"w{i}": normal(64, 64, seed=i) for i in range(8)}
    model = make_model(f"(float[n, 64] x0) => (float[n, 64] x8) {{ {body} }}", **weights)
    matmuls = model.graph.node[::2]
    for matmul, stage in zip(matmuls, stages, strict=False):
        matmul.attribute.append(onnx.helper.make_attribute("__pipeline_stage", stage))
    return model


def sentences(count):
    """A batch for a language model. Of several sentences, the first has no label that counts."""
    tokens = np.random.default_rng(count).integers(0, WORDS, (count, LENGTH))
    labels = np.where(tokens % 4 == 0, -100, tokens)
    labels[0] = -100 if count > 1 else tokens[0]
    return {"input_ids": tokens, "labels": labels}


def points(count):
    """A batch for a classifier."""
    return {"x": normal(count, 4), "labels": np.arange(count) % 3}


def unlabelled_points(count):
    return {"x": normal(count, 4)}


def cases():
    """Each is a model, what makes a batch of some size for it, and the trainer's options."""
    next_token = {"loss": whaam.NextToken("logits")}
    cross_entropy = {"loss": whaam.CrossEntropy("y")}
    adamw = {"optimizer": whaam.AdamW(lr=0.01, eps=1e-4)}
    lamb = {"optimizer": whaam.Lamb(lr=0.01, eps=1e-4), "clip_norm": 0.1, "accumulate": 2}
    momentum = {"optimizer": whaam.SGD(lr=0.1, momentum=0.9)}
    lora = {"lora": whaam.LoRA(rank=2), "recompute": True}
    yield transformer(), sentences, next_token | adamw
    yield transformer(), sentences, next_token | lamb
    yield transformer(), sentences, next_token | momentum | lora
    yield looked_up(), sentences, next_token | momentum
    yield linear(), points, cross_entropy | momentum | {"device": "reference", "clip_norm": 0.1}
    yield branching(), points, cross_entropy | momentum
    yield linear(), unlabelled_points, {"loss": "y"} | momentum


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-3, atol=2e-5, err_msg=name)


def exported_weights(trainer, path):
    trainer.export(path)
    return stored_weights(onnx.load(path))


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

        # A checkpoint of many ranks resumes in one process, and on many ranks.
        checkpoint = folder / f"{number}.safetensors"
        together.save_checkpoint(checkpoint)
        resumed_alone = whaam.Trainer(model, distributed=False, **options)
        resumed_together = whaam.Trainer(model, distributed=mode, **options)
        alone.step(batch)
        for resumed in (resumed_alone, resumed_together):
            resumed.load_checkpoint(checkpoint)
            resumed.step(batch)
            assert_close(resumed.weights(), alone.weights())

        # The ranks write one file together. Alone, each needs a file of its own.
        found = exported_weights(resumed_together, folder / f"{number}.onnx")
        expected = exported_weights(alone, folder / f"{number}.{together.rank}.onnx")
        assert_close(found, expected)


def fill_buckets(mode):
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.1), "threads": 1}
    alone = whaam.Trainer(wide(), distributed=False, **options)
    together = whaam.Trainer(wide(), distributed=mode, **options)
    for count in (5, 3):
        assert_close(together.step(points(count)), alone.step(points(count)))
    assert_close(together.weights(), alone.weights())


def survive_divergence(mode):
    """A NaN in one rank's share fails the step on all ranks, and changes no weight."""
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.1)}
    alone = whaam.Trainer(linear(), distributed=False, **options)
    together = whaam.Trainer(linear(), distributed=mode, **options)
    batch = points(6)
    batch["x"][5] = np.nan
    with pytest.raises(whaam.Error, match="NaN or infinite"):
        together.step(batch)
    assert_close(together.step(points(6)), alone.step(points(6)))
    assert_close(together.weights(), alone.weights())


def keep_good_files(mode, folder):
    """All ranks refuse to save a NaN, which perhaps only one holds, and can then go on."""
    trainer = whaam.Trainer(perceptron(), loss="x8", distributed=mode)
    path = folder / "good"
    trainer.save_checkpoint(path)
    trainer.set_weights({"w7": normal(64, 64) * np.nan})
    for save in (trainer.save_checkpoint, trainer.export):
        with pytest.raises(whaam.Error, match="'w7' has turned NaN"):
            save(path)
    trainer.load_checkpoint(path)
    assert np.isfinite(trainer.weights()["w7"]).all()


def name_a_working_limit(mode):
    """The ranks' shares differ in size, and so do their needs."""

    def fit(model, limit):
        options = {"accumulate": 2, "clip_norm": 1, "memory_limit": limit, "distributed": mode}
        trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y"), **options)
        trainer.fit(points(11), epochs=1, batch_size=7, validation=points(5))

    for model in (linear(), branching()):
        with pytest.raises(whaam.Error, match="smallest limit") as refusal:
            fit(model, 1)
        fit(model, int(re.search(r"would work is (\d+)", str(refusal.value))[1]))


def normalizing():
    """Three BatchNorms: two side by side on pictures of 2 x 2, and a later one on vectors."""
    body = """
        picture = Reshape(x, square)
        c = Conv(picture, filters)
        left = BatchNormalization(c, scale0, bias0, mean0, variance0)
        squares = Mul(c, c)
        right = BatchNormalization(squares, scale1, bias1, mean1, variance1)
        both = Mul(left, right)
        flat = Flatten(both)
        h = MatMul(flat, a)
        normed = BatchNormalization(h, scale2, bias2, mean2, variance2)
        active = Tanh(normed)
        y = MatMul(active, b)
    """
    weights = {"filters": normal(4, 1, 1, 1), "a": normal(16, 4) / 4, "b": normal(4, 3)}
    for layer in range(3):
        values = 1 + normal(4, 4, seed=layer) / 8
        for name, value in zip(["scale", "bias", "mean", "variance"], values, strict=True):
            weights[f"{name}{layer}"] = value
    return classifier(body, **weights, square=[-1, 1, 2, 2])


def share_statistics(mode, folder):
    """BatchNorm in training mode, on shares that are even, uneven and empty."""
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.05), "threads": 1}
    options["batch_norm"] = "update"
    alone = whaam.Trainer(normalizing(), distributed=False, **options)
    expects = pytest.warns(UserWarning, match="take turns") if mode == "pipeline" else nullcontext()
    with expects:
        # The ranks must meet in the same sums, whatever each of them recomputes.
        recompute = os.environ["PMI_RANK"] == "1"
        together = whaam.Trainer(normalizing(), distributed=mode, recompute=recompute, **options)

    assert together.plan(points(2))["state_bytes"] > 0
    assert_close(together.gradients(points(7)), alone.gradients(points(7)))
    for count in (48, 7, 2, 1, 5):
        assert_close(together.step(points(count)), alone.step(points(count)))
    assert_close(together.evaluate(points(7)), alone.evaluate(points(7)))

    expected = exported_weights(alone, folder / f"alone.{together.rank}.onnx")
    assert_close(exported_weights(together, folder / "together.onnx"), expected)
    assert not np.allclose(expected["variance2"], stored_weights(normalizing())["variance2"])


def everything(mode, folder):
    warnings.simplefilter("error")
    train_as_one(mode, Path(folder))
    fill_buckets(mode)
    survive_divergence(mode)
    keep_good_files(mode, Path(folder))
    if mode != "pipeline":
        name_a_working_limit(mode)
    share_statistics(mode, Path(folder))


def hold_shares():
    """The state on each of four ranks, in units of one layer's weights."""

    def make_trainer(mode, stages=()):
        return whaam.Trainer(perceptron(stages), loss="x8", distributed=mode)

    def units_held(trainer):
        return trainer.plan({"x0": normal(8, 64)})["state_bytes"] // (64 * 64 * 4)

    # Each of the eight layers has its weights and Adam's two moments.
    assert units_held(make_trainer(True)) == 24
    assert units_held(make_trainer("sharded")) == 8 + 16 // 4
    # A pipeline also accumulates the gradient of each of its layers.
    assert units_held(make_trainer("pipeline")) == 2 * 4

    trainer = make_trainer("pipeline", stages=[0, 2, 2, 2, 2, 2, 5, 9])
    layers_by_rank = [1, 5, 1, 1]
    assert units_held(trainer) == layers_by_rank[trainer.rank] * 4


def keep_activations():
    """The first of two stages computes its forward pass once, unless it is to save memory."""
    batch = {"x0": normal(4096, 64) / 8**4}
    options = {"loss": "x8", "optimizer": whaam.SGD(lr=1e-3), "threads": 1}
    model = perceptron(stages=[0, 0, 0, 0, 1])

    def train(**memory):
        alone = whaam.Trainer(model, **options)
        together = whaam.Trainer(model, distributed="pipeline", **options, **memory)
        plan = together.plan(batch)
        assert_close(together.step(batch), alone.step(batch))
        assert_close(together.gradients(batch), alone.gradients(batch))
        return plan, any("Receive" in kernel["name"] for kernel in plan["kernels"])

    plan, pauses = train()
    is_first_stage = os.environ["PMI_RANK"] == "0"
    assert pauses == is_first_stage

    # The last stage has no limit. The first has room for all its micro-batches, and then for half.
    for share, keeps in [(1, True), (0.5, False)]:
        limit = plan["state_bytes"] + int(plan["workspace_bytes"] * share)
        limited, pauses = train(memory_limit=limit if is_first_stage else None)
        assert pauses == (keeps and is_first_stage)
        assert limited["state_bytes"] + limited["workspace_bytes"] <= limit or not is_first_stage
    assert not train(recompute=True)[1]


def balance_stages():
    """A large table costs no arithmetic, and so moves the cut only where memory is to be saved."""
    body = "x0 = Gather(words, ids) "
    body += " ".join(f"h{i} = MatMul(x{i}, w{i})  x{i + 1} = Relu(h{i})" for i in range(8))
    weights = {f"w{i}": normal(64, 64, seed=i) for i in range(8)}
    graph = f"(int64[n] ids) => (float[n, 64] x8) {{ {body} }}"
    model = make_model(graph, words=normal(16 * 64, 64), **weights)

    def matmuls_held(**memory):
        trainer = whaam.Trainer(model, loss="x8", distributed="pipeline", **memory)
        units = trainer.plan({"ids": np.arange(8)})["state_bytes"] // (4 * 64 * 64 * 4)
        return trainer.rank, units - (16 if trainer.rank == 0 else 0)

    assert matmuls_held() in [(0, 4), (1, 4)]
    assert matmuls_held(memory_limit="1GB") in [(0, 2), (1, 6)]


def write_pictures(folder, count):
    """Returns the files, a model for them, and the options that read them."""
    files = [folder / f"{number}.png" for number in range(count)]
    for number, file in enumerate(files):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (12, 12, 3), np.uint8)).save(
            file
        )
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps({"image_processor_type": "ViTImageProcessor", "size": 8}))
    reading = {"preprocess": settings, "flip": True, "crop": True}
    body = "flat = Flatten(x)  h = MatMul(flat, a)  t = Tanh(h)  y = MatMul(t, b)"
    graph = f"(float[n, 3, 8, 8] x) => (float[n, 2] y) {{ {body} }}"
    return (
        files,
        make_model(graph, a=normal(192, 4) / 9, b=normal(4, 2)),
        reading,
    )


def write_sounds(folder, count):
    """Like ``write_pictures``. The model hears the padding, which the longest clip decides."""
    files = [folder / f"{number}.wav" for number in range(count)]
    for number, file in enumerate(files):
        write_wav(file, normal(500 + 50 * number, seed=number) / 8)
    settings = folder / "preprocessor_config.json"
    settings.write_text(
        json.dumps({"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": RATE})
    )
    body = "s = Mul(x, a)  t = Tanh(s)  u = Mul(t, t)  m = ReduceMean(u, last)  y = MatMul(m, b)"
    graph = f"(float[n, samples] x) => (float[n, 2] y) {{ {body} }}"
    return files, make_model(graph, a=normal(1), b=normal(1, 2), last=[1]), {"preprocess": settings}


def train_without_others_files(mode, write, folder):
    """Each rank has a copy of the data, and after one step deletes what it should not need."""
    files, model, reading = write(folder, 5)
    labels = [number % 2 for number in range(len(files))]
    header = ["image" if files[0].suffix == ".png" else "audio", "label"]
    table = write_table(folder / "table.csv", header, [file.name for file in files], labels)
    data = whaam.Data(table, **reading)
    options = {"loss": whaam.CrossEntropy("y"), "optimizer": whaam.SGD(lr=0.1), "threads": 1}
    run = {"epochs": 3, "batch_size": 4, "shuffle": False}
    alone = whaam.Trainer(model, **options)
    expected = alone.fit(data, **run)

    together = whaam.Trainer(model, distributed=mode, **options)
    # The last batch has one example, which stands in for the empty shares too.
    needed = [[0, 4], [1, 4], [2, 3, 4]] if mode == "data" else [range(5), [], []]

    def delete_others(progress):
        for number, file in enumerate(files):
            if number not in needed[together.rank]:
                file.unlink(missing_ok=True)

    for found, epoch in zip(
        together.fit(data, callback=delete_others, **run), expected, strict=True
    ):
        assert_close(found, epoch)
    assert_close(together.weights(), alone.weights())

    # A file that one rank misses stops all, with its name.
    def delete_first(progress):
        if together.rank == 0:
            files[0].unlink(missing_ok=True)

    write(folder, 5)
    with pytest.raises(whaam.Error, match=files[0].name):
        together.fit(data, callback=delete_first, **run)


def decode_shares(folder):
    for mode in ("data", "pipeline"):
        for write in (write_pictures, write_sounds):
            copy = Path(folder, f"{mode}.{write.__name__}.{os.environ['PMI_RANK']}")
            copy.mkdir()
            train_without_others_files(mode, write, copy)

    # The last stage reads no token, but its labels are made from them.
    tokens = {"input_ids": sentences(9)["input_ids"]}
    options = {"loss": whaam.NextToken("logits"), "optimizer": whaam.SGD(lr=0.1)}
    [expected] = whaam.Trainer(transformer(), **options).fit(tokens, epochs=1)
    [found] = whaam.Trainer(transformer(), distributed="pipeline", **options).fit(tokens, epochs=1)
    assert_close(found, expected)


def reduce_in_the_model():
    """On two ranks, each of which has two of the four rows."""
    body = """
        h = MatMul(x, w)
        total = ai.graphcore.ReplicatedAllReduce(h)
        half = ai.graphcore.ReplicatedReduceScatter(h)
        total_squares = ReduceSumSquare<keepdims=0>(total)
        half_squares = ReduceSumSquare<keepdims=0>(half)
        y = Add(total_squares, half_squares)
    """
    x = normal(4, 4)
    w = normal(4, 3)
    model = make_model(f"(float[n, 4] x) => (float y) {{ {body} }}", w=w)
    model.opset_import.append(onnx.helper.make_opsetid("ai.graphcore", 1))
    trainer = whaam.Trainer(model, loss="y", optimizer=whaam.SGD(lr=0.01), distributed=True)
    # The loss is the mean of the ranks', each of which has all of the total and half of it again.
    both = x[:2] + x[2:]
    assert_close(trainer.step({"x": x}), {"loss": 1.5 * np.sum((both @ w) ** 2)})
    assert_close(trainer.weights(), {"w": w - 0.01 * 3 * both.T @ both @ w})


def beside_mpi4py(starts_mpi):
    """Either library may start MPI: whaam with its first trainer, or mpi4py when it is imported."""

    def make_trainer():
        return whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), distributed=True)

    if starts_mpi == "whaam":
        trainer = make_trainer()
        from mpi4py import MPI
    else:
        from mpi4py import MPI

        trainer = make_trainer()

    assert trainer.rank == MPI.COMM_WORLD.rank
    losses = MPI.COMM_WORLD.allgather(trainer.step(points(5))["loss"])
    assert len(set(losses)) == 1


def misbehave(fault):
    """Rank 1 of two commits the fault."""
    # The fault may lie in the trainer's arguments, so the rank is asked of the launcher.
    rank = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK"))
    fault_here = fault if rank == "1" else None

    model = linear(head="Tanh" if fault_here == "model" else "Identity")
    seed = 1 if fault_here == "seed" else 0
    trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y"), seed=seed, distributed=True)
    batch = points(7 if fault_here in ("data", "batch") else 6)
    # All ranks get the same batch, whose last row is in the share of rank 1.
    if fault == "label":
        batch["labels"][-1] = 7
    if fault_here == "raise":
        raise RuntimeError("a bug of the user's")
    if fault_here == "call":
        trainer.evaluate(batch)

    if fault == "data":
        trainer.fit(batch)
    else:
        trainer.step(batch)


if __name__ == "__main__":
    function, *arguments = sys.argv[1:]
    globals()[function](*arguments)
