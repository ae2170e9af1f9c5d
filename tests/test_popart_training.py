"""PopART's optimisers against their formulas, and what it offers for half precision."""

from functools import partial

import numpy as np
import onnx
import pytest
import whaam.popart as popart
from helpers import normal, stored_weights
from popart_helpers import (
    GRADIENT,
    model_with_given_gradients,
    read_weight,
    run,
    session_of,
    sum_loss,
)

W = normal(3, 4)
# Six gradients for W, one after the other.
GRADIENTS = normal(6, 3, 4)


def optimizer_values(is_constant=True, **numbers):
    """An optimiser's first argument: ``eps=1`` becomes ``{"defaultEps": (1, is_constant)}``."""
    values = {}
    for name, number in numbers.items():
        has_prefix = name not in ("lossScaling", "nesterov")
        key = f"default{name[0].upper()}{name[1:]}" if has_prefix else name
        values[key] = (number, is_constant)
    return values


# PopART's formulas, with its names and defaults. Each yields the weight after each gradient.


def sgd(
    weight,
    gradients,
    learningRate=0.1,
    weightDecay=0,
    momentum=0,
    dampening=0,
    velocityScaling=1,
    nesterov=0,
):
    velocity = 0
    for gradient in gradients:
        gradient = gradient + weightDecay * weight
        velocity = momentum * velocity + velocityScaling * (1 - dampening) * gradient
        update = velocity / velocityScaling
        if nesterov:
            update = gradient + momentum * update
        weight = weight - learningRate * update
        yield weight


def adam(
    weight,
    gradients,
    mode="Adam",
    is_l2=False,
    learningRate=0.1,
    weightDecay=0,
    beta1=0.9,
    beta2=0.999,
    eps=1e-6,
    maxWeightNorm=10,
):
    first_moment = 0
    second_moment = 0
    corrects_bias = not mode.endswith("NoBias")
    for step, gradient in enumerate(gradients, 1):
        if is_l2:
            gradient = gradient + weightDecay * weight
        first_correction = 1 - beta1**step if corrects_bias else 1
        second_correction = 1 - beta2**step if corrects_bias else 1

        first_moment = beta1 * first_moment + (1 - beta1) * gradient
        if mode == "AdaMax":
            second_moment = np.maximum(beta2 * second_moment, abs(gradient))
            magnitude = second_moment
        else:
            second_moment = beta2 * second_moment + (1 - beta2) * gradient * gradient
            magnitude = np.sqrt(second_moment / second_correction)

        update = first_moment / first_correction / (magnitude + eps)
        if not is_l2:
            update = update + weightDecay * weight
        weight_norm = min(np.linalg.norm(weight), maxWeightNorm)
        if mode.startswith("Lamb") and weight_norm > 0:
            update = update * weight_norm / np.linalg.norm(update)
        weight = weight - learningRate * update
        yield weight


def adaptive(
    weight,
    gradients,
    mode,
    is_l2=False,
    is_tensorflow=False,
    learningRate=0.01,
    weightDecay=0,
    alpha=0.99,
    momentum=0,
    eps=1e-6,
):
    def moving_average(average, value):
        return alpha * average + (1 - alpha) * value

    squares = 1.0 if is_tensorflow else 0.0
    mean_gradient = 0
    squared_updates = 0
    velocity = 0
    for gradient in gradients:
        decay = weightDecay * weight
        if is_l2:
            gradient = gradient + decay
            decay = 0

        if mode == "AdaGrad":
            squares = squares + gradient**2
        else:
            squares = moving_average(squares, gradient**2)
        variance = squares
        if mode == "CenteredRMSProp":
            mean_gradient = moving_average(mean_gradient, gradient)
            variance = squares - mean_gradient**2

        if mode == "AdaDelta":
            update = gradient * np.sqrt(squared_updates + eps) / np.sqrt(squares + eps)
            squared_updates = moving_average(squared_updates, update**2)
        elif is_tensorflow:
            update = gradient / np.sqrt(variance + eps)
        else:
            update = gradient / (np.sqrt(variance) + eps)

        if is_tensorflow and momentum:
            # TensorFlow applies the learning rate before the momentum.
            velocity = momentum * velocity + learningRate * update
            weight = weight - (velocity + decay)
        else:
            velocity = momentum * velocity + update
            weight = weight - learningRate * (velocity + decay)
        yield weight


