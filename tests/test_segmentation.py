"""Segmentation and image-to-image, against ONNX Runtime, Pillow and scikit-learn."""

import json

import numpy as np
import onnx
import pytest
import whaam
from helpers import MPICH, call, make_model, normal, result, run_in_onnxruntime, write_table
from PIL import Image
from resuming import assert_resumes_to_the_same_bits
from scipy.special import log_softmax, softmax
from sklearn.metrics import accuracy_score, jaccard_score
from test_distributed import assert_same_result, finish, start_command

HEIGHT = 16
WIDTH = 24
COUNT = 6
FIRST = f"float[1, 3, {HEIGHT}, {WIDTH}] x"


def blocks(seed, classes=3):
    """A mask of blocks, and a picture whose colours tell their classes."""
    mask = (
        np.random.default_rng(seed).integers(0, classes, (4, 4), np.uint8).repeat(4, 0).repeat(6, 1)
    )
    colours = np.array([[220, 30, 30], [30, 220, 30], [30, 30, 220], [220, 220, 30]])
    noise = np.random.default_rng(seed).integers(-20, 20, (HEIGHT, WIDTH, 3))
    return (colours[mask] + noise).astype(np.uint8), mask


def write_pairs(folder, partners, pairs):
    for name in ["images", partners]:
        (folder / name).mkdir(parents=True)
    for number, (picture, partner) in enumerate(pairs):
        Image.fromarray(picture).save(folder / "images" / f"{number}.png")
        Image.fromarray(partner).save(folder / partners / f"{number}.png")
    return folder


def segmenter(body="y = Conv(x, w, b)", shape=f"1, 3, {HEIGHT}, {WIDTH}", classes=3, inputs=FIRST):
    return make_model(
        f"({inputs}) => (float[{shape}] y) {{ {body} }}",
        w=normal(classes, 3, 1, 1),
        b=normal(classes),
    )


def outputs(model, pictures):
    feeds = [{"x": picture.transpose(2, 0, 1)[None] / np.float32(255)} for picture in pictures]
    return np.concatenate([run_in_onnxruntime(model, feed)["y"] for feed in feeds])


def expected_scores(logits, masks):
    """For logits with the classes on axis 1."""
    counted = masks != 255
    rows = np.moveaxis(logits, 1, -1)[counted]
    labels = masks[counted]
    return {
        "loss": -log_softmax(rows, 1)[np.arange(len(labels)), labels].mean(),
        "accuracy": accuracy_score(labels, rows.argmax(1)),
        "iou": jaccard_score(labels, rows.argmax(1), average="macro"),
    }


@pytest.fixture
def pairs():
    pairs = [blocks(seed) for seed in range(COUNT)]
    pairs[0][1][:5] = 255
    return pairs


@pytest.fixture
def data(pairs, tmp_path):
    return write_pairs(tmp_path / "data", "masks", pairs)


LAST = f"float[n, {HEIGHT}, {WIDTH}, 3] x"
CHANNELS_LAST = (
    "t = Transpose<perm = [0, 3, 1, 2]>(x) z = Conv(t, w, b) y = Transpose<perm = [0, 2, 3, 1]>(z)"
)


@pytest.mark.parametrize(
    "model",
    [
        segmenter(),
        segmenter("z = Conv(x, w, b) y = Softmax<axis = 1>(z)"),
        segmenter(CHANNELS_LAST, f"n, {HEIGHT}, {WIDTH}, 3", inputs=LAST),
        segmenter(shape="n, 3, h, w", inputs="float[n, 3, h, w] x"),
    ],
    ids=["logits", "softmax", "channels last", "any size"],
)
def test_the_scores_and_the_masks_are_right(model, pairs, data, tmp_path):
    pictures, masks = map(np.stack, zip(*pairs, strict=True))
    logits = outputs(segmenter(), pictures)
    assert whaam.evaluate(model, data) == pytest.approx(expected_scores(logits, masks), rel=1e-5)

    found = whaam.predict(model, data, task="segmentation", out=tmp_path / "found")
    for number, expected in enumerate(logits.argmax(1)):
        np.testing.assert_array_equal(found[number]["mask"], expected)
        np.testing.assert_array_equal(Image.open(tmp_path / "found" / f"{number}.png"), expected)


