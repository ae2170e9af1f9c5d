"""The domain ai.graphcore against NumPy, and its gradients against NumPy's finite differences."""

import itertools
import math

import numpy as np
import onnx
import pytest
import whaam
import whaam.popart as popart
from helpers import normal
from popart_helpers import GRADIENT, run, session_of

SUM, MEAN, NONE = popart.ReductionType
X, Y, CUBE = normal(3, 4), normal(3, 4, seed=1), normal(2, 4, 5)
BITS = np.array([5, -3, 0, 1 << 20], np.int32)


def ints(*values, dtype=np.uint32):
    return np.array(values, dtype)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def batch_norm(x, scale, bias, mean, variance):
    own, spread = x.mean((0, 2)), x.var((0, 2))
    y = (x - own[:, None]) / np.sqrt(spread[:, None] + 1e-5) * scale[:, None] + bias[:, None]
    unbiased = x.var((0, 2), ddof=1)
    return y, mean * 0.9 + own * 0.1, variance * 0.9 + unbiased * 0.1, own, unbiased


def group_norm(x, scale, bias, groups):
    rows = x.reshape(len(x) * groups, -1)
    inverse = 1 / np.sqrt(rows.var(1) + 1e-5)
    y = ((rows - rows.mean(1)[:, None]) * inverse[:, None]).reshape(x.shape)
    return (y.T.swapaxes(-1, -2) * scale + bias).swapaxes(-1, -2).T, rows.mean(1), inverse


def convolutions(x, w, bias, line, taps):
    patches = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)]), (2, 2), (2, 3)
    )
    first = np.einsum("nchwij,ocij->nohw", patches[:, :, ::2], w) + bias[:, None, None]
    spread = np.zeros(2 * line.size - 1)
    spread[::2] = line.ravel()
    return first, np.pad(np.correlate(spread, taps.ravel()), (1, 2))[None, None]


def lstm(x, weights, bias, state, lengths=None):
    (h, c), outputs = state, []
    for step, own in enumerate(x):
        f, i, g, o = np.concatenate([own, h], 1) @ weights + bias[:, None]
        is_live = True if lengths is None else (step < lengths)[:, None]
        c = np.where(is_live, sigmoid(f) * c + sigmoid(i) * np.tanh(g), c)
        h = np.where(is_live, sigmoid(o) * np.tanh(c), h)
        outputs.append(h * is_live)
    return np.stack(outputs), c, h


def labellings(log_probabilities, blank=0):
    """The probability of each labelling, as the sum over all its paths."""
    totals = {}
    for path in itertools.product(
        *map(range, [log_probabilities.shape[1]] * len(log_probabilities))
    ):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[labels] = totals.get(labels, 0) + np.exp(
            log_probabilities[range(len(path)), path].sum()
        )
    return totals


def ctc(x, targets, frames, counts):
    chances = [
        labellings(x[:own, at])[tuple(targets[at, : counts[at]])] for at, own in enumerate(frames)
    ]
    return -np.log(chances)


def beam_search(x, frames):
    best = [
        sorted(labellings(x[:own, at]).items(), key=lambda own: -own[1])[:2]
        for at, own in enumerate(frames)
    ]
    labels = [[[*path, *[0] * (len(x) - len(path))] for path, _ in own] for own in best]
    return (
        np.log([[p for _, p in own] for own in best]),
        [[len(path) for path, _ in own] for own in best],
        labels,
    )


def scattered(function, start, source, index, initial=None):
    result = np.full((3, 3), start, float) if initial is None else initial.copy()
    is_new = np.full(result.shape, initial is None)
    for (row, _), place, value in zip(
        np.ndindex(index.shape),
        index.flat,
        source[: len(index), : index.shape[1]].flat,
        strict=True,
    ):
        result[row, place] = value if is_new[row, place] else function(result[row, place], value)
        is_new[row, place] = False
    return result