# Each case is an optimiser's class with its modes, its formula, and the numbers that both get.

L2 = popart.WeightDecayMode.L2Regularization


def sgd_cases():
    every_number = {"weightDecay": 0.1, "momentum": 0.8, "dampening": 0.3, "velocityScaling": 4}
    without_momentum = {"weightDecay": 0.1, "dampening": 0.3}
    for numbers in [{}, without_momentum, every_number, every_number | {"nesterov": 1}]:
        for form in popart.SGDAccumulatorAndMomentum:
            yield partial(popart.SGD, accumulatorAndMomentum=form), sgd, numbers


def adam_cases():
    numbers = {"weightDecay": 0.1, "beta1": 0.7, "beta2": 0.8, "eps": 0.01, "maxWeightNorm": 2}
    for mode in popart.AdamMode:
        optimizer = partial(popart.Adam, mode=mode)
        formula = partial(adam, mode=mode.name)
        yield optimizer, formula, {}
        yield partial(optimizer, scaled_optimizer_state=True), formula, numbers
        yield partial(optimizer, weight_decay_mode=L2), partial(formula, is_l2=True), numbers


def adaptive_cases():
    numbers = {"weightDecay": 0.1, "alpha": 0.8, "momentum": 0.5, "eps": 0.01}
    for mode in popart.AdaptiveMode:
        optimizer = partial(popart.Adaptive, mode=mode)
        formula = partial(adaptive, mode=mode.name)
        yield optimizer, formula, {}
        yield optimizer, formula, numbers
        yield partial(optimizer, weight_decay_mode=L2), partial(formula, is_l2=True), numbers
        if "RMSProp" in mode.name:
            optimizer = partial(optimizer, rmsprop_tf_variant=True)
            formula = partial(formula, is_tensorflow=True)
            yield optimizer, formula, numbers
            yield optimizer, formula, {"weightDecay": 0.1}


