"""Writes an int4 Llama of random bytes, in the form that ONNX Runtime GenAI's builder gives one.

It has the sizes of Llama 3.2 1B: 1.24 billion parameters, with the embedding tied to the head.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 128_256
WIDTH = 2048
MLP_WIDTH = 8192
LAYERS = 16
HEADS = 32
KEY_HEADS = 8
HEAD_WIDTH = 64
POSITIONS = 2048
BLOCK = 32
MICROSOFT = "com.microsoft"


class Writer:
    """Collects nodes, and writes each weight to the data file as it is made."""

    def __init__(self, data: BinaryIO) -> None:
        self.data = data
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.rng = np.random.default_rng(0)

    def weight(self, name: str, array: Any) -> str:
        """Store ``array`` in the data file."""
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=dtype, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": "model.onnx.data", "offset": self.data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.initializers.append(tensor)
        return name

    def node(self, op: str, inputs: list[str], domain: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        output = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], domain=domain, **attributes))
        return output

    def integers(self, values: Any) -> str:
        """Add a constant."""
        return self.node("Constant", [], value=numpy_helper.from_array(np.array(values, np.int64)))

    def quantised(self, module: str, inputs: int, outputs: int) -> list[str]:
        """Store the codes and the scales of a layer, with values that keep activations small."""
        blocks = (outputs, inputs // BLOCK)
        codes = self.rng.integers(0, 256, (*blocks, BLOCK // 2), np.uint8)
        scales = (self.rng.random(blocks, np.float32) - 0.5) / np.float32(2 * inputs**0.5)
        name = f"{module}.MatMul.weight"
        return [self.weight(f"{name}_Q4", codes), self.weight(f"{name}_scales", scales)]

    def linear(self, x: str, weight: list[str], inputs: int, outputs: int) -> str:
        """Multiply ``x`` by a quantised weight."""
        sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK}
        return self.node("MatMulNBits", [x, *weight], MICROSOFT, **sizes)

    def layer(self, x: str, module: str, inputs: int, outputs: int) -> str:
        """Multiply ``x`` by a new quantised weight."""
        return self.linear(x, self.quantised(module, inputs, outputs), inputs, outputs)

    def norm(self, x: str, module: str) -> str:
        """Add an RMS norm."""
        scale = self.weight(f"{module}.weight", 1 + self.rng.random(WIDTH, np.float32) / 10)
        return self.node("SimplifiedLayerNormalization", [x, scale], axis=-1, epsilon=1e-5)

    def block(self, x: str, name: str, attention_inputs: list[str]) -> str:
        """Add one of the model's layers."""
        merged_width = (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH
        normed = self.norm(x, f"{name}.input_layernorm")
        merged = self.layer(normed, f"{name}.attn.qkv_proj", WIDTH, merged_width)
        heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "do_rotary": 1}
        operands = [merged, "", "", "", "", *attention_inputs]
        attended = self.node("GroupQueryAttention", operands, MICROSOFT, **heads)
        x = self.node("Add", [x, self.layer(attended, f"{name}.attn.o_proj", WIDTH, WIDTH)])

        normed = self.norm(x, f"{name}.post_attention_layernorm")
        gate = self.layer(normed, f"{name}.mlp.gate_proj", WIDTH, MLP_WIDTH)
        up = self.layer(normed, f"{name}.mlp.up_proj", WIDTH, MLP_WIDTH)
        gated = self.node("Mul", [self.node("Mul", [gate, self.node("Sigmoid", [gate])]), up])
        return self.node("Add", [x, self.layer(gated, f"{name}.mlp.down_proj", MLP_WIDTH, WIDTH)])

    def logits(self) -> str:
        """Add the whole model."""
        lengths = self.node("ReduceSum", ["attention_mask", self.integers([1])])
        last_positions = self.node("Sub", [lengths, self.integers([1])])
        longest = self.node("Gather", [self.node("Shape", ["attention_mask"]), self.integers(1)])
        frequencies = 500_000 ** -np.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
        angles = np.outer(np.arange(POSITIONS), frequencies).astype(np.float32)
        attention_inputs = [
            self.node("Cast", [last_positions], to=TensorProto.INT32),
            self.node("Cast", [longest], to=TensorProto.INT32),
            self.weight("cos_cache", np.cos(angles)),
            self.weight("sin_cache", np.sin(angles)),
        ]

        head = self.quantised("lm_head", WIDTH, VOCABULARY)
        table = self.node("Reshape", [head[0], self.integers([VOCABULARY, WIDTH // 2])])
        operands = [table, "input_ids", head[1]]
        x = self.node("GatherBlockQuantized", operands, MICROSOFT, bits=4, block_size=BLOCK)
        for layer in range(LAYERS):
            x = self.block(x, f"model.layers.{layer}", attention_inputs)
        return self.linear(self.norm(x, "model.norm"), head, WIDTH, VOCABULARY)


def write(folder: Path) -> Path:
    """Write the model and its data file into ``folder``, and return the model's path."""
    with (folder / "model.onnx.data").open("wb") as data:
        writer = Writer(data)
        writer.logits()
    writer.nodes[-1].output[0] = "logits"
    axes = ["batch", "tokens"]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, axes)
        for name in ["input_ids", "attention_mask"]
    ]
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [*axes, VOCABULARY])
    graph = helper.make_graph(writer.nodes, "llama", inputs, [output], writer.initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    path = folder / "model.onnx"
    path.write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())
    return path
