"""Matmuls, Where, dynamic windows, tied gathers, variables and Winograd, against NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import whaam
from helpers import build, normal, stored_weights


@pytest.fixture(params=[{}, {"passes": False}, {"device": "reference"}], ids=str)
def options(request):
    return request.param


def differentiate(body, feed, wrt, dy, options):
    """``y`` and the gradients of ``sum(y * dy)``, from the second of two runs."""
    model = whaam.grad(build(body, feed), of="y", wrt=wrt, cotangent="dy")
    session = whaam.Session(model, **options)
    for _ in range(2):
        outputs = session.run(feed | {"dy": dy})
    gradients = [outputs[f"grad/{name}"] for name in wrt]
    return outputs["y"], *gradients


def transposed(function, x, dy):
    """The gradient of ``sum(function(x) * dy)``, for a linear function."""
    units = np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([np.sum(function(unit) * dy) for unit in units], x.shape)


def kernels(subject, feed):
    return [kernel["name"] for kernel in subject.plan(feed)["kernels"]]


def close(got, want, tolerance=1e-5):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def split(mode, factor=2):
    return f'<__serialize_matmul_mode = "{mode}", __serialize_matmul_factor = {factor}>'


SHAPES = [
    ((4,), (4,)),
    ((4,), (3, 4, 2)),
    ((3, 2, 4), (4,)),
    ((2, 3, 2, 4), (4, 6)),
    ((2, 3, 2, 4), (1, 4, 6)),
    ((2, 1, 2, 4), (3, 4, 6)),
    ((2, 4), (2, 3, 4, 6)),
]
MODES = ["input_channels", "reducing_dim", "output_channels"]


def matmul_cases():
    """Every pair of shapes whole, and those without a vector also split in each way."""
    for left, right in SHAPES:
        yield left, right, ""
        if len(left) > 1 and len(right) > 1:
            for mode in MODES:
                yield left, right, split(mode)


@pytest.mark.parametrize(("left", "right", "attributes"), list(matmul_cases()))
def test_matmuls_of_any_rank_and_split(left, right, attributes, options):
    a = normal(*left)
    b = normal(*right, seed=1)
    dy = np.asarray(normal(*(a @ b).shape, seed=2))
    body = f"y = MatMul {attributes} (a, b)"
    y, da, db = differentiate(body, {"a": a, "b": b}, ["a", "b"], dy, options)
    close(y, a @ b)
    close(da, transposed(lambda unit: unit @ b, a, dy))
    close(db, transposed(lambda unit: a @ unit, b, dy))


@pytest.mark.parametrize("right", [(4, 6), (1, 4, 6), (1, 1, 4, 6)])
def test_an_unbatched_weight_folds_the_batch_and_needs_no_sum(right):
    feed = {"a": normal(2, 3, 5, 4), "labels": normal(2, 3, 5, 6)}
    model = build("y = MatMul(a, w)", {"a": feed["a"]}, w=normal(*right))
    names = kernels(whaam.Trainer(model, loss=whaam.MSE("y")), feed)
    matmuls = [name.split("+")[0] for name in names if "MatMul" in name]
    assert matmuls == ["MatMul 1x30x4x6", "MatMul 1x4x30x6"]
    assert names.count("Sum") == 1


def test_a_split_must_divide_its_axis():
    feed = {"a": normal(3, 4)}
    with pytest.raises(whaam.Error, match="must divide 3"):
        whaam.Session(build(f"y = MatMul {split('input_channels')} (a, w)", feed, w=normal(4, 2)))


def test_gradients_inherit_the_accumulator_type():
    """Added up in float16, eight pieces of 1 would all be lost beside 4096."""
    feed = {"a": np.ones((9, 1), np.float16), "b": np.ones((1, 1), np.float16)}
    dy = np.array([[4096]] + [[1]] * 8, np.float16)
    for partials, want in [("float", 4104), ("half", 4096)]:
        attributes = split("input_channels", 9).replace(">", f', __partials_type = "{partials}">')
        body = f"y = MatMul {attributes} (a, b)"
        _, db = differentiate(body, feed, ["b"], dy, {})
        assert db == want


@pytest.mark.parametrize("attributes", ["", *map(split, MODES)])
def test_float8_matmuls_keep_their_run_time_scale(attributes, options):
    a = normal(3, 2, 4).astype(ml_dtypes.float8_e4m3fnuz)
    b = normal(4, 6).astype(ml_dtypes.float8_e5m2fnuz)
    feed = {"a": a, "b": b, "scale": np.int32(0)}
    body = f"p = MatMul {attributes} (a, b, scale) y = Transpose <perm = [0, 2, 1]> (p)"
    session = whaam.Session(build(body, feed), **options)
    exact = (a.astype(np.float64) @ b.astype(np.float64)).transpose(0, 2, 1)
    for scale in (-32, -3, 5):
        got = session.run(feed | {"scale": np.int32(scale)})["y"]
        np.testing.assert_array_equal(got, (exact * 2.0**scale).astype(np.float16), strict=True)
    with pytest.raises(whaam.Error, match="log2Scale is out of range"):
        session.run(feed | {"scale": np.int32(32)})


def test_where_broadcasts_three_ways_and_never_multiplies_by_its_mask(options):
    c = np.array([True, False]).reshape(2, 1, 1)
    x = normal(3, 1)
    z = normal(4)
    dy = normal(2, 3, 4)
    dy[0, 0, 0] = np.inf
    y, dx, dz = differentiate(
        "y = Where(c, x, z)", {"c": c, "x": x, "z": z}, ["x", "z"], dy, options
    )
    close(y, np.where(c, x, z))
    close(dx, dy[0].sum(1, keepdims=True))
    close(dz, dy[1].sum(0))


@pytest.mark.parametrize("sides", ["p, s", "s, p"])
def test_where_overwrites_whichever_side_is_free_and_takes_its_layout(sides):
    """The matmul's buffer and the output are all the memory, and no copy transposes anything."""
    feed = {"c": normal(64, 64) > 0, "x": normal(64, 64), "s": np.float32(1)}
    body = f"m = MatMul(x, x) p = Transpose(m) w = Where(c, {sides}) y = Transpose(w)"
    session = whaam.Session(build(body, feed), passes={"absorb-matmul-views": False})
    assert kernels(session, feed) == ["MatMul 1x64x64x64", "Select"]
    assert session.plan(feed)["workspace_bytes"] == feed["x"].nbytes
    p = (feed["x"] @ feed["x"]).T
    operands = (p, 1) if sides == "p, s" else (1, p)
    close(session.run(feed)["y"], np.where(feed["c"], *operands).T, 1e-4)


