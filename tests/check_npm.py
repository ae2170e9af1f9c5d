"""The npm package as users install it, and the page that shows it. See scripts/check-embedded."""

import functools
import gzip
import http.server
import json
import os
import re
import shutil
import threading

import numpy as np
import onnx
import pytest
import whaam
from c_programs import ROOT, run, write_files_for_calls
from helpers import DIGITS, digits, run_in_onnxruntime
from test_cases import CASES, assert_match, cases_of, read
from test_interface import LISTINGS, check_listing


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the page's folder, beside the digits, with the package's tarball installed."""
    examples = tmp_path_factory.mktemp("examples")
    shutil.copytree(DIGITS, examples / "digits")
    not_copied = shutil.ignore_patterns("node_modules", "package*.json")
    folder = shutil.copytree(ROOT / "examples/browser", examples / "browser", ignore=not_copied)
    shutil.copytree(ROOT / "tests/npm", folder, dirs_exist_ok=True)

    run(ROOT / "scripts/build-npm")
    tarball = run("npm", "pack", "--silent", ROOT / "npm", cwd=folder).strip()
    run("npm", "install", "--no-audit", "--no-fund", f"./{tarball}", cwd=folder)
    return folder


def accuracy_in_onnxruntime(path):
    test = digits("test")
    logits = run_in_onnxruntime(path, {"pixels": test["pixels"]})["logits"]
    return np.mean(logits.argmax(1) == test["labels"])


def test_the_module_is_small(project):
    size = len(gzip.compress((project / "node_modules/whaam/dist/whaam.wasm").read_bytes()))
    print(f"whaam.wasm has {size} bytes, compressed")
    assert size < 2_000_000


def test_the_sources_are_formatted_and_their_types_fit(project):
    tools = ROOT / "npm/node_modules/.bin"
    sources = ["npm/src", "examples/browser", "tests/npm", "bench/embedded"]
    run(tools / "prettier", "--check", "--print-width", 120, *sources, cwd=ROOT)
    options = ["--noEmit", "--strict", "--checkJs", "--target", "es2022", "--module", "nodenext"]
    run(tools / "tsc", *options, "page.js", "worker.js", cwd=project)


def test_training_in_node(project):
    write_files_for_calls(project)
    run("node", "--test", "training.js", cwd=project)
    assert accuracy_in_onnxruntime(project / "trained.onnx") >= 0.96

    trainer = whaam.Trainer(DIGITS / "model.onnx", loss=whaam.CrossEntropy("logits"))
    trainer.load_checkpoint(project / "checkpoint")
    assert trainer.evaluate(digits("test"))["accuracy"] >= 0.96


def as_json(array):
    if array.dtype.kind in "OU":
        return {"shape": array.shape, "dtype": "string", "data": array.ravel().tolist()}
    return {"shape": array.shape, "dtype": array.dtype.name, "data": array.tobytes().hex()}


def as_array(tensor):
    if tensor["dtype"] == "string":
        return np.reshape(tensor["data"], tensor["shape"])
    return np.frombuffer(bytes.fromhex(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])


def has_external_data(name):
    try:
        model = onnx.load(CASES / name / "model.onnx", load_external_data=False)
    except Exception:
        return False
    return any(tensor.external_data for tensor in model.graph.initializer)


def results_in_node(project, name):
    path, case = read(name)
    inputs = {key: as_json(array) for key, array in case["in"].items()}
    wanted = {"of": case["of"], "wrt": case["wrt"]} if case["kind"] == "grad" else None
    job = json.dumps({"path": str(path), "inputs": inputs, "grad": wanted})
    return case, json.loads(run("node", "case.js", input=job, cwd=project))


@pytest.mark.parametrize("name", cases_of("grad") + cases_of("run"))
def test_outputs_and_gradients(name, project):
    if has_external_data(name):
        pytest.skip("the package takes a model as the bytes of one file")
    case, results = results_in_node(project, name)
    assert isinstance(results, list), results
    assert len(results) >= 4
    for result in results:
        outputs = {key: as_array(tensor) for key, tensor in result.items()}
        assert_match(outputs, case, "out")
    for result in results[4:]:
        gradients = {key: as_array(result[f"grad/{key}"]) for key in case["wrt"]}
        assert_match(gradients, case, "grad")


@pytest.mark.parametrize("name", cases_of("refuse"))
def test_refusals(name, project):
    case, error = results_in_node(project, name)
    assert error["kind"] != "internal", error
    if not has_external_data(name):
        assert any(word in error["message"].lower() for word in case["message_has_any"]), error


def test_the_page_from_drawing_to_download(project):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/browser/"
        try:
            run("node", "drive.js", address, shutil.which("chromium"), cwd=project)
        finally:
            server.shutdown()

    # The last lesson was that a vertical stroke is this user's 7.
    stroke = json.loads((project / "stroke.json").read_text())
    logits = run_in_onnxruntime(project / "downloaded.onnx", {"pixels": np.float32([stroke])})
    assert logits["logits"].argmax() == 7
    assert accuracy_in_onnxruntime(project / "downloaded.onnx") > 0.9


def test_the_manuals_program(project):
    page = (ROOT / "docs/javascript.md").read_text()
    (project / "manual.js").write_text(page.partition("```js\n")[2].partition("```")[0])
    assert run("node", "manual.js", cwd=project).endswith("[ 2, 64 ]\n")


def test_the_interface_is_as_listed(project):
    lines = []
    for name in ("index", "errors", "model", "options", "session", "tensors", "trainer"):
        text = (project / f"node_modules/whaam/dist/{name}.d.ts").read_text()
        for line in re.sub(r"/\*.*?\*/", "", text, flags=re.S).splitlines():
            if line.startswith("export {") and " from " in line:
                lines += [f"export {name}" for name in re.findall(r"(\w+)(?=,| })", line)]
            elif line.strip() and not line.startswith(("import", "export {}")):
                lines.append(line)
    check_listing(LISTINGS / "npm.txt", lines, bool(os.environ.get("UPDATE_INTERFACE")))
