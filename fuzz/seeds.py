"""Write the tests' models into the folder in the first argument, for the fuzzer to start from.

Inputs that decide shapes or axes are stored in each model, so that its import gets past them.
"""

import sys
from pathlib import Path

import numpy as np
import test_classical
import test_control
import test_microsoft
from node_cases import all_cases, feed_of
from onnx import ModelProto, numpy_helper

# The fuzzer gets through many more small files than large ones.
MAX_BYTES = 4096


def with_settings_stored(model: ModelProto, feed: dict[str, object]) -> ModelProto:
    """Turn the model's integer and boolean inputs into initializers with the fed values."""
    for declared in list(model.graph.input):
        value = feed[declared.name]
        if isinstance(value, np.ndarray) and value.dtype.kind in "iub":
            model.graph.input.remove(declared)
            model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    return model


def models() -> list[ModelProto]:
    """Each op and each kind of control flow."""
    found = [with_settings_stored(case.model, feed_of(case)) for case in all_cases()]
    found += [test_control.model_of(name) for name in test_control.BODIES]
    found += [test_microsoft.model_of(node)[0] for node in test_microsoft.NODES]
    labels = test_classical.TARGETS["named classes"]
    for classifier in test_classical.CLASSIFIERS:
        fitted = classifier.fit(test_classical.X, labels)
        found.append(test_classical.to_onnx(fitted, test_classical.X))
    return found


for number, model in enumerate(models()):
    if model.ByteSize() < MAX_BYTES:
        Path(sys.argv[1], f"{number}.onnx").write_bytes(model.SerializeToString())
for export in Path("tests/pytorch").glob("*.onnx"):
    Path(sys.argv[1], export.name).write_bytes(export.read_bytes())
