"""PopART's optimisers against their formulas, and what it offers for half precision."""

import numpy as np
import onnx
import pytest
import whaam.popart as popart
from helpers import normal, stored_weights
from popart_helpers import GRADIENT, read, run, session_of, weighted

W, GRADIENTS = normal(3, 4), normal(6, 3, 4)
L2, MEAN = popart.WeightDecayMode.L2Regularization, popart.ReductionType.Mean


def values(is_constant=True, **numbers):
    plain = ("lossScaling", "nesterov")
    return {
        name if name in plain else f"default{name[0].upper()}{name[1:]}": (number, is_constant)
        for name, number in numbers.items()
    }


def sgd(
    w,
    gradients,
    learningRate=0.1,
    weightDecay=0,
    momentum=0,
    dampening=0,
    velocityScaling=1,
    nesterov=0,
):
    v = 0
    for g in gradients:
        d = g + weightDecay * w
        v = momentum * v + velocityScaling * (1 - dampening) * d
        w = w - learningRate * (
            d + momentum * v / velocityScaling if nesterov else v / velocityScaling
        )
        yield w


def adam(
    w,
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
    m = v = 0
    for t, g in enumerate(gradients, 1):
        g = g + is_l2 * weightDecay * w
        m = beta1 * m + (1 - beta1) * g
        v = np.maximum(beta2 * v, abs(g)) if mode == "AdaMax" else beta2 * v + (1 - beta2) * g * g
        first, second = (1, 1) if mode.endswith("NoBias") else (1 - beta1**t, 1 - beta2**t)
        u = (
            m / first / ((v if mode == "AdaMax" else np.sqrt(v / second)) + eps)
            + (not is_l2) * weightDecay * w
        )
        if mode.startswith("Lamb") and (norm := min(np.linalg.norm(w), maxWeightNorm)):
            u = u * norm / np.linalg.norm(u)
        w = w - learningRate * u
        yield w


def adaptive(
    w,
    gradients,
    mode,
    is_l2=False,
    is_tf=False,
    learningRate=0.01,
    weightDecay=0,
    alpha=0.99,
    momentum=0,
    eps=1e-6,
):
    a, c, b = float(is_tf), 0, 0
    for g in gradients:
        g, decay = g + is_l2 * weightDecay * w, (not is_l2) * weightDecay * w
        a = a + g * g if mode == "AdaGrad" else alpha * a + (1 - alpha) * g * g
        c = alpha * c + (1 - alpha) * g if mode == "CenteredRMSProp" else c
        variance = a - c * c if mode == "CenteredRMSProp" else a
        u = g / (np.sqrt(variance + eps) if is_tf else np.sqrt(variance) + eps)
        if mode == "AdaDelta":
            u = g * np.sqrt(c + eps) / np.sqrt(a + eps)
            c = alpha * c + (1 - alpha) * u * u
        is_early = is_tf and momentum
        b = momentum * b + u * (learningRate if is_early else 1)
        w = w - (b + decay) * (1 if is_early else learningRate)
        yield w


def optimizers():
    """Each makes the optimiser from further values, and gives its weights after each gradient."""
    heavy = {"weightDecay": 0.1, "momentum": 0.8, "dampening": 0.3, "velocityScaling": 4}
    for numbers in [{}, {"weightDecay": 0.1, "dampening": 0.3}, heavy, heavy | {"nesterov": 1}]:
        for form in popart.SGDAccumulatorAndMomentum:
            yield popart.SGD, {"accumulatorAndMomentum": form}, numbers, sgd, {}
    for mode in popart.AdamMode:
        numbers = {"weightDecay": 0.1, "beta1": 0.7, "beta2": 0.8, "eps": 0.01, "maxWeightNorm": 2}
        yield popart.Adam, {"mode": mode}, {}, adam, {"mode": mode.name}
        yield (
            popart.Adam,
            {"mode": mode, "scaled_optimizer_state": True},
            numbers,
            adam,
            {"mode": mode.name},
        )
        yield (
            popart.Adam,
            {"mode": mode, "weight_decay_mode": L2},
            numbers,
            adam,
            {"mode": mode.name, "is_l2": True},
        )
    for mode in popart.AdaptiveMode:
        numbers = {"weightDecay": 0.1, "alpha": 0.8, "momentum": 0.5, "eps": 0.01}
        yield popart.Adaptive, {"mode": mode}, {}, adaptive, {"mode": mode.name}
        yield popart.Adaptive, {"mode": mode}, numbers, adaptive, {"mode": mode.name}
        yield (
            popart.Adaptive,
            {"mode": mode, "weight_decay_mode": L2},
            numbers,
            adaptive,
            {"mode": mode.name, "is_l2": True},
        )
        for own in (numbers, {"weightDecay": 0.1}) if "RMS" in mode.name else ():
            yield (
                popart.Adaptive,
                {"mode": mode, "rmsprop_tf_variant": True},
                own,
                adaptive,
                {"mode": mode.name, "is_tf": True},
            )


@pytest.mark.parametrize(("kind", "modes", "numbers", "formula", "variant"), list(optimizers()))
def test_each_mode_matches_its_formula_and_resumes(
    kind, modes, numbers, formula, variant, tmp_path
):
    (b, loss), wanted = (
        weighted(w=W),
        list(formula(W.astype(float), GRADIENTS, **variant, **numbers)),
    )
    for extra in ({}, {"lossScaling": 8, "is_constant": False}):
        optimizer = kind(values(**numbers, **extra), **modes)
        session = session_of(b, ["w"], loss, optimizer, steps=3)
        np.testing.assert_allclose(run(session, dw=GRADIENTS[:3])["w"], wanted[:3], 1e-5, 1e-6)
        session.modelToHost(tmp_path / "saved.onnx")
        resumed = session_of(tmp_path / "saved.onnx", ["w"], loss, optimizer, steps=3)
        later = [run(own, dw=GRADIENTS[3:])["w"] for own in (session, resumed)]
        np.testing.assert_allclose(later[0], wanted[3:], 1e-5, 1e-6)
        np.testing.assert_array_equal(*later)


def test_a_saved_model_has_the_state_under_poparts_names(tmp_path):
    b, loss = weighted(w=W)
    session = session_of(
        b, ["Accl1___w", "Step___w", GRADIENT + "w"], loss, popart.Adam(values(lossScaling=4))
    )
    anchors = run(session, dw=GRADIENTS[0])
    session.modelToHost(tmp_path / "saved.onnx")
    saved = stored_weights(onnx.load(tmp_path / "saved.onnx"))
    assert list(saved) == ["w", "Accl1___w", "Accl2___w", "Step___w"]
    assert saved["Step___w"] == anchors["Step___w"] == 1
    np.testing.assert_allclose(
        [saved["Accl1___w"], anchors["Accl1___w"]], [GRADIENTS[0] / 10] * 2, 1e-6
    )
    np.testing.assert_array_equal(anchors[GRADIENT + "w"], GRADIENTS[0] * 4)


def test_specific_values_and_updates_while_running():
    def optimizer(rate, momentum=0.5):
        made = popart.SGD(values(False, learningRate=rate) | values(momentum=momentum))
        made.insertSpecific("v", {"learningRate": (2 * rate, False), "momentum": (0, True)})
        return made

    b, loss = weighted(w=W, v=W)
    session, g = session_of(b, ["w", "v"], loss, optimizer(0.1)), GRADIENTS[0]
    run(session, dw=g, dv=g)
    session.updateOptimizerFromHost(optimizer(0.3))
    for refused, message in [
        (optimizer(0.3, 0.6), "momentum is constant"),
        (popart.Adam({}), "its kind"),
        (popart.SGD({}), "specific values"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            session.updateOptimizerFromHost(refused)
    found = run(session, dw=g, dv=g)
    np.testing.assert_allclose(
        [found["w"], found["v"]], [W - (0.1 + 0.3 * 1.5) * g, W - 0.8 * g], atol=1e-6
    )


@pytest.mark.parametrize("kind", [popart.SGD, popart.Adam, popart.Adaptive])
@pytest.mark.parametrize("names", [["u", "v"], None])
def test_clipping_is_of_the_unscaled_gradients_of_a_group(kind, names):
    def weights(gradients, **settings):
        b, loss = weighted(u=W, v=W, w=W)
        numbers = {"momentum": 0.5} if kind is popart.SGD else {"eps": 1}
        session = session_of(
            b, [*"uvw"], loss, kind(values(lossScaling=16, **numbers), **settings), steps=2
        )
        return list(run(session, **dict(zip(["du", "dv", "dw"], gradients, strict=True))).values())

    gradients = GRADIENTS.reshape(3, 2, 3, 4) * np.float32([1, 0.01])[:, None, None]
    clipped, count = gradients.copy(), len(names or "uvw")
    clipped[:count, 0] *= 2 / np.linalg.norm(gradients[:count, 0])
    found = weights(gradients, clip_norm_settings=[popart.ClipNormSettings(names, 2)])
    np.testing.assert_allclose(found, weights(clipped), 1e-5, 1e-6)


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 3), (3, 1), (2, 3)])
@pytest.mark.parametrize("strategy", [None, *popart.MeanReductionStrategy])
def test_micro_batches_and_replicas_make_one_step(replicas, accumulation, strategy):
    gradients = normal(2, accumulation, replicas, 3, 4)
    mean = (
        {}
        if strategy is None
        else {
            "accumulationAndReplicationReductionType": MEAN,
            "meanAccumulationAndReplicationReductionStrategy": strategy,
        }
    )
    b, loss = weighted(w=W)
    session = session_of(
        b,
        [GRADIENT + "w"],
        loss,
        popart.SGD(values(momentum=0.9)),
        2,
        replicas=replicas,
        accumulation=accumulation,
        **mean,
    )
    np.testing.assert_array_equal(run(session, dw=gradients)[GRADIENT + "w"], gradients.squeeze())
    reduced = gradients.mean((1, 2)) if mean else gradients.sum((1, 2))
    np.testing.assert_allclose(read(session, "w"), [*sgd(W, reduced, momentum=0.9)][-1], 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [
        ("Consecutive", [[0, 1], [2, 3]]),
        ("Orthogonal", [[0, 2], [1, 3]]),
        ("Ungrouped", [[0], [1], [2], [3]]),
    ],
)
def test_groups_of_replicas_have_their_own_weights(kind, groups, tmp_path):
    first, gradients = normal(len(groups), 3), normal(4, 3, seed=1)
    b, loss = weighted(
        w=(first, popart.VariableSettings(popart.CommGroup(popart.CommGroupType[kind], 2)))
    )
    optimizer = popart.SGD(values(momentum=0.5))
    session = session_of(b, [], loss, optimizer, replicas=4)
    run(session, dw=gradients)
    session.modelToHost(tmp_path / "saved.onnx")
    session = session_of(tmp_path / "saved.onnx", [], loss, optimizer, replicas=4)
    run(session, dw=gradients)
    np.testing.assert_allclose(
        read(session, "w", first.shape), first - 0.25 * gradients[groups].sum(1), atol=1e-6
    )


