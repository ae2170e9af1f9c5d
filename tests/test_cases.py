"""The cases under ``cases/``, whose README describes them."""

import json
from pathlib import Path

import numpy as np
import pytest
import whaam

CASES = Path(__file__).parent / "cases"


def cases_of(kind):
    return sorted(path.name for path in CASES.glob(f"{kind}-*"))


def read(name):
    case = json.loads((CASES / name / "case.json").read_text())
    with np.load(CASES / name / "data.npz") as data:
        for part in ("in", "out", "grad"):
            keys = [key for key in data if key.startswith(f"{part}/")]
            case[part] = {key.removeprefix(f"{part}/"): data[key] for key in keys}
    return CASES / name / "model.onnx", case


def assert_match(got, case, part):
    for name, want in case[part].items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), name
        np.testing.assert_allclose(got[name], want, case["rtol"], case["atol"], err_msg=name)


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.parametrize("name", cases_of("grad") + cases_of("run"))
def test_outputs_and_gradients(name, passes):
    path, case = read(name)
    session = whaam.Session(path, passes=passes)
    for _ in range(2):
        assert_match(session.run(case["in"]), case, "out")
    if case["kind"] == "grad":
        session = whaam.Session(whaam.grad(path, of=case["of"], wrt=case["wrt"]), passes=passes)
        for _ in range(2):
            outputs = session.run(case["in"])
            assert_match(outputs, case, "out")
            assert_match({key: outputs[f"grad/{key}"] for key in case["wrt"]}, case, "grad")


@pytest.mark.parametrize("name", cases_of("refuse"))
def test_refusals(name):
    path, case = read(name)
    with pytest.raises(whaam.Error) as refusal:
        whaam.Session(path).run(case["in"])
    message = str(refusal.value).replace(str(path.parent), "").lower()
    assert any(word in message for word in case["message_has_any"]), message
