"""Six more kinds of model: a detector, speech, an encoder-decoder, a decoder, a segmenter, Swin."""

import pytest
import whaam

from bench import twin
from bench.agreement import FORWARD_TOLERANCE, relative_error
from bench.checks.gradients import errors_beside_others, twin_gradients
from bench.checks.matching import stored_once
from bench.checks.outputs import onnxruntime_logits
from bench.checks.test_models import gradient_tolerance
from bench.job import inputs_of
from bench.workloads import make_batch
from bench.zoo import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_gradients_and_kernels(kind, model_file, show):
    path, batch = model_file(kind), make_batch(kind, 3, 21, seed=1)
    (expected,) = onnxruntime_logits(path, [batch])
    output_error = relative_error(whaam.Session(path).run(inputs_of(batch))["logits"], expected)

    module = twin.build(kind)
    parameters = {name: value.detach().numpy() for name, value in module.named_parameters()}
    layouts = stored_once(path, parameters, strict=False)
    trainer = whaam.Trainer(path, loss=whaam.CrossEntropy("logits"))
    found, expected = trainer.gradients(batch), twin_gradients(module, batch)
    expected = {
        name: own.of(expected) for name, own in layouts.items() if own.parameters[0] in expected
    }
    errors = errors_beside_others(found, expected)
    worst = max(errors, key=errors.get)

    trainer.step(batch)
    kernels = trainer._native.profile(whaam._arrays.pack(batch))["kernels"]
    plain = sum(k["seconds"] for k in kernels if k["name"].startswith(("reference:", "host:")))
    step = sum(kernel["seconds"] for kernel in kernels)
    show(
        f"outputs {output_error:.1e}; gradients {errors[worst]:.1e} for {worst}, of {len(errors)}"
        f" among {len(parameters)}; {plain / step:.1%} of a {step:.2f} s step on plain code"
    )
    assert output_error <= FORWARD_TOLERANCE
    assert len(errors) >= len(parameters) / 3
    assert errors[worst] <= gradient_tolerance(path)
