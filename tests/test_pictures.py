"""Pictures as people save them, and preprocessing as other tools describe it, against Pillow.

``bench/checks/test_image_processors.py`` compares with Transformers and timm themselves.
"""

import io
import json
import struct

import datasets
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import whaam
from helpers import call, make_model, normal, result, rows, write_table
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

RAW = {"do_resize": False, "do_rescale": False, "do_normalize": False}
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def noise(width=61, height=40, seed=0):
    """A picture in which any shift shows. It is too pale for a filter to clip."""
    pixels = np.random.default_rng(seed).integers(60, 196, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def gradient():
    """A picture that JPEG keeps well."""
    y, x = np.mgrid[:40, :61]
    return Image.fromarray(np.stack([4 * x, 6 * y, 255 - 2 * (x + y)], -1).astype(np.uint8))


def identity(channels=3, **metadata):
    shape = f"float[n, h, w, {channels}]"
    model = make_model(f"({shape} x) => ({shape} y) {{ y = Identity(x) }}")
    onnx.helper.set_model_props(model, metadata)
    return model


def write_settings(folder, settings, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(settings))
    return folder


def encoded(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def fed(folder, file, model=None, **options):
    """What ``model`` is fed for a picture or its file."""
    (folder / "picture").write_bytes(file if isinstance(file, bytes) else encoded(file))
    table = [{"file": folder / "picture"}]
    return whaam.predict(model or identity(), table, **options)[0]["y"]


def preprocessed(folder, settings, file, channels=3):
    return fed(folder, file, identity(channels), preprocess=write_settings(folder, settings))


def middle(picture, width, height=None, fill=0):
    """A crop that is filled up where it is larger than the picture."""
    height = height or width
    canvas = Image.new("RGB", (width, height), fill)
    canvas.paste(picture, (int((width - picture.width) / 2), int((height - picture.height) / 2)))
    return np.array(canvas)


def typed(name, **settings):
    return {"image_processor_type": f"{name}ImageProcessor"} | settings


def bicubic(width, height):
    return noise().resize((width, height), Image.BICUBIC)


def bilinear(width, height):
    return noise().resize((width, height), Image.BILINEAR)


def timm(**settings):
    return {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 16, 16]} | settings}


# Each processor's steps

HALVES = (0.5, 0.5)
IMAGENET = (IMAGENET_MEAN, IMAGENET_STD)
UNIT = (0, 1)
STEPS = {
    "MobileViT gives blue first, and never normalises": (
        typed("MobileViT", size=20, crop_size=16, do_normalize=True),
        middle(bicubic(30, 20), 16)[..., ::-1],
        UNIT,
    ),
    "a crop that is too large is filled with black": (
        typed("MobileViT", size=20, crop_size=23, do_flip_channel_order=False),
        middle(bicubic(30, 20), 23),
        UNIT,
    ),
    "PoolFormer has both a crop share and a crop size": (
        typed("PoolFormer", size={"shortest_edge": 16}, crop_size=16, crop_pct=0.8),
        middle(bicubic(30, 20), 16),
        IMAGENET,
    ),
    "LeViT resizes to a seventh more": (
        typed("Levit", size=21, crop_size=21),
        middle(bicubic(36, 24), 21),
        IMAGENET,
    ),
    "DeiT squashes before it crops": (
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 20, "crop_size": 16},
        middle(bicubic(20, 20), 16),
        HALVES,
    ),
    "BEiT does not crop unless it is told to": (
        {"image_processor_type": "BeitImageProcessorFast", "size": 20, "crop_size": 16},
        bicubic(20, 20),
        HALVES,
    ),
    "ConvNeXt has a crop share of its own": (
        typed("ConvNext", size=21),
        middle(bicubic(36, 24), 21),
        HALVES,
    ),
    "EfficientNet divides by the deviation twice": (
        typed("EfficientNet", size=16, image_mean=[0.4] * 3, image_std=[0.6] * 3),
        bicubic(16, 16),
        (0.4, 0.36),
    ),
    "EfficientNet may shift the range": (
        typed("EfficientNet", size=16, rescale_offset=True, include_top=False),
        bicubic(16, 16),
        (1.5, 0.5),
    ),
    "Perceiver crops before it resizes": (
        typed("Perceiver", size=16, crop_size=20),
        Image.fromarray(middle(noise(), 32)).resize((16, 16), Image.BICUBIC),
        IMAGENET,
    ),
    "PP-LCNet rounds the longer side, and gives blue first": (
        typed("PPLCNet", resize_short=22, crop_size=16),
        middle(bilinear(34, 22), 16)[..., ::-1],
        IMAGENET,
    ),
    "TextNet rounds up to a multiple": (
        typed("TextNet", size=20, size_divisor=8),
        bilinear(32, 24),
        IMAGENET,
    ),
    "a step that is null is off": (
        typed("Bit", size=20, do_center_crop=None, do_normalize=None),
        bicubic(30, 20),
        UNIT,
    ),
    "keys that cannot change the pixels are passed over": (
        typed("ViT", size=16, processor_class="P", _valid_processor_keys=["size"], do_blur=False),
        bilinear(16, 16),
        HALVES,
    ),
    "timm's border has the mean's colour": (
        timm(crop_mode="border", crop_pct=1.0),
        middle(bicubic(16, 10), 16, fill=(124, 116, 104)),
        IMAGENET,
    ),
    "timm squashes": (timm(crop_mode="squash"), middle(bicubic(18, 18), 16), IMAGENET),
    "timm covers an oblong": (
        timm(input_size=[3, 16, 30], crop_pct=1.0),
        middle(bicubic(30, 20), 30, 16),
        IMAGENET,
    ),
    "timm's older files are flat": (
        {"architecture": "resnet18", "input_size": [3, 16, 16], "crop_mode": "squash"},
        middle(bicubic(18, 18), 16),
        IMAGENET,
    ),
    "timm's model may be built for another size": (
        timm(fixed_input_size=True, crop_pct=1.0, crop_mode="squash")
        | {"model_args": {"img_size": 12}},
        bicubic(12, 12),
        IMAGENET,
    ),
}


