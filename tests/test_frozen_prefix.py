"""`fit` computes a model's frozen start once for each example, and only where that is right."""

import numpy as np
import pytest
import whaam
from helpers import make_model, normal
from PIL import Image

EXAMPLES = 22

# What may stand between the frozen layers and the head. All but the first let an example's
# features change from one epoch to the next.
MIDDLES = {
    "nothing": "f = Identity(flat)",
    "mean of the batch": "m = ReduceMean(flat, first) f = Sub(flat, m)",
    "size of the batch": "s = Shape<end = 1>(x) c = Cast<to = 1>(s) f = Div(flat, c)",
    "place in the batch": "s = Shape<end = 1>(x) l = Squeeze(s) r = Range(zero, l, one)"
    " c = Cast<to = 1>(r) u = Unsqueeze(c, second) f = Add(flat, u)",
    "dropout": "f = Dropout(flat, half, yes)",
}


def network(middle="nothing"):
    return make_model(
        f"""(float[n, 3, 8, 8] x) => (float[n, 3] y)
        <int64[1] first = {{0}}, int64[1] second = {{1}}, int64 zero = {{0}}, int64 one = {{1}},
         float half = {{0.5}}, bool yes = {{1}}> {{
            a = Conv(x, w1) b = Relu(a) d = Conv(b, w2) e = GlobalAveragePool(d) flat = Flatten(e)
            {MIDDLES[middle]} y = MatMul(f, head)
        }}""",
        w1=normal(64, 3, 3, 3) / 5,
        w2=normal(16, 64, 3, 3) / 24,
        head=normal(16, 3),
    )


def arrays(count=EXAMPLES):
    return {"x": normal(count, 3, 8, 8), "labels": np.arange(count) % 3}


def trainer(model, keeps=True, **options):
    loss = whaam.CrossEntropy("y")
    passes = {"frozen-prefix": keeps}
    return whaam.Trainer(model, loss=loss, train=["head"], passes=passes, **options)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("middle", MIDDLES)
def test_training_is_the_same_as_without_it(middle, accumulate):
    def fit(keeps):
        fitted = trainer(network(middle), keeps, accumulate=accumulate)
        history = fitted.fit(arrays(), epochs=3, batch_size=8, validation=arrays(5))
        return history, fitted.weights()["head"]

    history, head = fit(keeps=True)
    expected_history, expected_head = fit(keeps=False)
    np.testing.assert_allclose(head, expected_head, atol=1e-5)
    for epoch, expected in zip(history, expected_history, strict=True):
        assert epoch == pytest.approx(expected, rel=1e-5)


def pictures(folder):
    rng = np.random.default_rng(0)
    for index in range(6):
        (folder / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "abc"[index % 3] / f"{index}.png")
    (folder / "preprocessor_config.json").write_text('{"do_resize": false, "do_normalize": false}')
    return folder


@pytest.mark.parametrize("flip", [False, True])
def test_pictures_are_seen_anew_only_if_they_are_augmented(flip, tmp_path):
    data = whaam.Data(pictures(tmp_path), preprocess=tmp_path, flip=flip)
    heads = []
    for keeps in (True, False):
        fitted = trainer(network(), keeps)
        fitted.fit(data, epochs=4, batch_size=4)
        heads.append(fitted.weights()["head"])
    np.testing.assert_allclose(*heads, atol=1e-5)


def test_later_epochs_do_not_read_the_inputs(tmp_path):
    def remove_pictures(progress):
        if progress["step"] == 2:
            for picture in tmp_path.rglob("*.png"):
                picture.unlink()

    data = whaam.Data(pictures(tmp_path), preprocess=tmp_path)
    assert len(trainer(network()).fit(data, epochs=3, batch_size=4, callback=remove_pictures)) == 3


def test_a_resumed_run_gets_the_same_bits(tmp_path):
    class Stop(Exception):
        pass

    def stop_in_the_second_epoch(progress):
        if progress["step"] == 4:
            raise Stop

    options = {"epochs": 4, "batch_size": 10}
    whole = trainer(network())
    whole.fit(arrays(), **options)

    stopped = trainer(network())
    with pytest.raises(Stop):
        stopped.fit(arrays(), callback=stop_in_the_second_epoch, **options)
    stopped.save_checkpoint(tmp_path / "run.safetensors")
    resumed = trainer(network())
    resumed.load_checkpoint(tmp_path / "run.safetensors")
    resumed.fit(arrays(), **options)
    np.testing.assert_array_equal(resumed.weights()["head"], whole.weights()["head"])