WINDOW = "axes = [2, 0], sizes = [3, 2]"


@pytest.mark.parametrize("starts", [[0, 0], [4, 2]])
@pytest.mark.parametrize("no_overlap", [0, 1])
def test_dynamic_windows_wrap_around(starts, no_overlap, options):
    x = normal(3, 2, 5)
    s = normal(2, 2, 3)
    dy = normal(3, 2, 5, seed=1)
    feed = {"x": x, "i": np.array([starts], np.uint32), "s": s}
    window = np.ix_((starts[1] + np.arange(2)) % 3, range(2), (starts[0] + np.arange(3)) % 5)
    attributes = f"<{WINDOW}, noOverlap = {no_overlap}>"

    def put(base, values):
        result = base.copy()
        result[window] = values
        return result

    def check(op, operands, cotangent, *, y, dx, ds):
        body = f"y = ai.graphcore.{op} {attributes} ({operands})"
        found = differentiate(body, feed, ["x", "s"], cotangent, options)
        for got, want in zip(found, (y, dx, ds), strict=True):
            close(got, want)

    check("DynamicSlice", "x, i", s, y=x[window], dx=put(0 * x, s), ds=0 * s)
    update_dx = dy if no_overlap else put(dy, 0)
    check("DynamicUpdate", "x, i, s", dy, y=put(x, s), dx=update_dx, ds=dy[window])
    check("DynamicAdd", "x, i, s", dy, y=put(x, x[window] + s), dx=dy, ds=dy[window])
    check("DynamicZero", "x, i", dy, y=put(x, 0), dx=put(dy, 0), ds=0 * s)


