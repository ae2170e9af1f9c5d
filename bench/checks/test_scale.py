"""Very many nodes, and very large weights."""

import time

import numpy as np
import onnx
import onnxruntime
import whaam
from onnx import TensorProto, helper, numpy_helper

OPSETS = [helper.make_opsetid("", 20)]


def declare_floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def residual_chain(blocks):
    """Return a model of four nodes for each block, from ``x0`` to ``x{blocks}``."""
    nodes = []
    weights = []
    for block in range(blocks):
        weight = np.eye(4, dtype=np.float32) / blocks
        weights.append(numpy_helper.from_array(weight, f"w{block}"))
        nodes += [
            helper.make_node("MatMul", [f"x{block}", f"w{block}"], [f"p{block}"]),
            helper.make_node("Tanh", [f"p{block}"], [f"t{block}"]),
            helper.make_node("Mul", [f"t{block}", "x0"], [f"m{block}"]),
            helper.make_node("Add", [f"m{block}", f"x{block}"], [f"x{block + 1}"]),
        ]
    inputs = [declare_floats("x0", "n", 4)]
    outputs = [declare_floats(f"x{blocks}", "n", 4)]
    graph = helper.make_graph(nodes, "chain", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=OPSETS).SerializeToString()


def test_a_graph_of_a_hundred_thousand_nodes(show):
    feed = {"x0": np.full((2, 4), 0.5, np.float32)}
    for blocks in (2500, 25_000):
        model = residual_chain(blocks)
        output = f"x{blocks}"

        start = time.perf_counter()
        found = whaam.Session(model).run(feed)[output]
        run_s = time.perf_counter() - start
        # Each block is a step of Euler's method for x' = x / 2.
        np.testing.assert_allclose(found, np.exp(0.5) / 2, rtol=1e-3)

        start = time.perf_counter()
        whaam.Trainer(model, loss=output).step(feed)
        train_s = time.perf_counter() - start
        show(f"{4 * blocks} nodes: {run_s:.2f} s to run, {train_s:.2f} s to train")


def test_a_file_over_two_gigabytes_goes_in_and_out(tmp_path):
    rows = 150_000
    last_row = np.arange(4096, dtype=np.float32)
    # The rows before the last are a hole in the file, and take no time to write.
    with open(tmp_path / "data", "wb") as data:
        data.seek((rows - 1) * last_row.nbytes)
        data.write(last_row.tobytes())

    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, 4096])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="data")
    row = helper.make_tensor_value_info("row", TensorProto.INT64, [])
    node = helper.make_node("Gather", ["table", "row"], ["y"])
    graph = helper.make_graph([node], "large", [row], [declare_floats("y", 4096)], [table])
    model = helper.make_model(graph, opset_imports=OPSETS, ir_version=10)
    source = tmp_path / "large.onnx"
    source.write_bytes(model.SerializeToString())

    copy = tmp_path / "copy.onnx"
    whaam.load(source).save(copy)
    (tmp_path / "data").unlink()
    onnx.checker.check_model(copy)
    feed = {"row": np.array(rows - 1)}
    assert (whaam.Session(copy).run(feed)["y"] == last_row).all()
    assert (onnxruntime.InferenceSession(copy).run(None, feed)[0] == last_row).all()
