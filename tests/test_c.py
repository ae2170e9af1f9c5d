"""The C library, as a debug build. tests/embedding has the checks of the installed one."""

import json
import os
import re

import numpy as np
import onnx
import pytest
import whaam
from c_programs import HEADER, ROOT, assert_personalised, compiled, run, write_files_for_calls
from helpers import DIGITS, stored_weights


@pytest.fixture(scope="module")
def library():
    # With the whole workspace and its tests as targets, Cargo reuses the Rust tests' builds.
    build = ["cargo", "build", "--locked", "--workspace", "--lib", "--tests"]
    # So the Python module is built too. As an extension, it needs no libpython to link.
    environment = os.environ | {"PYO3_BUILD_EXTENSION_MODULE": "1"}
    messages = run(*build, "--message-format=json", cwd=ROOT, env=environment)
    for message in map(json.loads, messages.splitlines()):
        target = message.get("target", {})
        if target.get("name") == "whaam" and target["crate_types"] == ["cdylib"]:
            return ROOT / message["filenames"][0]
    pytest.fail("Cargo has built no C library")


@pytest.fixture(scope="module")
def flags(library):
    return [f"-I{HEADER.parent}", f"-L{library.parent}", "-lwhaam", f"-Wl,-rpath,{library.parent}"]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    path = tmp_path_factory.mktemp("shipped") / "digits.onnx"
    whaam.train(DIGITS / "model.onnx", DIGITS / "train.csv", out=path, epochs=4)
    return path


def test_the_header_declares_what_the_library_has_and_all_of_it_is_tested(library):
    declared = set(re.findall(r"^\w.*?\b(whaam_\w+)\(", HEADER.read_text(), re.M))
    assert declared == set(re.findall(r" T _?(whaam_\w+)", run("nm", "-g", library)))
    assert declared <= set(re.findall(r"whaam_\w+", (ROOT / "tests/c/calls.c").read_text()))


def test_calls_give_what_python_gives_and_mistakes_give_statuses(flags, tmp_path):
    write_files_for_calls(tmp_path)
    reply = json.loads(run(compiled(ROOT / "tests/c/calls.c", flags, tmp_path), ROOT, tmp_path))
    generator = whaam.Generator(ROOT / "tests/decoders/genai/llama-int4")
    assert reply["tokens"] == generator.generate("Hello", max_tokens=8).tokens

    trainer = whaam.Trainer(
        DIGITS / "model.onnx",
        loss=whaam.CrossEntropy("logits", label_smoothing=0.1),
        optimizer=whaam.Adam(betas=(0.8, 0.9), amsgrad=True, groups={"*bias": {"lr": 0.1}}),
        schedule=whaam.schedule.cosine(9, warmup=2),
        clip_norm=0.5,
    )
    pixels = (np.arange(512) ** 2 % 17).astype(np.float32).reshape(8, 64)
    for _ in range(4):
        trainer.step({"pixels": pixels, "labels": np.arange(8)})
    from_c = stored_weights(onnx.load(tmp_path / "trained.onnx"))
    for name, weight in trainer.weights().items():
        np.testing.assert_array_equal(from_c[name], weight)


def test_the_c_example_personalises(flags, shipped, tmp_path):
    program = compiled(ROOT / "examples/c/personalise.c", flags, tmp_path)
    assert_personalised(run(program, shipped, DIGITS / "test.csv", tmp_path / "theirs.onnx"))


def test_the_cpp_example_draws_a_digit(flags, shipped, tmp_path):
    program = compiled(ROOT / "examples/c/gradients.cpp", flags, tmp_path)
    assert run(program, shipped, 3).endswith("The model reads this as 3.\n")