def spline(degree, v):
    """The uniform B-spline, by the recursion of Cox and de Boor."""
    if degree == 0:
        return float(0 <= v < 1)
    return (v * spline(degree - 1, v) + (degree + 1 - v) * spline(degree - 1, v - 1)) / degree


def spline_basis(pseudo, sizes, is_open, degree):
    places, basis, index = pseudo * (sizes - degree * is_open.astype(int)), [], []
    for place, (second, first) in itertools.product(places, np.ndindex(degree + 1, degree + 1)):
        basis.append(
            spline(degree, place[0] % 1 + degree - first)
            * spline(degree, place[1] % 1 + degree - second)
        )
        knots = (place.astype(int) + np.array([first, second])) % sizes
        index.append(knots[0] + knots[1] * sizes[0])
    return np.reshape(basis, (len(pseudo), -1)), np.reshape(index, (len(pseudo), -1))


def with_rows(x, rows, values):
    x = x.copy()
    x[rows] = values
    return x


def called(b, args):
    inner = b.createSubgraphBuilder()
    inner.addOutputTensor(
        inner.aiOnnx.mul([inner.aiOnnx.sin([inner.addUntypedInputTensor()]), args[1]])
    )
    return b.aiGraphcore.call(b.aiGraphcore.call(args[:1], 1, inner), 1, inner)


def packed(b, args):
    inner = b.createSubgraphBuilder()
    x = inner.addUntypedInputTensor()
    inner.addOutputTensor(inner.aiOnnx.mul([x, inner.aiOnnx.reducesum([x], [1])]))
    return b.aiGraphcore.packedDataBlock([*args, *args[1:]], [3], 7, 1, inner)


def op(method, *settings, **named):
    return lambda b, args: getattr(b.aiGraphcore, method)(args, *settings, **named)


LABELS, INDEX = ints(3, 0, 1), np.array([[0, 2, 2, 0], [1, 1, 1, 1], [2, 0, 2, 2]], np.int32)
CHANCES, FRAMES = softmax(X), np.log(softmax(normal(4, 2, 3)))
CTC = [FRAMES, ints([1, 1], [2, 0]), ints(4, 3), ints(2, 1)]
LSTM = [normal(3, 2, 3), normal(4, 5, 2), normal(4, 2), normal(2, 2, 2)]
RUNS = [normal(5, 2), normal(6, 2), ints(2, 0, 1), ints(3, 0, 0), ints(0, 5, 4)]
SPLINE = [sigmoid(normal(3, 2)), ints(5, 4, dtype=np.int32), ints(1, 0, dtype=np.uint8)]
WINDOW, REDUCTIONS = {"axes": [0], "sizes": [2]}, popart.ScatterReduction
SCATTERS = {
    "Sum": (np.add, 0),
    "Max": (max, 0),
    "Min": (min, 0),
    "Mul": (np.multiply, 1),
    "NoReduction": (lambda _, new: new, 0),
}