def test_a_failed_step_leaves_nothing_accumulated():
    b, loss = weighted(w=W)
    session = session_of(b, [], loss, accumulation=2, enableFloatingPointChecks=True)
    with pytest.raises(popart.popart_exception, match="NaN"):
        run(session, dw=np.stack([GRADIENTS[0], W * np.nan]))
    run(session, dw=GRADIENTS[:2])
    np.testing.assert_allclose(read(session, "w"), W - 0.1 * GRADIENTS[:2].sum(0), atol=1e-6)


def half_model():
    """The gradient of ``w`` passes through a product with 1e-4, and then one with ``x``."""
    b = popart.Builder()
    w, x = (
        b.addInitializedInputTensor(np.zeros(4, np.float16), "w"),
        b.addInputTensor("FLOAT16", [4], "x"),
    )
    y = b.aiOnnx.mul([b.aiOnnx.mul([w, x]), b.aiOnnx.constant(np.float16([1e-4]))])
    return b, b.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


@pytest.mark.parametrize(("scale", "moved"), [(1, 0), (4096, -1e-2)])
def test_a_loss_scale_saves_small_gradients(scale, moved):
    b, loss = half_model()
    found = run(
        session_of(b, ["w"], loss, popart.ConstSGD(1e6, 0, scale)), x=np.full(4, 1e-4, np.float16)
    )["w"]
    np.testing.assert_allclose(found, np.full(4, moved, np.float16), 1e-2, strict=True)