@pytest.mark.parametrize(
    ("make_optimizer", "formula", "numbers"), [*sgd_cases(), *adam_cases(), *adaptive_cases()]
)
def test_each_mode_matches_its_formula_and_resumes(make_optimizer, formula, numbers, tmp_path):
    builder, loss = model_with_given_gradients(w=W)
    expected = list(formula(W.astype(float), GRADIENTS, **numbers))
    # Neither a loss scale, nor numbers that the compiler cannot fold, may change the result.
    for values in (
        optimizer_values(**numbers),
        optimizer_values(is_constant=False, lossScaling=8, **numbers),
    ):
        optimizer = make_optimizer(values)
        session = session_of(builder, ["w"], loss, optimizer, steps=3)
        first_steps = run(session, dw=GRADIENTS[:3])["w"]
        np.testing.assert_allclose(first_steps, expected[:3], rtol=1e-5, atol=1e-6)

        session.modelToHost(tmp_path / "saved.onnx")
        resumed = session_of(tmp_path / "saved.onnx", ["w"], loss, optimizer, steps=3)
        later_steps = run(session, dw=GRADIENTS[3:])["w"]
        np.testing.assert_allclose(later_steps, expected[3:], rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(run(resumed, dw=GRADIENTS[3:])["w"], later_steps)


def test_a_saved_model_has_the_state_under_poparts_names(tmp_path):
    builder, loss = model_with_given_gradients(w=W)
    optimizer = popart.Adam(optimizer_values(lossScaling=4))
    session = session_of(builder, ["Accl1___w", "Step___w", GRADIENT + "w"], loss, optimizer)
    anchors = run(session, dw=GRADIENTS[0])
    session.modelToHost(tmp_path / "saved.onnx")
    saved = stored_weights(onnx.load(tmp_path / "saved.onnx"))

    assert list(saved) == ["w", "Accl1___w", "Accl2___w", "Step___w"]
    for tensors in (saved, anchors):
        assert tensors["Step___w"] == 1
        np.testing.assert_allclose(tensors["Accl1___w"], GRADIENTS[0] / 10, rtol=1e-6)
    # Unlike the first moment, the anchored gradient still has the loss scale in it.
    np.testing.assert_array_equal(anchors[GRADIENT + "w"], GRADIENTS[0] * 4)


def test_specific_values_and_updates_while_running():
    def make_optimizer(rate, momentum=0.5):
        changeable = optimizer_values(is_constant=False, learningRate=rate)
        optimizer = popart.SGD(changeable | optimizer_values(momentum=momentum))
        optimizer.insertSpecific("v", {"learningRate": (2 * rate, False), "momentum": (0, True)})
        return optimizer

    builder, loss = model_with_given_gradients(w=W, v=W)
    session = session_of(builder, ["w", "v"], loss, make_optimizer(0.1))
    gradient = GRADIENTS[0]
    run(session, dw=gradient, dv=gradient)
    session.updateOptimizerFromHost(make_optimizer(0.3))
    for refused, message in [
        (make_optimizer(0.3, momentum=0.6), "momentum is constant"),
        (popart.Adam({}), "its kind"),
        (popart.SGD({}), "specific values"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            session.updateOptimizerFromHost(refused)

    found = run(session, dw=gradient, dv=gradient)
    np.testing.assert_allclose(found["w"], W - (0.1 + 0.3 * 1.5) * gradient, atol=1e-6)
    np.testing.assert_allclose(found["v"], W - (0.2 + 0.6) * gradient, atol=1e-6)


@pytest.mark.parametrize("optimizer_class", [popart.SGD, popart.Adam, popart.Adaptive])
@pytest.mark.parametrize("group", [["u", "v"], None])
def test_clipping_is_of_the_unscaled_gradients_of_a_group(optimizer_class, group):
    def weights_after(gradients, **settings):
        builder, loss = model_with_given_gradients(u=W, v=W, w=W)
        # Without a large eps, an adaptive update would hardly depend on the gradient's size.
        numbers = {"momentum": 0.5} if optimizer_class is popart.SGD else {"eps": 1}
        optimizer = optimizer_class(optimizer_values(lossScaling=16, **numbers), **settings)
        session = session_of(builder, ["u", "v", "w"], loss, optimizer, steps=2)
        du, dv, dw = gradients
        return list(run(session, du=du, dv=dv, dw=dw).values())

    # For each of three weights, a step whose norm is above the limit and one that is below it.
    max_norm = 2
    gradients = GRADIENTS.reshape(3, 2, 3, 4) * np.float32([1, 0.01])[:, None, None]
    group_size = 3 if group is None else len(group)
    clipped = gradients.copy()
    clipped[:group_size, 0] *= max_norm / np.linalg.norm(gradients[:group_size, 0])

    found = weights_after(gradients, clip_norm_settings=[popart.ClipNormSettings(group, max_norm)])
    np.testing.assert_allclose(found, weights_after(clipped), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize("mean_strategy", [None, *popart.MeanReductionStrategy])
def test_micro_batches_and_replicas_make_one_step(replicas, accumulation, mean_strategy):
    gradients = normal(2, accumulation, replicas, 3, 4)
    options = {"replicas": replicas, "accumulation": accumulation}
    if mean_strategy is None:
        reduced = gradients.sum((1, 2))
    else:
        reduced = gradients.mean((1, 2))
        options["accumulationAndReplicationReductionType"] = popart.ReductionType.Mean
        options["meanAccumulationAndReplicationReductionStrategy"] = mean_strategy

    builder, loss = model_with_given_gradients(w=W)
    optimizer = popart.SGD(optimizer_values(momentum=0.9))
    session = session_of(builder, [GRADIENT + "w"], loss, optimizer, steps=2, **options)
    np.testing.assert_array_equal(run(session, dw=gradients)[GRADIENT + "w"], gradients.squeeze())
    *_, expected = sgd(W, reduced, momentum=0.9)
    np.testing.assert_allclose(read_weight(session, "w"), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("group_type", "groups"),
    [
        ("Consecutive", [[0, 1], [2, 3]]),
        ("Orthogonal", [[0, 2], [1, 3]]),
        ("Ungrouped", [[0], [1], [2], [3]]),
    ],
)
def test_groups_of_replicas_have_their_own_weights(group_type, groups, tmp_path):
    initial = normal(len(groups), 3)
    gradients = normal(4, 3, seed=1)
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType[group_type], 2))
    builder, loss = model_with_given_gradients(settings, w=initial)
    optimizer = popart.SGD(optimizer_values(momentum=0.5))

    session = session_of(builder, [], loss, optimizer, replicas=4)
    run(session, dw=gradients)
    session.modelToHost(tmp_path / "saved.onnx")
    resumed = session_of(tmp_path / "saved.onnx", [], loss, optimizer, replicas=4)
    run(resumed, dw=gradients)

    # At a rate of 0.1, the velocity is once the group's gradient and then 1.5 times.
    expected = initial - 0.25 * gradients[groups].sum(1)
    np.testing.assert_allclose(read_weight(resumed, "w", initial.shape), expected, atol=1e-6)


def test_a_failed_step_leaves_nothing_accumulated():
    builder, loss = model_with_given_gradients(w=W)
    session = session_of(builder, [], loss, accumulation=2, enableFloatingPointChecks=True)
    with pytest.raises(popart.popart_exception, match="NaN"):
        run(session, dw=np.stack([GRADIENTS[0], W * np.nan]))
    run(session, dw=GRADIENTS[:2])
    expected = W - 0.1 * GRADIENTS[:2].sum(0)
    np.testing.assert_allclose(read_weight(session, "w"), expected, atol=1e-6)


def half_model():
    """A builder and its loss. The gradient of ``w`` is multiplied by 1e-4, and then by ``x``."""
    builder = popart.Builder()
    ops = builder.aiOnnx
    w = builder.addInitializedInputTensor(np.zeros(4, np.float16), "w")
    x = builder.addInputTensor("FLOAT16", [4], "x")
    y = ops.mul([ops.mul([w, x]), ops.constant(np.float16([1e-4]))])
    return builder, sum_loss(builder, y)


@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (4096, -1e-2)])
def test_a_loss_scale_saves_small_gradients(scale, expected):
    builder, loss = half_model()
    session = session_of(builder, ["w"], loss, popart.ConstSGD(1e6, 0, scale))
    # The gradient is 1e-8, which is 0 in half precision.
    found = run(session, x=np.full(4, 1e-4, np.float16))["w"]
    np.testing.assert_allclose(found, np.full(4, expected, np.float16), rtol=1e-2, strict=True)