@pytest.mark.parametrize("case", STEPS)
def test_the_steps_of_each_tool(case, tmp_path):
    settings, expected, (mean, std) = STEPS[case]
    found = preprocessed(tmp_path, settings, noise())
    np.testing.assert_allclose((found * std + mean) * 255, expected, atol=1.01)


@pytest.mark.parametrize("size", [(32, 24), (28, 28), (96, 72)])
def test_the_nearest_pixels_are_those_of_pillow(size, tmp_path):
    picture = noise(64, 48)
    settings = RAW | {"do_resize": True, "size": size[::-1], "resample": 0}
    found = preprocessed(tmp_path, settings, picture)
    np.testing.assert_array_equal(found, picture.resize(size, Image.NEAREST))


@pytest.mark.parametrize("resample", [Image.BICUBIC, Image.LANCZOS])
def test_sharp_edges_are_enlarged_as_in_pillow(resample, tmp_path):
    drawing = noise(9, 30).convert("1").convert("RGB")
    settings = RAW | {"do_resize": True, "size": 36, "crop_size": 32, "resample": resample}
    expected = middle(drawing.resize((36, 120), resample), 32)
    np.testing.assert_allclose(preprocessed(tmp_path, settings, drawing), expected, atol=1)


def test_a_whole_processor_comes_first_in_a_folder(tmp_path):
    write_settings(tmp_path, typed("ViT", size=8))
    write_settings(tmp_path, {"processor_class": "CLIPProcessor"}, "processor_config.json")
    assert fed(tmp_path, noise(), preprocess=tmp_path).shape == (8, 8, 3)
    write_settings(tmp_path, {"image_processor": typed("ViT", size=9)}, "processor_config.json")
    assert fed(tmp_path, noise(), preprocess=tmp_path).shape == (9, 9, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (typed("Donut", size=16), "steps of DonutImageProcessor.*preprocess a copy"),
        (typed("ViT", do_equalize=True), "'do_equalize' would do.*preprocess a copy"),
        (typed("ViT", crop_pct=0.9), "'crop_pct' would do"),
        (typed("ViT", do_pad=True, pad_size=256), "'pad_size' would do"),
        (typed("ViT", auto_map={"AutoImageProcessor": "code.Processor"}), "'auto_map'"),
        (typed("ViT", size={"longest_edge": 16}), "'size' is"),
        (typed("ViT", do_center_crop=True), "needs a 'crop_size'"),
        (typed("ConvNext", size=16, do_center_crop=True, crop_size=15), "'crop_size' must be"),
        (typed("MobileViT", do_flip_channels=False), "'do_flip_channels' contradicts"),
        (RAW | {"resample": 9}, "'resample' is 9"),
        (RAW | {"do_rescale": "false"}, "'do_rescale' is \"false\""),
        (RAW | {"crop_size": {"height": 16}}, "'crop_size' is"),
        (timm(crop_mode="corner"), "'crop_mode' \"corner\""),
        (timm(interpolation="random"), "'interpolation' is"),
        (timm(crop_border_pixels=2), "'crop_border_pixels' would do"),
        (typed("Siglip", size=16_000), "would be enlarged"),
    ],
)
def test_what_is_unknown_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        preprocessed(tmp_path, settings, noise())