def test_a_smaller_output_is_interpolated(pairs, data):
    pictures, masks = map(np.stack, zip(*pairs, strict=True))
    strided = "Conv<strides = [4, 4]>(x, w, b)"
    enlarged = f"z = {strided} s = Constant<value_floats = [1., 1., 4., 4.]>() "
    enlarged += 'y = Resize<mode = "linear">(z, , s)'
    logits = outputs(segmenter(enlarged), pictures)
    model = segmenter(f"y = {strided}", "1, 3, 4, 6")
    assert whaam.evaluate(model, data) == pytest.approx(expected_scores(logits, masks), rel=1e-5)
    found = [row["mask"] for row in whaam.predict(model, data, task="segmentation")]
    np.testing.assert_array_equal(found, logits.argmax(1))


def test_the_dice_loss_is_right_and_is_recorded(pairs, data, tmp_path):
    pictures, masks = map(np.stack, zip(*pairs, strict=True))
    predicted = softmax(outputs(segmenter(), pictures), 1) * (masks != 255)[:, None]
    expected = masks[:, None] == np.arange(3)[:, None, None]
    overlaps = (2 * (predicted * expected).sum((2, 3)) + 1) / (
        (predicted + expected).sum((2, 3)) + 1
    )
    assert whaam.evaluate(segmenter(), data, loss="dice")["loss"] == pytest.approx(
        1 - overlaps.mean(), rel=1e-5
    )

    trained = whaam.train(
        segmenter(), data, out=tmp_path / "out.onnx", loss="dice", lr=0.5, epochs=40
    )
    assert trained["iou"] > 0.99
    assert whaam.evaluate(tmp_path / "out.onnx", data)["loss"] == pytest.approx(trained["loss"])


def save_with_palette(mask, path, **options):
    picture = Image.fromarray(mask)
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    picture.save(path.with_suffix(".png"), **options)


@pytest.mark.parametrize(
    "save",
    [
        save_with_palette,
        lambda mask, path: save_with_palette(mask, path, bits=2, transparency=0),
        lambda mask, path: Image.fromarray(mask.astype(np.uint16)).save(path.with_suffix(".png")),
        lambda mask, path: Image.fromarray(mask).convert("RGB").save(path.with_suffix(".bmp")),
        lambda mask, path: Image.fromarray(mask).save(path.with_suffix(".tif")),
    ],
    ids=["palette", "two bits", "sixteen bits", "greys as colours", "tiff"],
)
def test_a_mask_reads_the_same_in_each_form(save, pairs, data):
    expected = whaam.evaluate(segmenter(), data)
    (data / "masks" / "2.png").unlink()
    save(pairs[2][1], data / "masks" / "2")
    assert whaam.evaluate(segmenter(), data) == expected


def test_tables_name_or_hold_the_pictures(pairs, data):
    expected = whaam.evaluate(segmenter(), data)
    paths = [
        [f"{folder}/{number}.png" for number in range(COUNT)] for folder in ["masks", "images"]
    ]
    assert (
        whaam.evaluate(segmenter(), write_table(data / "a.csv", ["mask", "image"], *paths))
        == expected
    )
    renamed = write_table(data / "b.csv", ["truth", "photo"], *paths)
    assert whaam.evaluate(segmenter(), renamed, task="segmentation", label="truth") == expected
    held = [
        {"image": Image.fromarray(picture), "mask": Image.fromarray(mask)}
        for picture, mask in pairs
    ]
    assert whaam.evaluate(segmenter(), held) == expected

    with pytest.raises(whaam.Error, match="the pictures of the column 'mask' are there"):
        whaam.predict(segmenter(), data / "a.csv", task="segmentation", out=data / "masks")