def test_an_automatic_scale_rises_and_skips_a_step_that_overflows():
    (b, loss), x = half_model(), np.ones((6, 4), np.float16)
    x[3] = 60_000
    b.addOutputTensor(loss := b.aiGraphcore.scale([loss], 64))
    automatic = popart.AutomaticLossScalingSettings(True)
    session = session_of(
        b,
        ["w", "finalLossScale"],
        loss,
        popart.ConstSGD(1, 0, 32),
        6,
        automaticLossScalingSettings=automatic,
    )
    found = run(session, x=x)
    # Times 64, a scale of 128 reaches an eighth of the largest half.
    assert found["finalLossScale"].tolist() == [32, 64, 128, 64, 32, 64]
    session.weightsFromHost()
    found = run(session, x=x * np.float16([1, 1, 1, np.inf, 1, 1])[:, None])["w"][:, 0]
    assert np.isfinite(found).all()
    assert found[1] > found[2] == found[3] > found[4]


def test_stochastic_rounding_is_unbiased_and_repeats_with_its_seed():
    first = np.repeat(np.float16([1, -3e-6, 2047]), 2000).reshape(3, -1)
    gradients = np.repeat(np.float16([-1e-1, 1e-5, -250]), 2000).reshape(3, -1)
    b, loss = weighted(w=first)

    def step(seed, **options):
        session = session_of(b, ["w"], loss, popart.ConstSGD(1e-3), **options)
        session.setRandomSeed(seed)
        return run(session, dw=gradients)["w"]

    rounded = step(1, enableStochasticRounding=True)
    np.testing.assert_array_equal(step(1), first)
    np.testing.assert_allclose(
        (rounded - first).mean(1, float), -1e-3 * gradients[:, 0].astype(float), 0.2
    )
    assert [len(set(row)) for row in rounded] == [2, 2, 2]
    assert (rounded == step(1, enableStochasticRounding=True)).all()
    assert (rounded != step(2, enableStochasticRounding=True)).any()