def test_a_file_without_a_type_gets_the_usual_steps_and_names_its_other_keys(tmp_path):
    with pytest.warns(match="nothing reads 'do_flip_channel_order'"):
        found = preprocessed(tmp_path, RAW | {"do_flip_channel_order": True}, noise())
    np.testing.assert_array_equal(found, noise())


def test_a_classifier_of_ultralytics_needs_no_settings(tmp_path):
    model = identity(task="classify", imgsz="[18, 18]")
    # Torchvision rounds the margin of 4.5 to even.
    expected = np.array(bilinear(27, 18))[:, 4:22]
    np.testing.assert_allclose(fed(tmp_path, noise(), model) * 255, expected, atol=1.01)

    with pytest.raises(whaam.Error, match="detection needs a head like"):
        whaam.predict(identity(task="detect", imgsz="[18, 18]"), [{"image": noise()}])


# What an export records


def classifier():
    graph = """(float[n, 3, 8, 8] image) => (float[n, 2] y) {
        flat = Flatten(image)
        y = MatMul(flat, w)
    }"""
    return make_model(graph, w=normal(192, 2) / 20)


def test_an_export_keeps_every_step(tmp_path):
    table = []
    for number in range(4):
        noise(seed=number).save(tmp_path / f"{number}.png")
        # The column has the input's name, as one of finished pixels would.
        table.append({"image": tmp_path / f"{number}.png", "label": number % 2})
    write_settings(tmp_path, typed("MobileViT", size=6, crop_size=8))
    out = tmp_path / "out.onnx"
    whaam.train(classifier(), table, preprocess=tmp_path, epochs=1, out=out)
    assert whaam.evaluate(out, table) == whaam.evaluate(out, table, preprocess=tmp_path)


def test_grey_is_that_of_pillow(tmp_path):
    found = preprocessed(tmp_path, RAW, noise(), channels=1)
    np.testing.assert_array_equal(found[..., 0], noise().convert("L"))


def test_an_export_of_the_first_release_keeps_its_grey_and_its_stretch(tmp_path):
    recorded = (
        '{"resize":null,"resample":2,"crop":[50,61],"rounds_margin":false,"rescale":1.0,'
        '"mean":[0.0],"std":[1.0]}'
    )
    found = fed(tmp_path, noise(), identity(1, **{"whaam.preprocess": recorded}))
    rec_709 = noise().convert("L", (0.2126, 0.7152, 0.0722, 0))
    np.testing.assert_allclose(found[..., 0], rec_709.resize((61, 50), Image.BILINEAR), atol=1)


# Formats


def assert_reads_as_pillow(folder, file, atol=0):
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    np.testing.assert_allclose(preprocessed(folder, RAW, file), expected, atol=atol)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "RGBX", "CMYK"])
def test_tiffs(mode, compression, tmp_path):
    file = encoded(noise().convert(mode), "TIFF", compression=compression, strip_size=500)
    assert_reads_as_pillow(tmp_path, file)


FILL_ORDER = ExifTags.Base.FillOrder
PHOTOMETRIC = ExifTags.Base.PhotometricInterpretation
PREDICTOR = ExifTags.Base.Predictor
T4_OPTIONS = 292