@pytest.mark.parametrize("starts", [[5, 0], [0, 3], [-1, 0]])
def test_a_start_outside_its_axis_is_an_error(starts, options):
    feed = {"x": normal(3, 2, 5), "i": np.array(starts)}
    session = whaam.Session(
        build(f"y = ai.graphcore.DynamicSlice <{WINDOW}> (x, i)", feed), **options
    )
    with pytest.raises(whaam.Error, match=r"node 'y' \(DynamicSlice\): index -?\d is out of range"):
        session.run(feed)


def test_a_window_into_a_variable_costs_only_the_window():
    feed = {"i": np.array([9999]), "s": normal(2, 8)}
    window = "<axes = [0], sizes = [2]>"
    body = f"""added = ai.graphcore.DynamicAdd {window} (cache, i, s)
        kept = ai.graphcore.CopyVarUpdate(cache, added)
        y = ai.graphcore.DynamicSlice {window} (kept, i)"""
    session = whaam.Session(build(body, feed, cache=np.zeros((10_000, 8), np.float32)))
    assert session.plan(feed)["workspace_bytes"] < 1000
    assert "Copy" not in kernels(session, feed)
    for runs in (1, 2):
        close(session.run(feed)["y"], runs * feed["s"])
        with pytest.raises(whaam.Error, match="out of range"):
            session.run(feed | {"i": np.array([10_000])})


TIED = {
    "rows": ((6, 4), "e = Gather(w, i) t = Transpose(w) y = MatMul {} (e, t)"),
    "columns": ((4, 6), "t = Transpose(w) e = Gather(t, i) y = MatMul {} (e, w)"),
    "axis 1": ((4, 6), "g = Gather <axis = 1> (w, i) e = Transpose(g) y = MatMul {} (e, w)"),
}


@pytest.mark.parametrize("attributes", ["", split("output_channels", 3)])
@pytest.mark.parametrize("indices", [[5, -1, 0, 5, -4], []])
@pytest.mark.parametrize("form", TIED)
def test_a_tied_table_gets_both_gradients(form, indices, attributes, options):
    shape, body = TIED[form]
    i = np.array(indices, np.int64)
    w = normal(*shape)
    dy = normal(len(i), 6)
    y, dw = differentiate(body.format(attributes), {"w": w, "i": i}, ["w"], dy, options)
    table = w if form == "rows" else w.T
    want = dy.T @ table[i]
    np.add.at(want, i, dy @ table)
    close(y, table[i] @ table.T)
    close(dw, want if form == "rows" else want.T)


@pytest.mark.parametrize("form", TIED)
def test_a_tied_table_has_one_copy_and_one_gradient_buffer(form):
    _, body = TIED[form]
    w = normal(5000, 64) if form == "rows" else normal(64, 5000)
    feed = {"i": np.array([1, 2])}
    trainer = whaam.Trainer(build(body.format(""), feed, w=w), loss=whaam.CrossEntropy("y"))
    plan = trainer.plan(feed | {"labels": feed["i"]})
    assert plan["state_bytes"] < 3.01 * w.nbytes
    assert plan["workspace_bytes"] < 1.1 * w.nbytes


def test_blocks_of_a_table_give_zeros_even_beside_infinity(options):
    feed = {"i": np.array([1, -1])}
    w = normal(6, 4)
    w[[0, 2, 4]] = np.inf
    _, body = TIED["rows"]
    model = build(body.format(split("output_channels", 3)), feed, w=w)
    close(whaam.Session(model, outputs=["e", "y"], **options).run(feed)["e"], w[[1, -1]])


def test_a_lookup_on_a_later_axis_of_a_transposed_table(options):
    w = normal(2, 5, 3, 4)
    i = np.array([[4, 0], [-1, 1]])
    dy = normal(4, 2, 2, 2, 3)
    body = "t = Transpose <perm = [3, 0, 1, 2]> (w) y = Gather <axis = 2> (t, i)"
    y, dw = differentiate(body, {"w": w, "i": i}, ["w"], dy, options)
    close(y, w.transpose(3, 0, 1, 2).take(i, 2))
    close(dw, transposed(lambda unit: unit.transpose(3, 0, 1, 2).take(i, 2), w, dy))