# A name, what builds it, its inputs, and what gives its outputs.
CASES = [
    (
        "gelu",
        op("gelu"),
        [X],
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    ("geluerf", op("geluerf"), [X], lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))),
    ("swish", op("swish"), [X], lambda x: x * sigmoid(x)),
    ("expm1", op("expm1"), [X], np.expm1),
    ("log1p", op("log1p"), [abs(X)], np.log1p),
    ("round", op("round"), [X * 3], np.round),
    ("nearbyint", op("nearbyint"), [X * 3], np.round),
    ("atan2", op("atan2"), [X, Y[0]], np.arctan2),
    ("fmod", op("fmod"), [X * 3, Y], np.fmod),
    ("remainder", op("remainder"), [X * 3, Y], np.remainder),
    ("integer remainder", op("remainder"), [BITS, ints(-3, dtype=np.int32)], np.remainder),
    ("not", op("bitwisenot"), [BITS.astype(np.uint32)], np.invert),
    ("and", op("bitwiseand"), [BITS, BITS[::-1] + 6], np.bitwise_and),
    ("or", op("bitwiseor"), [BITS, BITS[::-1] + 6], np.bitwise_or),
    ("xor", op("bitwisexor"), [BITS, BITS[::-1] + 6], np.bitwise_xor),
    ("xnor", op("bitwisexnor"), [BITS, BITS[::-1] + 6], lambda a, b: ~(a ^ b)),
    ("nop", op("nop"), [X], lambda x: x),
    ("tensorremap", op("tensorremap"), [X], lambda x: x),
    ("printtensor", op("printtensor"), [X], lambda x: x),
    ("scale", op("scale", -2), [X], lambda x: -2 * x),
    ("scaledadd", op("scaledadd", 2, 3), [X, Y], lambda a, b: 2 * a + 3 * b),
    (
        "scaledadd by inputs",
        op("scaledadd"),
        [X, Y, X[0, 0], Y[0, :1]],
        lambda a, b, c, d: c * a + d * b,
    ),
    ("incrementmod", op("incrementmod", 3, 5), [ints(0, 2, 4)], lambda x: (x + 3) % 5),
    ("float incrementmod", op("incrementmod", 3, 2), [X], lambda x: np.fmod(x + 3, 2)),
    ("reshape", op("reshape", [2, -1]), [X], lambda x: x.reshape(2, 6)),
    ("slice", op("slice", [9], [1], [1]), [X], lambda x: x[:, 1:]),
    ("reverse", op("reverse", [2, 0]), [CUBE], lambda x: x[::-1, :, ::-1]),
    ("subsample", op("subsample", [1, 3, 2]), [CUBE], lambda x: x[:, ::3, ::2]),
    (
        "depthtospace",
        op("depthtospace", 2, "CRD"),
        [normal(1, 8, 1, 1)],
        lambda x: x.reshape(1, 2, 2, 2),
    ),
    (
        "init",
        lambda b, _: b.aiGraphcore.init([2], popart.DataType.INT32, popart.InitType.Zero),
        [],
        lambda: ints(0, 0),
    ),
    ("dynamicslice", op("dynamicslice", **WINDOW), [X, ints(1)], lambda x, _: x[1:]),
    (
        "dynamicupdate",
        op("dynamicupdate", **WINDOW),
        [X, ints(1), Y[:2]],
        lambda x, _, y: with_rows(x, [1, 2], y),
    ),
    (
        "dynamicadd",
        op("dynamicadd", **WINDOW),
        [X, ints(2), Y[:2]],
        lambda x, _, y: with_rows(x, [2, 0], x[[2, 0]] + y),
    ),
    (
        "dynamiczero",
        op("dynamiczero", **WINDOW),
        [X, ints(0)],
        lambda x, _: with_rows(x, [0, 1], 0),
    ),
    (
        "batchnormalization",
        op("batchnormalization", 5),
        [CUBE, *X[:2], Y[0], abs(Y[1])],
        batch_norm,
    ),
    (
        "groupnormalization",
        op("groupnormalization", 2),
        [CUBE, *X[:2]],
        lambda *own: group_norm(*own, 2),
    ),
    ("layer norm", op("groupnormalization", 1), [Y, *X[:2]], lambda *own: group_norm(*own, 1)),
    (
        "normalize_image",
        op("normalize_image", 0.5),
        [normal(2, 2, 3), X[:, 0], Y[:, 0]],
        lambda x, a, b: np.pad((x / 2 - a) * b, [(0, 0), (0, 0), (0, 1)]),
    ),
    (
        "multiconv",
        lambda b, own: b.aiGraphcore.multiconv(
            [own[:3], own[3:]],
            inDilations=[[1, 1], [2]],
            pads=[[1, 0, 0, 1], [0, 0]],
            outPads=[[0] * 4, [1, 2]],
            strides=[[2, 1], [1]],
        ),
        [normal(1, 2, 3, 3), normal(3, 2, 2, 2), normal(3), normal(1, 1, 4), normal(1, 1, 3)],
        convolutions,
    ),
    ("lstm", op("lstm"), LSTM, lambda *own: lstm(*own)[:2]),
    ("lstm with lengths", op("lstm"), [*LSTM, ints(3, 1)], lambda *own: lstm(*own)[:2]),
    ("last of an lstm", op("lstm", 0), [*LSTM, ints(2, 3)], lambda *own: lstm(*own)[:0:-1]),
    ("l1loss", op("l1loss", 0.3), [X], lambda x: 0.3 * abs(x).mean()),
    ("l1loss of each", op("l1loss", 2, NONE), [X], lambda x: 2 * abs(x)),
    ("identityloss", op("identityloss", SUM), [X], np.sum),
    ("nllloss", op("nllloss", NONE), [CHANCES, LABELS], lambda p, own: -np.log(p[range(3), own])),
    (
        "nllloss of logarithms",
        op("nllloss", SUM, None, True),
        [X, LABELS],
        lambda x, own: -x[range(3), own].sum(),
    ),
    (
        "nllloss after a softmax",
        lambda b, own: b.aiGraphcore.nllloss([b.aiOnnx.softmax(own[:1]), own[1]], MEAN, 0),
        [X, LABELS],
        lambda x, _: -np.log(softmax(x)[[0, 2], [3, 1]]).mean(),
    ),
    ("ctcloss", op("ctcloss", NONE), CTC, ctc),
    ("mean ctcloss", op("ctcloss"), CTC, lambda *own: np.mean(ctc(*own) / own[3])),
    (
        "impossible ctcloss",
        op("ctcloss", SUM, zeroInfinity=True),
        [*CTC[:2], ints(2, 3), CTC[3]],
        lambda x, *own: ctc(x[:, 1:], *(y[1:] for y in own)).sum(),
    ),
    (
        "ctcbeamsearchdecoder",
        op("ctcbeamsearchdecoder", top_paths=2),
        [FRAMES, ints(4, 3)],
        beam_search,
    ),
    (
        "groupedgather",
        op("groupedgather", 2, 2),
        [CUBE, ints([4, 0, 4], [1, 2, 3])],
        lambda x, at: np.stack([x[0][:, at[0]], x[1][:, at[1]]]),
    ),
    *(
        (
            f"scatterreduce {name} {len(initial)}",
            op("scatterreduce", 3, 1, REDUCTIONS[name]),
            [X, INDEX, *initial],
            lambda *own, how=how: scattered(*how, *own),
        )
        for name, how in SCATTERS.items()
        for initial in ([], [normal(3, 3)])
    ),
    (
        "scatterreduce by rows",
        op("scatterreduce", 3, 1, REDUCTIONS.Max),
        [X, INDEX[0]],
        lambda x, at: scattered(max, 0, x, np.tile(at, (3, 1))),
    ),
    (
        "scatterreduce of a part",
        op("scatterreduce", 3, 1, enable_index_broadcast=0),
        [X, INDEX[:, :2]],
        lambda *own: scattered(np.add, 0, *own),
    ),
    (
        "groupedscatterreduce",
        op("groupedscatterreduce", 3, 1, group_size=3),
        [X[..., None], INDEX],
        lambda x, at: scattered(np.add, 0, x[..., 0], at)[..., None],
    ),
    (
        "reducemedian",
        op("reducemedian", [1], 0),
        [X],
        lambda x: (np.sort(x)[:, 1], np.argsort(x)[:, 1]),
    ),
    (
        "reducemedian of all",
        op("reducemedian"),
        [X],
        lambda x: ([[np.sort(x, None)[5]]], [[np.argsort(x, None)[5]]]),
    ),
    ("sort", op("sort", 0, 1), [X], lambda x: (-np.sort(-x, 0), np.argsort(-x, 0))),
    *(
        (
            f"bucketize {side}",
            op("bucketize", side == "right"),
            [INDEX - 1, ints(-1, 0, 0, 4, 5, dtype=np.int32)],
            lambda x, edges, side=side: np.searchsorted(edges, x, side),
        )
        for side in ("left", "right")
    ),
    *(
        (
            f"splinebasis {degree}",
            op("splinebasis", degree),
            SPLINE,
            lambda *own, degree=degree: spline_basis(*own, degree),
        )
        for degree in (1, 2, 3)
    ),
    (
        "splineweighting",
        op("splineweighting"),
        [normal(3, 2), normal(3, 2, 5), X, INDEX],
        lambda x, w, basis, at: np.einsum("ei,esio,es->eo", x, w[at], basis),
    ),
    (
        "sequenceslice",
        op("sequenceslice"),
        RUNS,
        lambda a, b, *_: with_rows(b, [0, 1, 4], a[[3, 4, 0]]),
    ),
    (
        "sequenceslice into zeros",
        op("sequenceslice", 1),
        RUNS,
        lambda a, b, *_: with_rows(b * 0, [0, 1, 4], a[[3, 4, 0]]),
    ),
    ("call", called, [X, Y], lambda x, y: np.sin(np.sin(x) * y) * y),
    (
        "packedDataBlock",
        packed,
        [normal(7, 2), ints(0, 3), ints(2, 3)],
        lambda x, *_: np.concatenate(
            [x[:2] * x[:2].sum(0), [[0, 0]], x[3:6] * x[3:6].sum(0), [[0, 0]]]
        ),
    ),
    ("replicatedallreduce alone", op("replicatedallreduce"), [X], lambda x: x),
    ("replicatedreducescatter alone", op("replicatedreducescatter"), [X], np.ravel),
]
TESTED_APART = {"Abort", "CopyVarUpdate", "Detach", "ShapedDropout"}


