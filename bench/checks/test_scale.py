"""Very many nodes, and very large weights."""

import time

import numpy as np
import onnx
import onnxruntime
import whaam
from onnx import TensorProto, helper, numpy_helper

OPSETS = [helper.make_opsetid("", 20)]


def vector(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def residual_chain(blocks):
    nodes, weights = [], []
    for at in range(blocks):
        weights.append(numpy_helper.from_array(np.eye(4, dtype=np.float32) / blocks, f"w{at}"))
        nodes += [
            helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"p{at}"]),
            helper.make_node("Tanh", [f"p{at}"], [f"t{at}"]),
            helper.make_node("Mul", [f"t{at}", "x0"], [f"m{at}"]),
            helper.make_node("Add", [f"m{at}", f"x{at}"], [f"x{at + 1}"]),
        ]
    ends = [vector("x0", "n", 4)], [vector(f"x{blocks}", "n", 4)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=OPSETS).SerializeToString()


def test_a_graph_of_a_hundred_thousand_nodes(show):
    feed = {"x0": np.full((2, 4), 0.5, np.float32)}
    for blocks in (2500, 25_000):
        model, start = residual_chain(blocks), time.perf_counter()
        # Each block is a step of Euler's method for x' = x / 2.
        np.testing.assert_allclose(
            whaam.Session(model).run(feed)[f"x{blocks}"], np.exp(0.5) / 2, 1e-3
        )
        middle = time.perf_counter()
        whaam.Trainer(model, loss=f"x{blocks}").step(feed)
        end = time.perf_counter()
        show(f"{4 * blocks} nodes: {middle - start:.2f} s to run, {end - middle:.2f} s to train")


def test_a_file_over_two_gigabytes_goes_in_and_out(tmp_path):
    rows, source, copy = 150_000, tmp_path / "large.onnx", tmp_path / "copy.onnx"
    with open(tmp_path / "data", "wb") as data:
        data.seek((rows - 1) * 4096 * 4)
        data.write(np.arange(4096, dtype=np.float32).tobytes())
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, 4096])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="data")
    row = helper.make_tensor_value_info("row", TensorProto.INT64, [])
    node = helper.make_node("Gather", ["table", "row"], ["y"])
    graph = helper.make_graph([node], "large", [row], [vector("y", 4096)], [table])
    source.write_bytes(
        helper.make_model(graph, opset_imports=OPSETS, ir_version=10).SerializeToString()
    )

    whaam.load(source).save(copy)
    (tmp_path / "data").unlink()
    onnx.checker.check_model(copy)
    feed = {"row": np.array(rows - 1)}
    assert (whaam.Session(copy).run(feed)["y"] == np.arange(4096)).all()
    assert (onnxruntime.InferenceSession(copy).run(None, feed)[0] == np.arange(4096)).all()