@pytest.mark.parametrize(
    ("mode", "compression", "tags"),
    [
        ("1", "group4", {}),
        ("1", "group4", {PHOTOMETRIC: 0, FILL_ORDER: 2}),
        ("1", "group3", {PHOTOMETRIC: 0}),
        ("1", "group3", {T4_OPTIONS: 1}),
        ("1", "group3", {T4_OPTIONS: 5, FILL_ORDER: 2}),
        ("1", "tiff_ccitt", {}),
        ("1", "raw", {PHOTOMETRIC: 0}),
        ("L", "tiff_lzw", {PHOTOMETRIC: 0}),
        ("L", "tiff_lzw", {FILL_ORDER: 2}),
        ("RGBX", "tiff_lzw", {PREDICTOR: 2}),
    ],
)
def test_tiffs_of_scanners_and_editors(mode, compression, tags, tmp_path):
    options = {"compression": compression, "tiffinfo": tags, "strip_size": 120}
    assert_reads_as_pillow(tmp_path, encoded(noise().convert(mode), "TIFF", **options))


@pytest.mark.parametrize(
    ("mode", "file_format", "options", "atol"),
    [
        ("P", "TIFF", {"big_tiff": True}, 0),
        ("L", "TIFF", {"compression": "jpeg"}, 1),
        ("RGB", "TIFF", {"compression": "jpeg", "strip_size": 3000}, 1),
        ("YCbCr", "TIFF", {"compression": "jpeg"}, 3),
        ("CMYK", "TIFF", {"compression": "jpeg"}, 2),
        ("L", "JPEG", {}, 1),
        ("RGB", "JPEG", {"progressive": True}, 3),
        ("RGB", "JPEG", {"keep_rgb": True}, 1),
        ("CMYK", "JPEG", {}, 2),
        ("1", "PNG", {}, 0),
        ("P", "PNG", {}, 0),
        ("P", "GIF", {}, 0),
        ("1", "BMP", {}, 0),
        ("RGB", "PPM", {}, 0),
        ("RGB", "WEBP", {}, 1),
    ],
)
def test_other_encodings(mode, file_format, options, atol, tmp_path):
    """Decoders of lossy formats round differently."""
    file = encoded(gradient().convert(mode), file_format, **options)
    assert_reads_as_pillow(tmp_path, file, atol)


def tiff(samples, tags):
    """An uncompressed, big-endian TIFF of 5 by 2 pixels, of a kind that Pillow does not write."""
    strip = {} if 322 in tags else {273: [8], 279: [len(samples)]}
    tags = {256: [5], 257: [2]} | strip | tags
    lists = b""
    entries = b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f">{len(values)}H", *values)
        if len(packed) > 4:
            offset = 8 + len(samples) + len(lists)
            lists += packed
            packed = struct.pack(">I", offset)
        entries += struct.pack(">HHI4s", tag, 3, len(values), packed)
    directory = struct.pack(">H", len(tags)) + entries + bytes(4)
    return b"MM\0*" + struct.pack(">I", 8 + len(samples) + len(lists)) + samples + lists + directory


def random_bytes(count):
    return np.random.default_rng(0).bytes(count)