def built(add, arrays):
    b = popart.Builder(opsets={"ai.onnx": 11})
    feed = {
        b.addInputTensor(popart.TensorInfo(own), f"x{at}"): np.asarray(own)
        for at, own in enumerate(arrays)
    }
    outputs = add(b, list(feed))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    for name in outputs:
        b.addOutputTensor(name)
    return b, feed, outputs


def expected(reference, arrays):
    results = reference(*(own.astype(float) if own.dtype.kind == "f" else own for own in arrays))
    return [np.asarray(own) for own in (results if isinstance(results, tuple) else [results])]


def cases(keeps=lambda *_: True):
    kept = [pytest.param(*case[1:], id=case[0]) for case in CASES if keeps(*case)]
    return pytest.mark.parametrize(("add", "arrays", "reference"), kept)


def test_every_op_has_a_case():
    graphs = [onnx.load_from_string(built(*case[1:3])[0].getModelProto()).graph for case in CASES]
    ops = {own.type for own in popart.getSupportedOperations() if own.domain == "ai.graphcore"}
    assert ops - {node.op_type for graph in graphs for node in graph.node} == TESTED_APART


@cases()
def test_values(add, arrays, reference):
    b, feed, outputs = built(add, arrays)
    native = [
        whaam.Session(b.getModelProto(), device=device).run(feed) for device in ("cpu", "reference")
    ]
    for found in [run(session_of(b, outputs), **feed), *native]:
        for name, want in zip(outputs, expected(reference, arrays), strict=True):
            assert list(found[name].shape) == b.getTensorShape(name) == list(want.shape)
            np.testing.assert_allclose(found[name], want, 1e-5, 2e-6)


