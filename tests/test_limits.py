"""Models that are valid but huge, or that ask for too much."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, make_model
from onnx import helper

X = {"x": np.ones(1, np.float32)}


def with_functions(count, calls):
    """A chain of ``count`` functions, each of which calls the next ``calls`` times."""
    model = build("y = custom.F0(x)", X)
    for index in range(count):
        is_last = index == count - 1
        callee = "Sin" if is_last else f"F{index + 1}"
        domain = "" if is_last else "custom"
        nodes = [
            helper.make_node(callee, [f"v{call}"], [f"v{call + 1}"], domain=domain)
            for call in range(calls)
        ]
        function = helper.make_function(
            "custom", f"F{index}", ["v0"], [f"v{calls}"], nodes, model.opset_import
        )
        model.functions.append(function)
    return model


def recursive():
    model = with_functions(2, 1)
    last_call = model.functions[1].node[0]
    last_call.domain = "custom"
    last_call.op_type = "F0"
    return model


def nested(depth, op):
    body = "v0 = Sin(x)"
    for level in range(1, depth + 1):
        result = f"float[1] v{level - 1}"
        if op == "If":
            other = f"else_branch = e () => (float[1] o{level}) {{ o{level} = Neg(x) }}"
            body = f"v{level} = If (go) <then_branch = t () => ({result}) {{ {body} }}, {other}>"
        else:
            signature = (
                f"(int64 i{level}, bool c{level}, float[1] s{level}) => (bool c{level}, {result})"
            )
            body = f"v{level} = Loop (once, , x) <body = b {signature} {{ {body} }}>"
    return build(body, X | {"go": np.True_}, f"v{depth}", once=np.int64(1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_functions(40, 1), "nest more than 32"),
        (recursive(), "nest more than 32|itself"),
        (with_functions(30, 2), "expands to more than"),
        (build("y = Reshape(x, shape)", X, shape=np.ones(65, np.int64)), "more than 64 axes"),
        (build("y = Expand(x, shape)", X, shape=np.array([1 << 20] * 3)), "memory"),
        (build("y = Expand(x, shape)", X, shape=np.array([1 << 40] * 3)), "large|memory|overflow"),
    ],
    ids=range(6),
)
def test_too_much_is_refused(model, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Session(model).run(X)


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_deep_nesting_runs_and_has_a_gradient(op):
    model = whaam.grad(nested(8, op), of="v8", wrt=["x"])
    got = whaam.Session(model).run(X | {"go": np.True_})
    np.testing.assert_allclose([got["v8"][0], got["grad/x"][0]], [np.sin(1), np.cos(1)], 1e-6)


def test_a_long_chain_needs_no_stack(tmp_path):
    steps = "".join(f"v{at + 1} = {'Neg' if at % 2 else 'Tanh'}(v{at}) " for at in range(6000))
    onnx.save(make_model(f"(float[1] v0) => (float[1] v6000) {{ {steps} }}"), tmp_path / "m.onnx")
    script = """import threading, numpy, whaam
def main():
    model = whaam.grad("m.onnx", of="v6000", wrt=["v0"])
    print(whaam.Session(model).run({"v0": numpy.zeros(1, "f")})["grad/v0"])
threading.stack_size(512 << 10)
threading.Thread(target=main).start()"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[1.]\n"


@pytest.mark.parametrize(
    "body",
    [
        "y, i = MaxPool <kernel_shape = [9, 9]> (x)",
        "z = Unsqueeze(x, two) y = MaxPool <kernel_shape = [1, 9, 9]> (z)",
        'y = Resize <antialias = 1, mode = "cubic"> (x, "", "", sizes)',
        "y = GroupNormalization <num_groups = 126> (x, one, one)",
    ],
)
def test_lowering_survives_its_own_failure(body):
    """A formula stops at its first failure, since the values that follow have no axes."""
    feed = {"x": np.ones((1, 1, 2, 2), np.float32)}
    sizes = np.array([7, 1, -(2**59), 2])
    model = build(body, feed, one=np.ones(1, np.float32), two=np.array([2]), sizes=sizes)
    with pytest.raises(whaam.Error, match=r"MaxPool|Resize|GroupNormalization"):
        whaam.Session(model).run(feed)