def test_masks_that_count_from_one_follow_the_preprocessing(pairs, data, tmp_path):
    shifted = write_pairs(
        tmp_path / "shifted", "masks", [(picture, mask + np.uint8(1)) for picture, mask in pairs]
    )
    settings = {"do_resize": False, "do_normalize": False, "do_reduce_labels": True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert whaam.evaluate(segmenter(), shifted, preprocess=tmp_path) == whaam.evaluate(
        segmenter(), data
    )


def test_black_and_white_masks_train_a_single_sigmoid(tmp_path):
    pairs = [blocks(seed, classes=2) for seed in range(COUNT)]
    data = write_pairs(
        tmp_path / "data", "masks", [(picture, 255 * mask) for picture, mask in pairs]
    )
    model = segmenter("z = Conv(x, w, b) y = Sigmoid(z)", f"1, 1, {HEIGHT}, {WIDTH}", classes=1)
    pictures, masks = map(np.stack, zip(*pairs, strict=True))
    probabilities = outputs(model, pictures)
    logits = np.log(np.concatenate([1 - probabilities, probabilities], 1))
    assert whaam.evaluate(model, data) == pytest.approx(expected_scores(logits, masks), rel=1e-4)

    whaam.train(model, data, out=tmp_path / "out.onnx", lr=0.5, epochs=30)
    Image.fromarray(pictures[1]).resize((3 * WIDTH, 2 * HEIGHT), Image.Resampling.NEAREST).save(
        tmp_path / "one.bmp"
    )
    call("run", tmp_path / "out.onnx", "--data", tmp_path / "one.bmp", "--out", tmp_path / "found")
    found = np.array(Image.open(tmp_path / "found" / "one.png"))
    np.testing.assert_array_equal(found[::2, 1::3], 255 * masks[1])


def test_a_new_head_takes_the_classes_of_the_masks(tmp_path):
    pairs = [blocks(seed, classes=4) for seed in range(COUNT)]
    data = write_pairs(tmp_path / "data", "masks", pairs)
    sizes = f"s = Constant<value = int64[4] {{1, 3, {HEIGHT}, {WIDTH}}}>()"
    model = segmenter(
        f"z = Conv<strides = [2, 2]>(x, w, b) {sizes} r = Resize(z, , , s) y = Softmax<axis = 1>(r)"
    )
    with pytest.raises(whaam.Error, match=r"'masks/0\.png' has the value 3 at x .*--head auto"):
        whaam.train(model, data, out=tmp_path / "out.onnx")

    whaam.train(model, data, out=tmp_path / "out.onnx", head="auto", lr=0.5, epochs=60)
    tuned = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    picture, mask = blocks(99, classes=4)
    np.testing.assert_array_equal(outputs(tuned, [picture]).argmax(1), [mask])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda data: Image.new("L", (WIDTH, 8)).save(data / "masks/4.png"),
            "'masks/4.png' is 24 x 8 pixels, but its image 'images/4.png' is 24 x 16",
        ),
        (
            lambda data: Image.new("RGB", (WIDTH, HEIGHT), "red").save(data / "masks/4.png"),
            r"4.png.* the colour \(255, 0, 0\)",
        ),
        (
            lambda data: Image.new("L", (WIDTH, HEIGHT)).save(data / "masks/4.png", "JPEG"),
            "4.png.* JPEG does not keep",
        ),
        (
            lambda data: (data / "masks/4.png").write_bytes(
                (data / "masks/3.png").read_bytes()[:50]
            ),
            "cannot read .*4.png",
        ),
        (
            lambda data: (data / "masks/4.png").unlink(),
            "no mask of the same name for 'images/4.png'",
        ),
        (
            lambda data: (data / "images/4.png").unlink(),
            "no image of the same name for 'masks/4.png'",
        ),
    ],
    ids=["size", "colour", "jpeg", "cut short", "no mask", "no picture"],
)
def test_a_bad_mask_is_named_before_training(spoil, message, data, tmp_path):
    spoil(data)
    with pytest.raises(whaam.Error, match=message):
        whaam.train(segmenter(), data, out=tmp_path / "out.onnx")
    assert not list(tmp_path.glob("out*"))


def test_flips_and_crops_move_masks_and_targets_with_their_pictures(pairs, data, tmp_path):
    weights = {"w": 20 * np.eye(3, dtype=np.float32)[..., None, None], "one": np.float32([1])}
    options = {"out": tmp_path / "out.onnx", "lr": 1e-12, "epochs": 4, "augment": ["flip", "crop"]}
    by_colour = make_model(
        f"({FIRST}) => (float[1, 3, {HEIGHT}, {WIDTH}] y) {{ y = Conv(x, w) }}", **weights
    )
    losses = [epoch["loss"] for epoch in whaam.train(by_colour, data, **options)["history"]]
    # Only the pixels that blend two blocks are in doubt. A mask that stayed put would cost about 7.
    assert len(set(losses)) == 4
    assert max(losses) < 0.05

    twins = write_pairs(tmp_path / "twins", "targets", [(picture, picture) for picture, _ in pairs])
    identity = make_model(
        f"({FIRST}) => (float[1, 3, {HEIGHT}, {WIDTH}] y) {{ y = Mul(x, one) }}", **weights
    )
    assert max(epoch["loss"] for epoch in whaam.train(identity, twins, **options)["history"]) < 1e-5