def test_an_automatic_scale_rises_and_skips_a_step_that_overflows():
    builder, loss = half_model()
    loss = builder.aiGraphcore.scale([loss], 64)
    builder.addOutputTensor(loss)
    session = session_of(
        builder,
        ["w", "finalLossScale"],
        loss,
        popart.ConstSGD(1, 0, 32),
        steps=6,
        automaticLossScalingSettings=popart.AutomaticLossScalingSettings(True),
    )
    x = np.ones((6, 4), np.float16)
    x[3] = 60_000
    # Times 64, a scale of 128 reaches an eighth of the largest half.
    assert run(session, x=x)["finalLossScale"].tolist() == [32, 64, 128, 64, 32, 64]

    session.weightsFromHost()
    x[3] = np.inf
    weights = run(session, x=x)["w"][:, 0]
    assert np.isfinite(weights).all()
    assert weights[1] > weights[2] == weights[3] > weights[4]


def test_stochastic_rounding_is_unbiased_and_repeats_with_its_seed():
    # In each row, the update is less than half the gap between two neighbouring halves.
    initial = np.repeat(np.float16([1, -3e-6, 2047]), 2000).reshape(3, -1)
    gradients = np.repeat(np.float16([-1e-1, 1e-5, -250]), 2000).reshape(3, -1)
    builder, loss = model_with_given_gradients(w=initial)

    def weights_after_a_step(seed, **options):
        session = session_of(builder, ["w"], loss, popart.ConstSGD(1e-3), **options)
        session.setRandomSeed(seed)
        return run(session, dw=gradients)["w"]

    np.testing.assert_array_equal(weights_after_a_step(1), initial)

    rounded = weights_after_a_step(1, enableStochasticRounding=True)
    mean_change = (rounded - initial).mean(axis=1, dtype=float)
    np.testing.assert_allclose(mean_change, -1e-3 * gradients[:, 0].astype(float), rtol=0.2)
    assert [len(set(row)) for row in rounded] == [2, 2, 2]
    assert (rounded == weights_after_a_step(1, enableStochasticRounding=True)).all()
    assert (rounded != weights_after_a_step(2, enableStochasticRounding=True)).any()