@cases(lambda name, _, arrays, __: arrays and arrays[0].dtype.kind == "f" and "beam" not in name)
def test_gradients(add, arrays, reference):
    b, feed, outputs = built(add, arrays)
    floats = [at for at, name in enumerate(outputs) if b.getTensorDtypeString(name) == "float32"]
    factors = {at: np.asarray(normal(*b.getTensorShape(outputs[at]), seed=7)) for at in floats}
    terms = [b.aiOnnx.mul([outputs[at], b.aiOnnx.constant(own)]) for at, own in factors.items()]
    loss = b.aiOnnx.sum([b.aiGraphcore.identityloss([term], SUM) for term in terms])
    wrt = [name for name, own in feed.items() if own.dtype.kind == "f"]
    found = run(session_of(b, [GRADIENT + name for name in wrt], loss), **feed)

    def loss_at(name, index, change):
        moved = feed[name].astype(float)
        moved[index] += change
        results = expected(reference, (feed | {name: moved}).values())
        return sum((results[at] * own).sum() for at, own in factors.items())

    for name in wrt:
        slopes = [
            (loss_at(name, at, 1e-6) - loss_at(name, at, -1e-6)) / 2e-6
            for at in np.ndindex(feed[name].shape)
        ]
        np.testing.assert_allclose(found[GRADIENT + name].ravel(), slopes, 1e-4, 1e-5)


