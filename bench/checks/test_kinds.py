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
    path = model_file(kind)
    batch = make_batch(kind, 3, 21, seed=1)
    logits = whaam.Session(path).run(inputs_of(batch))["logits"]
    (expected_logits,) = onnxruntime_logits(path, [batch])
    output_error = relative_error(logits, expected_logits)

    module = twin.build(kind)
    parameters = {name: value.detach().numpy() for name, value in module.named_parameters()}
    layouts = stored_once(path, parameters, strict=False)
    trainer = whaam.Trainer(path, loss=whaam.CrossEntropy("logits"))
    references = twin_gradients(module, batch)
    expected_gradients = {
        name: layout.of(references)
        for name, layout in layouts.items()
        if layout.parameters[0] in references
    }
    errors = errors_beside_others(trainer.gradients(batch), expected_gradients)
    worst = max(errors, key=errors.get)

    trainer.step(batch)
    kernels = trainer._native.profile(whaam._arrays.pack(batch))["kernels"]
    untuned = [kernel for kernel in kernels if kernel["name"].startswith(("reference:", "host:"))]
    untuned_s = sum(kernel["seconds"] for kernel in untuned)
    step_s = sum(kernel["seconds"] for kernel in kernels)
    show(
        f"outputs {output_error:.1e}; gradients {errors[worst]:.1e} for {worst}, of {len(errors)}"
        f" among {len(parameters)}; {untuned_s / step_s:.1%} of a {step_s:.2f} s step untuned"
    )
    assert output_error <= FORWARD_TOLERANCE
    assert len(errors) >= len(parameters) / 3
    assert errors[worst] <= gradient_tolerance(path)