def test_state_is_kept_in_the_types_asked_for():
    builder, loss = model_with_given_gradients(w=W.astype(np.float16))
    optimizer = popart.Adam(
        {}, accum_type=popart.DataType.FLOAT, accl1_type=popart.DataType.FLOAT16
    )
    session = session_of(builder, ["w"], loss, optimizer, steps=3, accumulation=2)
    types = [session.getInfo(name).data_type() for name in ("Accum___w", "Accl1___w", "Accl2___w")]
    assert types == ["FLOAT", "FLOAT16", "FLOAT"]

    # The second micro-batch of each step updates the weight.
    found = run(session, dw=GRADIENTS.astype(np.float16))["w"][:, 1]
    expected = list(adam(W, GRADIENTS.reshape(3, 2, 3, 4).sum(1)))
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda: popart.SGD({"learningRate": (1, True)}), "no value 'learningRate'"),
        (lambda: popart.Adam(optimizer_values(beta1=1)), "beta1 must be from 0 up to 1"),
        (lambda: popart.ConstSGD(-1), "learningRate must be at least 0"),
        (lambda: popart.SGD({}, [popart.ClipNormSettings(["v"], 1)]), "'v', which is no weight"),
        (
            lambda: popart.SGD(optimizer_values(momentum=0.5), accl1Type=popart.DataType.INT32),
            "int32",
        ),
    ],
)
def test_bad_settings_are_named(make_optimizer, message):
    builder, loss = model_with_given_gradients(w=W)
    with pytest.raises(popart.popart_exception, match=message):
        session_of(builder, [], loss, make_optimizer())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_loss_has_integer_gradients(dtype):
    builder = popart.Builder()
    ops = builder.aiOnnx
    x = builder.addInputTensor(np.dtype(dtype), [5], "x")
    factors = builder.addInitializedInputTensor(np.array([2, -3], dtype), "factors")
    # The indices are made from x too, and must pass no gradient to it.
    indices = ops.gather([x, ops.constant(np.int32([1, 1]))])
    picked = ops.gather([x, indices])
    halves = ops.div([picked, ops.constant(np.array(2, dtype))])
    [median, _] = builder.aiGraphcore.reducemedian([x], keepdims=0)
    products = ops.mul([ops.mul([halves, picked]), factors])
    loss = ops.add([sum_loss(builder, products), ops.mul([median, median])])

    anchors = [loss, *(GRADIENT + name for name in (x, factors, halves))]
    session = session_of(builder, anchors, loss, enableFloatingPointChecks=True)
    found = run(session, x=np.array([9, 4, -1, 5, 7], dtype))
    # The median is 5, and both picked elements are the 7, whose half is rounded to 3. So the
    # gradient of the 7 is (2 - 3) * (3 + 7 / 2), which is rounded towards zero.
    for name, expected in zip(anchors, [4, [0, 0, 0, 10, -6], [21, 21], [14, -21]], strict=True):
        np.testing.assert_array_equal(found[name], np.int32(expected), strict=True)


def test_an_integer_loss_trains_floats_through_a_cast():
    builder = popart.Builder()
    builder.addInitializedInputTensor(np.float32([2.5, -1.5]), "w")
    rounded = builder.aiOnnx.cast(["w"], "INT32")
    loss = sum_loss(builder, builder.aiOnnx.mul([rounded, rounded]))
    session = session_of(builder, [loss], loss, popart.ConstSGD(0.25, loss_scaling=8))
    assert run(session)[loss] == 5
    assert read_weight(session, "w").tolist() == [1.5, -1]


def test_losses_without_a_gradient_are_named():
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", [], "x")
    condition = builder.addInputTensor("BOOL", [])
    branch = builder.createSubgraphBuilder()
    branch.addOutputTensor(branch.aiOnnx.neg([x]))
    [branched] = builder.aiOnnx.logical_if([condition], 1, branch, branch)
    messages = {
        condition: "must be one number",
        builder.aiOnnx.cast([x], "FLOAT"): "only for floats, and 'x' is int32",
        branched: "through a loop or a branch",
    }
    for loss, message in messages.items():
        with pytest.raises(popart.popart_exception, match=message):
            session_of(builder, [GRADIENT + x], loss)