def test_halves_round_away_from_zero_or_to_even():
    x = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 8388609])
    b, feed, outputs = built(
        lambda b, own: [b.aiGraphcore.round(own), b.aiGraphcore.nearbyint(own)], [x]
    )
    found = run(session_of(b, outputs), **feed)
    assert [found[name].tolist() for name in outputs] == [
        [-3, -1, 0, 1, 2, 8388609],
        np.round(x).tolist(),
    ]


def test_atan2_on_the_axes_and_at_infinity():
    y, x = np.meshgrid(*[np.float32([0, -0.0, 1, -1, np.inf, -np.inf, 1e-30, np.nan])] * 2)
    b, feed, [name] = built(op("atan2"), [y, x])
    np.testing.assert_allclose(run(session_of(b, [name]), **feed)[name], np.arctan2(y, x), 1e-6)


def test_a_tiny_probability_bounds_the_loss_and_keeps_its_gradient():
    logits = np.float32([[0, -50]])
    b, feed, [loss] = built(
        lambda b, own: b.aiGraphcore.nllloss([b.aiOnnx.softmax(own[:1]), own[1]]), [logits, ints(1)]
    )
    found = run(session_of(b, [loss, GRADIENT + "x0"], loss), **feed)
    assert found[loss] == pytest.approx(-math.log(1e-7))
    assert found[GRADIENT + "x0"].tolist() == [[1, -1]]


def test_detach_stops_the_gradient():
    b, feed, [loss] = built(
        lambda b, x: b.aiGraphcore.identityloss(
            [b.aiOnnx.mul([x[0], b.aiGraphcore.detach(x)])], SUM
        ),
        [X],
    )
    found = run(session_of(b, [loss, GRADIENT + "x0"], loss), **feed)
    assert found[loss] == pytest.approx((X * X).sum())
    np.testing.assert_array_equal(found[GRADIENT + "x0"], X)


def test_shaped_dropout_shares_its_mask_and_is_off_in_inference():
    x = normal(400, 3)
    b, feed, [y] = built(op("shapeddropout", [400, 1], 0.25), [x])
    session = session_of(b, [y, GRADIENT + "x0"], b.aiGraphcore.identityloss([y], SUM))
    session.setRandomSeed(0)
    found = run(session, **feed)
    is_kept = np.broadcast_to(found[y][:, :1] != 0, x.shape)
    assert is_kept.mean() == pytest.approx(0.75, abs=0.08)
    np.testing.assert_allclose(found[y], x * is_kept / 0.75, 1e-6)
    np.testing.assert_allclose(found[GRADIENT + "x0"], is_kept / 0.75, 1e-6)
    np.testing.assert_array_equal(run(session_of(b, [y]), **feed)[y], x)


def test_a_variable_is_overwritten_in_each_micro_batch():
    b = popart.Builder()
    counter = b.addInitializedInputTensor(ints(0))
    b.aiGraphcore.copyvarupdate([counter, b.aiGraphcore.incrementmod([counter], 1, 3)])
    assert run(session_of(b, [counter], steps=4))[counter].ravel().tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("is_nested", [False, True])