@pytest.mark.parametrize(
    "file",
    [
        tiff(random_bytes(6), {258: [4], 262: [3], 320: [1300 * step for step in range(48)]}),
        tiff(random_bytes(6), {258: [4], 262: [1]}),
        tiff(random_bytes(4), {258: [2], 262: [0]}),
        tiff(random_bytes(40), {258: [8] * 4, 262: [5], 277: [4]}),
        tiff(
            random_bytes(30),
            {258: [8] * 3, 262: [2], 273: [8, 18, 28], 277: [3], 279: [10] * 3, 284: [2]},
        ),
        tiff(
            random_bytes(768),
            {258: [8] * 3, 262: [2], 277: [3], 284: [2]}
            | {322: [16], 323: [16], 324: [8, 264, 520], 325: [256] * 3},
        ),
    ],
    ids=["16 colours", "16 greys", "4 greys from white", "black ink", "planes", "tiled planes"],
)
def test_tiffs_of_other_layouts(file, tmp_path):
    assert_reads_as_pillow(tmp_path, file)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (encoded(noise().convert("F"), "TIFF"), "floating-point"),
        (encoded(noise().convert("I"), "TIFF"), "have a sign"),
        (encoded(noise(), "TIFF")[:-100], "cannot read"),
        (tiff(bytes(50), {258: [8] * 5, 262: [1], 277: [5]}), "several bands"),
        (tiff(bytes(10), {258: [8], 262: [3], 320: [0] * 6}), "palette has the wrong size"),
        (tiff(bytes(10), {256: [60_000], 257: [60_000], 262: [1]}), "more than 512 MiB"),
    ],
    ids=["float", "signed", "cut short", "bands", "palette", "huge"],
)
def test_a_tiff_without_clear_colours_is_refused(file, message, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        preprocessed(tmp_path, RAW, file)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_16_bits_are_scaled_to_8(file_format, tmp_path):
    levels = np.array(noise().convert("L")).astype(np.uint16)
    found = preprocessed(tmp_path, RAW, encoded(Image.fromarray(levels * 257), file_format))
    np.testing.assert_array_equal(found[..., 0], levels)

    with pytest.warns(match="almost only black"):
        preprocessed(tmp_path, RAW, encoded(Image.fromarray(levels * 16), file_format))


@pytest.mark.parametrize(
    "file",
    [
        encoded(Image.merge("RGBA", [*noise().split(), gradient().getchannel("G")])),
        encoded(noise().quantize(16), transparency=3),
        tiff(bytes([30, 60, 90, 120] * 10), {258: [8] * 4, 262: [2], 277: [4], 338: [1]}),
    ],
    ids=["alpha", "palette", "premultiplied"],
)
def test_transparency_is_dropped_with_a_warning(file, tmp_path):
    with pytest.warns(match="in 1 of the images, such as record 1, transparency is dropped"):
        assert_reads_as_pillow(tmp_path, file)


def test_a_jpeg_that_is_cut_short_is_named(tmp_path):
    with pytest.warns(match="record 1, the JPEG file is cut short"):
        preprocessed(tmp_path, RAW, encoded(noise(), "JPEG")[:-200])


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_each_orientation(file_format, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = encoded(gradient().convert("L"), file_format, exif=exif, lossless=True)
    assert_reads_as_pillow(tmp_path, file, atol=1)


def test_an_orientation_in_xmp(tmp_path):
    xmp = '<rdf:Description tiff:Orientation="6"/>'
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", xmp)
    grey = gradient().convert("L")
    for file in (encoded(grey, pnginfo=texts), encoded(grey, "JPEG", xmp=xmp.encode())):
        assert preprocessed(tmp_path, RAW, file).shape == (61, 40, 3)
        assert_reads_as_pillow(tmp_path, file, atol=1)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(("place", "order"), [("first", "0, 1, 2, 3"), ("last", "0, 3, 1, 2")])
def test_a_convolution_decides_channels_that_are_open(tmp_path, caplog, mode, place, order):
    channels = len(mode)
    model = make_model(
        f"""(float[n, a, b, c] x) => (float[n, {channels}, h, w] y) {{
            moved = Transpose<perm = [{order}]>(x)
            y = Conv(moved, kernel)
        }}""",
        kernel=np.eye(channels, dtype=np.float32)[..., None, None],
    )
    caplog.set_level("INFO", "whaam")
    found = fed(tmp_path, noise(), model, preprocess=write_settings(tmp_path, RAW))
    assert np.array_equal(found.transpose(1, 2, 0), np.atleast_3d(noise().convert(mode)))
    assert f"with the channels {place}, as its first convolution does" in caplog.text


def test_open_channels_that_nothing_decides_get_colour_and_a_note(tmp_path, caplog):
    caplog.set_level("INFO", "whaam")
    assert preprocessed(tmp_path, RAW, noise(), channels="c").shape == (3, 40, 61)
    assert "takes colour with the channels first, as is usual" in caplog.text


@pytest.mark.filterwarnings("error")
def test_a_folder_names_what_it_leaves_out_but_for_its_settings(tmp_path):
    (tmp_path / "cats").mkdir()
    noise().save(tmp_path / "cats" / "0.png")
    assert len(whaam.predict(identity(), tmp_path, preprocess=write_settings(tmp_path, RAW))) == 1
    (tmp_path / "cats" / "notes.txt").touch()
    with pytest.warns(match="notes.txt' is not an image, and was left out"):
        whaam.predict(identity(), tmp_path, preprocess=tmp_path)


def test_a_table_in_several_files_is_told_from_a_folder_of_pictures(tmp_path):
    pd.DataFrame({"a": [1], "year": [2020]}).to_parquet(tmp_path / "parts", partition_cols=["year"])
    with pytest.raises(whaam.Error, match=r"only files such as .*\.parquet'.* one table's file"):
        whaam.predict(identity(), tmp_path / "parts")


def test_a_folder_of_splits_gets_a_warning(tmp_path):
    for split in ("train", "val"):
        (tmp_path / "data" / split / "cats").mkdir(parents=True)
        noise().save(tmp_path / "data" / split / "cats" / "0.png")
    with pytest.warns(match="named like splits"):
        whaam.predict(identity(), tmp_path / "data", preprocess=write_settings(tmp_path, RAW))


# Pictures inside a table

PICTURES = [noise(8, 8, seed) for seed in range(70)]
FILES = [encoded(picture) for picture in PICTURES]


def data_set():
    features = {"title": datasets.Value("string"), "image": datasets.Image()}
    cells = [{"bytes": file, "path": f"{number}.png"} for number, file in enumerate(FILES)]
    columns = {"title": ["a picture"] * len(FILES), "image": cells}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def saved_by_datasets(path):
    data_set().to_parquet(path, batch_size=30)
    return path


def saved_as_binary(path):
    pq.write_table(pa.table({"image": FILES}), path)
    return path


@pytest.mark.parametrize(
    "make_table",
    [
        saved_by_datasets,
        saved_as_binary,
        lambda path: pd.read_parquet(saved_by_datasets(path)),
        lambda path: pl.read_parquet(saved_as_binary(path)),
        lambda _: data_set(),
        lambda _: data_set().to_iterable_dataset(),
        lambda _: {"image": PICTURES},
    ],
    ids=["datasets", "binary", "pandas", "polars", "data set", "stream", "pillow"],
)
def test_pictures_inside_a_table(make_table, tmp_path):
    table = make_table(tmp_path / "data.parquet")
    results = whaam.predict(identity(), table, preprocess=write_settings(tmp_path, RAW))
    np.testing.assert_array_equal([row["y"] for row in results], PICTURES)


def test_a_parquet_file_trains_as_the_same_pictures_in_files_do(tmp_path):
    names = [f"{number}.png" for number in range(len(FILES))]
    labels = [number % 2 for number in range(len(FILES))]
    for name, file in zip(names, FILES, strict=True):
        (tmp_path / name).write_bytes(file)
    paths = write_table(tmp_path / "data.csv", ["image", "label"], names, labels)
    # Some rows only name their file.
    cells = [
        {"bytes": file if label else None, "path": name}
        for file, name, label in zip(FILES, names, labels, strict=True)
    ]
    parquet = tmp_path / "data.parquet"
    pq.write_table(pa.table({"image": cells, "label": labels}), parquet)

    onnx.save(classifier(), tmp_path / "model.onnx")
    out = tmp_path / "out.onnx"
    command = ["train", tmp_path / "model.onnx", "--epochs", 1, "--out", out]
    assert "images need preprocess" in call(*command, "--data", parquet, status=1).stderr
    command += ["--preprocess", write_settings(tmp_path, typed("ViT", size=8))]
    assert result(*command, "--data", paths)["loss"] == result(*command, "--data", parquet)["loss"]
    assert [row["image"] for row in rows("run", out, "--data", parquet)] == names


@pytest.mark.parametrize(
    ("cell", "message"),
    [(None, "the cell is empty"), (FILES[0][:60], "cannot read it as an image")],
    ids=["missing", "damaged"],
)
def test_a_bad_picture_inside_a_table_is_named(cell, message, tmp_path):
    table = pa.table({"image": [FILES[0], cell, FILES[1]], "label": [0, 1, 0]})
    pq.write_table(table, tmp_path / "data.parquet")
    write_settings(tmp_path, RAW)
    with pytest.raises(whaam.Error, match=f"row 2, column 'image': {message}"):
        whaam.predict(identity(), tmp_path / "data.parquet", preprocess=tmp_path)
