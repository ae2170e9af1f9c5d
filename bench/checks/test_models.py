"""Nine models from both exporters, each at two shapes on one session or trainer."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import whaam

from bench import twin
from bench.agreement import FORWARD_TOLERANCE, relative_error
from bench.checks.gradients import errors_beside_others, gradient_error, twin_gradients
from bench.checks.matching import stored_once
from bench.checks.outputs import onnxruntime_logits
from bench.job import inputs_of
from bench.workloads import make_batch

# Batch size and length. The files were exported at 2 x 16, and a batch of three has padding.
SHAPES = [(3, 21), (1, 9)]
GRADIENT_TOLERANCE = 1e-3
# Rounding can put a value on the other side of a kink, which changes its gradient entirely.
KINKED_GRADIENT_TOLERANCE = 2e-2
KINKED_OPS = {"Relu", "Clip", "MaxPool"}


@pytest.fixture(scope="module")
def batches(workload):
    return [make_batch(workload, *shape, seed=seed) for seed, shape in enumerate(SHAPES, 1)]


@pytest.fixture
def trainer(model):
    return whaam.Trainer(model, loss=whaam.CrossEntropy("logits"), optimizer=whaam.AdamW(lr=1e-4))


def output_errors(runner, batches, references):
    found = [runner.run(inputs_of(batch))["logits"] for batch in batches]
    return np.array([relative_error(*pair) for pair in zip(found, references, strict=True)])


def graph_of(path):
    return onnx.load(path, load_external_data=False).graph


def gradient_tolerance(path):
    kinked = any(node.op_type in KINKED_OPS for node in graph_of(path).node)
    return KINKED_GRADIENT_TOLERANCE if kinked else GRADIENT_TOLERANCE


def unmatched_without_excuse(module, layouts):
    """Exporters delete or merge all-zero tensors and split tied ones; the rest must be matched."""
    matched = {name for layout in layouts.values() for name in layout.parameters}
    uses = Counter(id(value) for _, value in module.named_parameters(remove_duplicate=False))
    return [
        name
        for name, value in module.named_parameters()
        if name not in matched and value.any() and uses[id(value)] == 1
    ]


def test_outputs_match_onnxruntime(model, batches, show):
    expected = onnxruntime_logits(model, batches)
    worst = output_errors(whaam.Session(model), batches, expected).max()
    show(f"{worst:.1e}")
    assert worst <= FORWARD_TOLERANCE


def test_gradients_match_pytorch(workload, model, trainer, batches, show):
    module = twin.build(workload)
    parameters = {name: value.detach().numpy() for name, value in module.named_parameters()}
    layouts = stored_once(model, parameters)
    assert unmatched_without_excuse(module, layouts) == []

    errors = {}
    for shape, batch in zip(SHAPES, batches, strict=True):
        found = trainer.gradients(batch)
        expected = twin_gradients(module, batch)
        assert layouts.keys() - found.keys() == set()
        for name, layout in layouts.items():
            label = f"{layout.parameters[0]} ({name}) at {shape}"
            errors[label] = gradient_error(found[name], layout, expected)

    tolerance = gradient_tolerance(model)
    compared = sum(len(layout.parameters) for layout in layouts.values())
    worst = max(errors, key=errors.get)
    show(f"{errors[worst]:.1e} for {worst}; compared {compared} of {len(parameters)} parameters")
    assert {label: error for label, error in errors.items() if not error <= tolerance} == {}


def test_export_holds_the_trained_weights(model, trainer, batches, tmp_path, show):
    for batch in batches * 2:
        trainer.step(batch)
    tuned = tmp_path / "tuned.onnx"
    trainer.export(tuned)

    onnx.checker.check_model(tuned)
    before = graph_of(model)
    after = graph_of(tuned)
    assert after.input == before.input
    assert after.output == before.output
    worst = output_errors(trainer, batches, onnxruntime_logits(tuned, batches)).max()
    moved = output_errors(trainer, batches, onnxruntime_logits(model, batches)).min()
    show(f"{worst:.1e}, after training moved the outputs by {moved:.1e}")
    assert worst <= FORWARD_TOLERANCE
    # Otherwise the original weights could pass as the trained ones.
    assert moved > 10 * FORWARD_TOLERANCE


@pytest.mark.filterwarnings("error")
def test_the_gradient_model_runs_in_onnxruntime(model, trainer, batches, tmp_path, show):
    expected = [trainer.gradients(batch) for batch in batches]
    path = tmp_path / "gradients.onnx"
    whaam.grad(model, of=whaam.CrossEntropy("logits"), wrt=list(expected[0])).save(path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    errors = []
    for batch, gradients in zip(batches, expected, strict=True):
        outputs = session.run([f"grad/{name}" for name in gradients], batch)
        found = dict(zip(gradients, outputs, strict=True))
        errors += errors_beside_others(found, gradients).values()
    show(f"{np.max(errors):.1e}")
    assert np.max(errors) <= gradient_tolerance(model)


def test_every_kernel_of_a_step_is_tuned(trainer, batches):
    for batch in batches:
        names = {kernel["name"] for kernel in trainer.plan(batch)["kernels"]}
        assert names
        assert {name for name in names if name.startswith("reference:")} == set()
