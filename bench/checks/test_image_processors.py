"""The pixels that a model is fed, against Transformers' image processors and timm's transforms."""

import json

import numpy as np
import onnx.parser
import pytest
import timm
import transformers
import whaam
from PIL import Image
from transformers.models.auto import image_processing_auto, modeling_auto

# In levels of a byte. Each of a resize's two passes rounds, and their order may differ.
TOLERANCE = 2.01
# Widths and heights: a photo, an upright one with odd sides, a square, a small one and a strip.
SHAPES = [(640, 480), (333, 501), (224, 224), (45, 41), (700, 90)]
# Their models take patches, clusters of colours, or a page that is resized twice.
REFUSED = {"DonutImageProcessor", "ImageGPTImageProcessor", "Siglip2ImageProcessor"}
IDENTITY = """<ir_version: 10, opset_import: ["": 20]>
    g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Identity(x) }"""


def classifying_processors():
    """The names of the processors of all models that classify pictures, and of DINOv3's."""
    model_types = [
        *modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        "dinov3_vit",
    ]
    names = set()
    for model_type in model_types:
        backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {})
        names.update(name.removesuffix("Pil") for name in backends.values())
    # It has no defaults, and has a test of its own.
    return sorted(names - {"TimmWrapperImageProcessor"})


PROCESSORS = classifying_processors()
FOLLOWED = [name for name in PROCESSORS if name not in REFUSED]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Noise, in which the least shift shows. It is too pale for a filter to clip."""
    folder = tmp_path_factory.mktemp("pictures")
    paths = []
    for width, height in SHAPES:
        noise = np.random.default_rng(width).integers(60, 196, (height, width, 3), np.uint8)
        paths.append(folder / f"{width}x{height}.png")
        Image.fromarray(noise).save(paths[-1], compress_level=0)
    # Black and white do clip, which must match where they are enlarged.
    paths.append(folder / "drawing.png")
    drawing = np.random.default_rng(0).random((28, 28)) > 0.5
    Image.fromarray(drawing).convert("RGB").save(paths[-1])
    return paths


def fed(path, settings):
    model = onnx.parser.parse_model(IDENTITY)
    return whaam.predict(model, [{"file": path}], preprocess=settings, threads=1)[0]["y"]


def compare(transform, settings, pictures, show):
    def value_of(colour):
        pixels = np.asarray(transform(Image.new("RGB", (64, 64), colour)))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2, None, None]

    level = (value_of("white") - value_of("black")) / 255
    largest = 0
    for path in pictures:
        expected = np.asarray(transform(Image.open(path)))
        found = fed(path, settings)
        assert found.shape == expected.shape, path.name
        difference = np.abs((found - expected) / level).max()
        assert difference <= TOLERANCE, path.name
        largest = max(largest, difference)
    show(f"differs by at most {largest:.2f} of 255 levels")


def compare_with_transformers(folder, pictures, show, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)

    def transform(picture):
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    compare(transform, folder, pictures, show)


@pytest.mark.parametrize("name", FOLLOWED)
def test_saved_defaults(name, pictures, tmp_path, show):
    getattr(transformers, name)().save_pretrained(tmp_path)
    compare_with_transformers(tmp_path, pictures, show)


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_others_are_refused_by_name(name, pictures, tmp_path):
    getattr(transformers, name)().save_pretrained(tmp_path)
    with pytest.raises(whaam.Error, match=f"does not know the steps of {name}"):
        fed(pictures[0], tmp_path)


@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 61}, {"size": 61, "crop_size": 54, "do_center_crop": True}],
    ids=["nothing", "size", "crop"],
)
def test_a_file_that_leaves_keys_out(name, settings, pictures, tmp_path, show):
    if name == "PerceiverImageProcessor" and "crop_size" in settings:
        settings = settings | {"crop_size": 70}
    if name == "ConvNextImageProcessor" and "crop_size" in settings:
        # An odd margin between its two crops is refused.
        settings = settings | {"crop_size": 55}
    old_name = name.replace("ImageProcessor", "FeatureExtractor")
    config = {"feature_extractor_type": old_name} | settings
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    compare_with_transformers(tmp_path, pictures, show)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CLIP", {"use_square_size": True}),
        ("CLIP", {"size": {"shortest_edge": 50, "longest_edge": 70}, "crop_size": 48}),
        ("CLIP", {"size": {"max_height": 50, "max_width": 70}, "crop_size": [44, 60]}),
        ("CLIP", {"size": 50, "default_to_square": True, "do_center_crop": None}),
        ("ConvNext", {"size": 64, "crop_pct": 0.95}),
        ("DeiT", {"do_resize": False, "crop_size": 63}),
        ("EfficientNet", {"size": 64, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"size": 64, "do_normalize": False}),
        ("EfficientNet", {"size": 64, "include_top": False, "image_std": [0.4, 0.5, 0.6]}),
        ("Levit", {"size": {"height": 60, "width": 70}, "crop_size": 56}),
        ("MobileViT", {"size": 72, "crop_size": 64, "do_flip_channel_order": False}),
        ("MobileViT", {"size": 72, "crop_size": 64, "do_normalize": True}),
        ("Perceiver", {"size": [40, 60], "crop_size": 64}),
        ("PoolFormer", {"size": [50, 60], "crop_size": 48, "crop_pct": 0.8}),
        ("PoolFormer", {"size": [50, 50], "crop_size": 48}),
        ("PoolFormer", {"size": 50, "crop_size": 48, "crop_pct": None, "do_normalize": None}),
        ("PPLCNet", {"size": 50, "resize_short": None, "crop_size": 48}),
        ("PPLCNet", {"resize_short": 50, "size_divisor": 8, "crop_size": 48}),
        ("ViT", {"size": 64, "do_rescale": False, "image_mean": 127.5, "image_std": 127.5}),
    ],
)
def test_other_settings(name, settings, pictures, tmp_path, show):
    config = {"image_processor_type": f"{name}ImageProcessorFast"} | settings
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": config}))
    compare_with_transformers(tmp_path, pictures, show)


@pytest.mark.parametrize("resample", range(6))
def test_filters(resample, pictures, tmp_path, show):
    transformers.BitImageProcessorPil(resample=resample).save_pretrained(tmp_path)
    compare_with_transformers(tmp_path, pictures, show, backend="pil")


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"input_size": [3, 96, 96], "crop_pct": 1.0, "interpolation": "bilinear"},
        {"input_size": [3, 64, 97], "crop_pct": 0.95, "mean": [0.1, 0.5, 0.9]},
        {"input_size": [3, 96, 96], "crop_pct": 1.15},
    ],
    ids=["nothing", "uncropped", "oblong", "padded"],
)
def test_crop_modes_of_timm(crop_mode, settings, pictures, tmp_path, show):
    settings = settings | {"crop_mode": crop_mode}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    config = timm.data.resolve_data_config(pretrained_cfg=settings)
    compare(timm.data.create_transform(**config), tmp_path, pictures, show)


def test_the_file_that_timm_saves(pictures, tmp_path, show):
    model = timm.create_model("test_vit", img_size=96)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    compare_with_transformers(tmp_path, pictures, show)
