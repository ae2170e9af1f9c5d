"""A small BERT learns to fill in masked tokens, written as a program for PopART would be.

Its embedding is also its output layer, and it accumulates gradients for Lamb. Each sentence counts
upwards from a random token, so a masked one follows from its neighbours.
"""

from dataclasses import dataclass

import numpy as np
import whaam.popart as popart
from numpy.typing import NDArray

# The token that hides another, and the label of a position that has no loss.
MASK = 0
IGNORED = -1


@dataclass(frozen=True)
class Sizes:
    """The sizes of the model and of a step."""

    vocabulary: int = 32
    length: int = 8
    width: int = 32
    heads: int = 2
    layers: int = 1
    batch: int = 8
    accumulation: int = 2


class Bert:
    """The model, with the inputs ``tokens`` and ``labels``."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.rng = np.random.default_rng(0)
        self.builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
        self.onnx = self.builder.aiOnnx
        self.graphcore = self.builder.aiGraphcore
        tokens = self.builder.addInputTensor("INT32", [sizes.batch, sizes.length], "tokens")
        labels = self.builder.addInputTensor("INT32", [sizes.batch * sizes.length], "labels")

        embedding = self.weight("embedding", sizes.vocabulary, sizes.width)
        positions = self.weight("positions", sizes.length, sizes.width)
        x = self.onnx.add([self.onnx.gather([embedding, tokens]), positions])
        # From here on each token is a row, of all sentences alike.
        x = self.norm(self.reshape(x, -1, sizes.width))
        for layer in range(sizes.layers):
            with self.builder.nameScope(f"layer{layer}"), self.builder.virtualGraph(layer):
                x = self.norm(self.onnx.add([x, self.attention(x)]))
                hidden = self.graphcore.gelu([self.dense(x, 4 * sizes.width)])
                x = self.norm(self.onnx.add([x, self.dense(hidden, sizes.width)]))
        logits = self.onnx.matmul([x, self.onnx.transpose([embedding])])
        probabilities = self.onnx.softmax([logits])
        self.loss = self.graphcore.nllloss([probabilities, labels], ignoreIndex=IGNORED)
        self.builder.addOutputTensor(self.loss)

    def weight(self, name: str, *shape: int) -> str:
        values = self.rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        return self.builder.addInitializedInputTensor(values, name)

    def filled(self, name: str, length: int, value: float) -> str:
        return self.builder.addInitializedInputTensor(np.full(length, value, np.float32), name)

    def reshape(self, x: str, *shape: int) -> str:
        return self.builder.reshape_const(self.onnx, [x], shape)

    def dense(self, x: str, width: int) -> str:
        weight = self.weight("weight", self.builder.getTensorShape(x)[-1], width)
        return str(self.onnx.add([self.onnx.matmul([x, weight]), self.filled("bias", width, 0)]))

    def norm(self, x: str) -> str:
        """A layer norm, which PopART writes as a group norm with one group."""
        scale = self.filled("scale", self.sizes.width, 1)
        bias = self.filled("bias", self.sizes.width, 0)
        return self.graphcore.groupnormalization([x, scale, bias], num_groups=1)[0]

    def heads(self, x: str, perm: list[int]) -> str:
        """A projection of ``x`` as [batch, length, heads, head width], with those axes permuted."""
        sizes = self.sizes
        projected = self.dense(x, sizes.width)
        split = self.reshape(projected, sizes.batch, -1, sizes.heads, sizes.width // sizes.heads)
        return str(self.onnx.transpose([split], perm=perm))

    def attention(self, x: str) -> str:
        head_width = self.sizes.width // self.sizes.heads
        queries = self.heads(x, perm=[0, 2, 1, 3])
        transposed_keys = self.heads(x, perm=[0, 2, 3, 1])
        scores = self.onnx.matmul([queries, transposed_keys])
        scaled = self.graphcore.scale([scores], head_width**-0.5)
        probabilities = self.onnx.softmax([scaled], axis=-1)

        values = self.heads(x, perm=[0, 2, 1, 3])
        mixed = self.onnx.matmul([probabilities, values])
        joined = self.reshape(self.onnx.transpose([mixed], perm=[0, 2, 1, 3]), -1, self.sizes.width)
        return self.dense(joined, self.sizes.width)


def sentences(sizes: Sizes, steps: int, rng: np.random.Generator) -> dict[str, NDArray[np.int32]]:
    """The inputs of one run, with axes for its steps and their micro-batches."""
    starts = rng.integers(sizes.vocabulary, size=(steps, sizes.accumulation, sizes.batch, 1))
    tokens = (1 + (starts + np.arange(sizes.length)) % (sizes.vocabulary - 1)).astype(np.int32)
    is_masked = rng.random(tokens.shape) < 0.25
    labels = np.where(is_masked, tokens, np.int32(IGNORED))
    return {
        "tokens": np.where(is_masked, np.int32(MASK), tokens),
        "labels": labels.reshape(steps, sizes.accumulation, -1),
    }


def session_of(model: Bert, steps: int) -> popart.TrainingSession:
    """A session whose runs take this many steps."""
    options = popart.SessionOptions()
    options.enableGradientAccumulation = True
    options.accumulationFactor = model.sizes.accumulation
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    options.virtualGraphMode = popart.VirtualGraphMode.Manual
    patterns = popart.Patterns()
    patterns.enablePattern("TiedGather", True).enablePattern("TiedGatherAccumulate", True)
    # Each value comes with whether it is constant.
    values = {"defaultLearningRate": (0.005, False), "defaultWeightDecay": (0.01, True)}
    session = popart.TrainingSession(
        fnModel=model.builder.getModelProto(),
        dataFlow=popart.DataFlow(steps, [model.loss]),
        loss=model.loss,
        optimizer=popart.Adam(values, mode=popart.AdamMode.Lamb),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(model.sizes.layers),
        patterns=patterns,
        userOptions=options,
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


if __name__ == "__main__":
    model = Bert(Sizes())
    rng = np.random.default_rng(1)
    session = session_of(model, steps=100)
    anchors = session.initAnchorArrays()
    for run in range(4):
        session.run(popart.PyStepIO(sentences(model.sizes, 100, rng), anchors))
        print(f"step {100 * (run + 1)}: loss {anchors[model.loss].mean():.3f}")