def test_abort_stops_a_run_though_nothing_reads_it(is_nested):
    b, _, [y] = built(op("nop"), [X])
    stops = b.addInputTensor("BOOL", [], "stops")
    if is_nested:
        branches = [b.createSubgraphBuilder() for _ in range(2)]
        branches[1].aiGraphcore.abort()
        for branch in branches:
            branch.addInputTensorFromParentGraph(y)
            branch.addOutputTensor(branch.aiOnnx.identity([y]))
        [y] = b.aiOnnx.logical_if([stops], 1, *branches)
    else:
        b.aiGraphcore.abort([stops])
    session = session_of(b, [y])
    np.testing.assert_array_equal(run(session, x0=X, stops=np.array(False))[y], X)
    with pytest.raises(popart.popart_exception, match="aborted"):
        run(session, x0=X, stops=np.array(True))


def test_tensors_and_gradients_are_printed(capfd):
    b, feed, [y] = built(op("printtensor", title="seen", digits=1), [np.float32([[1, 2], [3, 4]])])
    b.aiGraphcore.printtensor(
        [b.aiOnnx.constant(np.arange(9))],
        title="unread",
        summariseThreshold=4,
        edgeItems=2,
        separator=",",
    )
    run(session_of(b, [GRADIENT + "x0"], b.aiGraphcore.identityloss([y], SUM)), **feed)
    printed = capfd.readouterr().err
    assert "seen: [[1.0 2.0] \n[3.0 4.0]]" in printed
    assert "seen_gradient: [[1.0 1.0]" in printed
    assert "unread: [0,1,...,7,8]" in printed


@pytest.mark.parametrize(
    ("add", "arrays", "message"),
    [
        (op("nllloss"), [CHANCES, ints(0, 4, 1)], "index 4 is out of range"),
        (op("scatterreduce", 2), [X, INDEX], "index 2 is out of range"),
        (op("sequenceslice"), [*RUNS[:3], ints(4, 0, 0), RUNS[4]], "outside the rows"),
        (op("sequenceslice"), [*RUNS[:4], ints(0, 5, 1)], "overlap"),
        (packed, [normal(7, 2), ints(0, 3), ints(2, 4)], "longer than"),
        (op("subsample", [0, 1]), [X], "stride above 0"),
        (op("lstm"), [LSTM[0], normal(4, 4, 2)], "needs the shape"),
    ],
)
def test_bad_input_is_named(add, arrays, message):
    b, feed, outputs = built(add, arrays)
    with pytest.raises(popart.popart_exception, match=message):
        run(session_of(b, outputs), **feed)


def test_departures_from_the_standard_hold_only_in_these_sessions():
    def add(b, own):
        body = b.createSubgraphBuilder()
        body.addOutputTensor(body.aiOnnx.neg([body.addUntypedInputTensor()]))
        [scanned] = b.aiOnnx.scan(own[:1], 1, body, 1, scan_output_axes=[1])
        return [
            b.aiOnnx.reducesum(own[:1], [], 0),
            scanned,
            b.aiOnnx.convtranspose(own[1:], output_shape=[2]),
        ]

    b, feed, outputs = built(add, [X, np.float32([[[1, 2]]]), np.float32([[[1, 10]]])])
    own, standard = run(session_of(b, outputs), **feed), whaam.Session(b.getModelProto()).run(feed)
    for found, wanted in [
        (own, [X, -X.reshape(1, 12), [[[1, 12]]]]),
        (standard, [X.sum(), -X.T, [[[12, 20]]]]),
    ]:
        for name, want in zip(outputs, wanted, strict=True):
            np.testing.assert_allclose(found[name], np.float32(want), 1e-6, strict=True)


def test_mixed_types_that_popart_takes():
    def add(b, own):
        return [b.aiOnnx.equal([b.aiOnnx.argmax(own[:1], 1, 0), own[1]]), b.aiOnnx.mul(own[2:])]

    b, feed, outputs = built(
        add, [X, X.argmax(1).astype(np.int32), np.float16([0.01, 0.02]), np.float32(1e5)]
    )
    hits, product = run(session_of(b, outputs), **feed).values()
    assert hits.all()
    np.testing.assert_allclose(product, np.float16([1000, 2000]), 1e-3, strict=True)