def test_state_is_kept_in_the_types_asked_for():
    b, loss = weighted(w=W.astype(np.float16))
    optimizer = popart.Adam(
        {}, accum_type=popart.DataType.FLOAT, accl1_type=popart.DataType.FLOAT16
    )
    session = session_of(b, ["w"], loss, optimizer, 3, accumulation=2)
    types = [session.getInfo(f"{prefix}___w").data_type() for prefix in ("Accum", "Accl1", "Accl2")]
    assert types == ["FLOAT", "FLOAT16", "FLOAT"]
    found = run(session, dw=GRADIENTS.astype(np.float16))["w"][:, 1]
    np.testing.assert_allclose(found, [*adam(W, GRADIENTS.reshape(3, 2, 3, 4).sum(1))], atol=5e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.SGD({"learningRate": (1, True)}), "no value 'learningRate'"),
        (lambda: popart.Adam(values(beta1=1)), "beta1 must be from 0 up to 1"),
        (lambda: popart.ConstSGD(-1), "learningRate must be at least 0"),
        (lambda: popart.SGD({}, [popart.ClipNormSettings(["v"], 1)]), "'v', which is no weight"),
        (lambda: popart.SGD(values(momentum=0.5), accl1Type=popart.DataType.INT32), "int32"),
    ],
)
def test_bad_settings_are_named(make, message):
    b, loss = weighted(w=W)
    with pytest.raises(popart.popart_exception, match=message):
        session_of(b, [], loss, make())