@pytest.mark.parametrize("channels", [1, 3])
def test_image_to_image_has_the_right_loss_psnr_and_pictures(channels, pairs, tmp_path):
    pictures = [picture for picture, _ in pairs]
    targets = np.random.default_rng(0).integers(
        0, 256, (COUNT, channels, 2 * HEIGHT, 2 * WIDTH), np.uint8
    )
    partners = [np.moveaxis(target, 0, -1).squeeze() for target in targets]
    data = write_pairs(tmp_path / "data", "targets", zip(pictures, partners, strict=True))
    graph = f"(float[1, 3, h, w] x) => (float[1, {channels}, h2, w2] y) "
    graph += "{ y = ConvTranspose<strides = [2, 2]>(x, w) }"
    model = make_model(graph, w=abs(normal(3, channels, 2, 2)) / 2)

    output = outputs(model, pictures).astype(np.float64)
    levels = (255 * output).round().clip(0, 255)
    psnr = np.mean(10 * np.log10(255**2 / ((levels - targets) ** 2).mean((1, 2, 3))))
    assert whaam.evaluate(model, data) == pytest.approx(
        {"loss": abs(output - targets / 255).mean(), "psnr": psnr}, rel=1e-4
    )

    Image.new("RGB", (5, 7)).save(data / "images" / "odd.png")
    whaam.predict(model, data, task="image-to-image", out=tmp_path / "found")
    written = np.array(Image.open(tmp_path / "found" / "3.png"))
    np.testing.assert_allclose(written, np.moveaxis(levels[3], 0, -1).squeeze(), atol=1)
    assert Image.open(tmp_path / "found" / "odd.png").size == (10, 14)

    (data / "images" / "odd.png").unlink()
    Image.new("RGB", (40, 40)).save(data / "targets" / "1.png")
    with pytest.raises(whaam.Error, match=r"'targets/1\.png' is 40 x 40 pixels.* makes 48 x 32"):
        whaam.evaluate(model, data)


@pytest.mark.parametrize("partners", ["masks", "targets"])
def test_a_run_resumes_and_its_report_and_export_work(partners, pairs, tmp_path):
    partnered = [
        (picture, mask if partners == "masks" else 255 - picture) for picture, mask in pairs
    ]
    data = write_pairs(tmp_path / "data", partners, partnered)
    report = tmp_path / "report.html"
    out = assert_resumes_to_the_same_bits(
        segmenter(), data, tmp_path, batch_size=4, augment="crop", report=report
    )
    assert report.read_text().count("<img") == 3 * COUNT

    raw = result("run", out, "--data", data)["y"]
    np.testing.assert_allclose(
        raw, outputs(onnx.load(out), [picture for picture, _ in pairs]), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:.*(no better|never predicts)")
def test_ranks_that_decode_their_own_masks_give_the_result_of_one_process(data, tmp_path):
    onnx.save(segmenter(), tmp_path / "model.onnx")
    train = ["train", tmp_path / "model.onnx", "--data", data, "--out", tmp_path / "out.onnx"]
    train += [
        "--epochs",
        2,
        "--batch-size",
        5,
        "--augment",
        "crop",
        "--report",
        tmp_path / "r.html",
    ]
    alone = result(*train)
    on_ranks = json.loads(finish(start_command(MPICH, 3, *train, "--json")).stdout)
    assert_same_result(alone, on_ranks)


def test_white_is_not_ignored_in_silence(tmp_path):
    def masks_of(*values):
        pairs = [blocks(seed, len(values)) for seed in range(COUNT)]
        recoded = [(picture, np.uint8(values)[mask]) for picture, mask in pairs]
        return write_pairs(tmp_path / f"data{values[1]}", "masks", recoded)

    options = {"out": tmp_path / "out.onnx", "head": "auto", "epochs": 1}
    whaam.train(segmenter(), masks_of(0, 1), **options)
    with pytest.raises(whaam.Error, match="hold only 0 and 255"):
        whaam.evaluate(options["out"], masks_of(0, 255))
    with pytest.warns(UserWarning, match="shades of grey"):
        whaam.train(segmenter(), masks_of(0, 128, 255), **options)


def test_two_pictures_of_one_name_stop_a_run_before_it_writes(data, tmp_path):
    Image.open(data / "images/5.png").save(data / "images/5.bmp")
    with pytest.raises(whaam.Error, match="both be written"):
        whaam.predict(segmenter(), data / "images", task="segmentation", out=tmp_path / "found")
    assert not list(tmp_path.glob("found/*"))
