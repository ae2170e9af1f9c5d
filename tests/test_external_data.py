"""Weights in a second file: where that may be, and where it may not."""

import os

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, normal

WEIGHT = normal(3, 4)


def model_bytes(location):
    model = build("y = Identity(w)", {}, w=WEIGHT)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def download(cache, name, contents, digest, place):
    """Stores a file as huggingface_hub does: in the snapshot, its repository's blobs, or all's."""
    repository = cache / "models--some--model"
    path = repository / "snapshots" / "0123abc" / "onnx" / name
    blob = repository / "blobs" / digest
    if place == "snapshot":
        return write(path, contents)
    if place == "shared":
        link(blob, write(cache / "blobs" / digest[:2] / digest, contents))
    else:
        write(blob, contents)
    return link(path, blob)


@pytest.mark.parametrize("model_place", ["snapshot", "repository", "shared"])
@pytest.mark.parametrize("data_place", ["snapshot", "repository", "shared"])
def test_data_loads_from_the_hubs_cache(model_place, data_place, tmp_path):
    cache = tmp_path / "hub"
    model = download(cache, "model.onnx", model_bytes("model.onnx_data"), "aa" * 32, model_place)
    data = download(cache, "model.onnx_data", WEIGHT.tobytes(), "bb" * 32, data_place)
    np.testing.assert_array_equal(whaam.Session(model).run({})["y"], WEIGHT)

    link(tmp_path / "project" / data.name, data)
    linked = link(tmp_path / "project" / model.name, model)
    np.testing.assert_array_equal(whaam.Session(linked).run({})["y"], WEIGHT)


def test_a_path_in_the_file_cannot_reach_into_the_cache(tmp_path):
    download(tmp_path, "other", WEIGHT.tobytes(), "bb" * 32, "shared")
    model = download(
        tmp_path, "model.onnx", model_bytes("../../../blobs/" + "bb" * 32), "aa" * 32, "shared"
    )
    with pytest.raises(whaam.Error, match="outside the model's folder"):
        whaam.load(model)


@pytest.mark.parametrize("place", ["snapshot", "repository", "shared"])
def test_a_link_cannot_lead_out_of_the_cache(place, tmp_path):
    model = download(tmp_path / "hub", "model.onnx", model_bytes("data"), "aa" * 32, place)
    link(model.with_name("data"), write(tmp_path / "hub" / "token", WEIGHT.tobytes()))
    with pytest.raises(whaam.Error, match="outside the model's folder"):
        whaam.load(model)


def test_a_link_called_blobs_is_no_store(tmp_path):
    model = download(tmp_path / "hub", "model.onnx", model_bytes("data"), "", "snapshot")
    private = write(tmp_path / "private" / "data", WEIGHT.tobytes())
    blobs = link(tmp_path / "hub" / "blobs", private.parent)
    link(model.with_name("data"), blobs / "data")
    with pytest.raises(whaam.Error, match="outside the model's folder"):
        whaam.load(model)