def test_variables_keep_their_values_and_may_swap_or_overlap(options):
    body = """y = Add(a, x)
        t = Transpose(b)
        new_a = ai.graphcore.CopyVarUpdate(a, t)
        new_b = ai.graphcore.CopyVarUpdate(b, a)
        flipped = Transpose(c)
        new_c = ai.graphcore.CopyVarUpdate(c, flipped)
        next = Add(count, one)
        counted = ai.graphcore.CopyVarUpdate(count, next)"""
    a = normal(3, 3)
    b = normal(3, 3, seed=1)
    c = normal(3, 3, seed=2)
    feed = {"x": np.float32(0)}
    model = build(body, feed, a=a, b=b, c=c, count=np.int64(0), one=np.int64(1))
    session = whaam.Session(model, outputs=["y", "new_c", "counted"], **options)
    for runs in range(1, 5):
        got = session.run(feed)
        close(got["y"], a)
        a, b = b.T, a
        c = c.T
        close(got["new_c"], c)
        assert got["counted"] == runs


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("u = Neg(x)", ["Neg"]),
        ("u = Mul(v, x)", ["Mul"]),
        ("u = MatMul(x, x)", ["MatMul 1x4x4x4"]),
        ("u = Transpose(x)", ["Copy"]),
        ("u = Transpose(v)", ["Copy", "Copy"]),
    ],
)
def test_an_update_needs_a_temporary_only_where_it_overlaps(body, names):
    feed = {"x": normal(4, 4)}
    model = build(f"{body} y = ai.graphcore.CopyVarUpdate(v, u)", feed, v=normal(4, 4))
    assert kernels(whaam.Session(model, outputs=[]), feed) == names


def test_running_statistics_update_in_steps_only_and_are_exported(tmp_path):
    body = """y = MatMul(x, w)
        mean = ReduceMean <keepdims = 0> (x)
        moved = Add(seen, mean)
        kept = ai.graphcore.CopyVarUpdate(seen, moved)"""
    feed = {"x": normal(5, 4)}
    trainer = whaam.Trainer(
        build(body, feed, w=normal(4, 2), seen=np.zeros(1, np.float32)), loss="y"
    )
    for call in (trainer.step, trainer.evaluate, trainer.gradients, trainer.run, trainer.step):
        call(feed)
    trainer.export(tmp_path / "out.onnx")
    assert list(trainer.weights()) == ["w"]
    close(stored_weights(onnx.load(tmp_path / "out.onnx"))["seen"], [2 * feed["x"].mean()])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ai.graphcore.CopyVarUpdate(v, x)", r"expected an updater of float32\[1, 4\]"),
        ("y = ai.graphcore.CopyVarUpdate(x, x)", "'x', which is no initializer"),
        (
            "z = ai.graphcore.CopyVarUpdate(v, v) y = ai.graphcore.CopyVarUpdate(v, v)",
            "no defined order",
        ),
    ],
)
def test_bad_updates_are_named(body, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Session(build(body, {"x": normal(4)}, v=normal(1, 4)))


@pytest.mark.parametrize("value", [np.nan, 1e10])
def test_without_winograd_a_bad_pixel_reaches_only_its_windows(value):
    x = normal(1, 64, 32, 32)
    model = build("y = Conv <pads = [1, 1, 1, 1]> (x, w)", {"x": x}, w=normal(64, 64, 3, 3) / 24)
    spoilt = x.copy()
    spoilt[0, 0, 9, 9] = value

    def changed_pixels(**options):
        session = whaam.Session(model, **options)
        before = session.run({"x": x})["y"]
        after = session.run({"x": spoilt})["y"]
        return ~np.isclose(after, before, atol=1e-3).all(axis=(0, 1))

    windows = np.zeros((32, 32), bool)
    windows[8:11, 8:11] = True
    np.testing.assert_array_equal(changed_pixels(passes={"winograd": False}), windows)
    tile = np.zeros((32, 32), bool)
    tile[8:12, 8:12] = True
    np.testing.assert_array_equal(changed_pixels(), tile)
