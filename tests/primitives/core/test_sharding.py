"""Every operator across four CPU devices: automatic and explicit sharding, and shard_map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    cotangents,
    difference,
    expected,
    floats,
    local_form,
    quick_jit,
    with_gradients,
    with_kernels,
)
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from operators import ONE_EACH, OPERATORS, REPRESENTATIVE, Sample, values
from references import normalization

import jaxact

either_mode = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(mode=AxisType.Explicit, **sizes):
    sizes = sizes or {"batch": 4}
    shape, names = tuple(sizes.values()), tuple(sizes)
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, names, (mode,) * len(shape), devices=devices)


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def batch_specs(sample):
    return [P("batch") if i < sample.operator.batched else P() for i in range(len(sample.shapes))]


def assert_runs_without_gathering(program, args, want):
    compiled = quick_jit(program).lower(*args).compile()
    for collective in "all-gather", "all-to-all", "collective-permute":
        assert collective not in compiled.as_text()
    got = compiled(*args)
    assert_close(got, want)
    return got, compiled.as_text()


def native_operators(fn, *args):
    records = jaxact.explain(fn, *args, platform="cpu")
    return {record.operator for record in records if record.implementation == "native"}


@pytest.mark.parametrize(
    "sample, mode",
    [*((s, AxisType.Explicit) for s in REPRESENTATIVE), *((s, AxisType.Auto) for s in ONE_EACH)],
    ids=str,
)
@pytest.mark.many_cases
def test_a_sharded_batch_stays_sharded(sample, mode):
    mesh = make_mesh(mode)
    factors = cotangents(sample)
    factors = place(mesh, factors, [P("batch") if len(w) == 4 else P() for w in factors])
    args = place(mesh, sample.arrays(np.float32), batch_specs(sample)), factors
    with jax.set_mesh(mesh), with_kernels():
        got, text = assert_runs_without_gathering(with_gradients(sample), args, expected(sample))
        sharded = native_operators(sample, *args[0])
    results, gradients = got
    for array in results[0], gradients[0]:
        assert array.sharding.shard_shape(array.shape) == (1, *array.shape[1:])
    if mode == AxisType.Auto:
        assert not sharded and 'custom_call_target="jaxact' not in text
    elif sharded:
        assert 'custom_call_target="jaxact' in text
    else:
        with with_kernels():
            assert not native_operators(sample, *sample.arrays(np.float32))


@pytest.mark.parametrize(
    "sample", [s for s in ONE_EACH if s.operator.keeps_type_of_x or "lp_pool" in s.name], ids=repr
)
def test_shard_map_in_half_precision_runs_the_native_kernels(sample):
    """These are differentiated in float32. test_every_candidate.py has float32."""
    mesh, specs = make_mesh(), batch_specs(sample)
    local, out_specs = local_form(sample, "batch")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)
    program, arrays = with_gradients(mapped), sample.arrays("bfloat16")
    args = place(mesh, arrays, specs), cotangents(sample)
    with jax.set_mesh(mesh), with_kernels():
        _, text = assert_runs_without_gathering(program, args, expected(sample))
    assert ('custom_call_target="jaxact' in text) == (sample.operator.name != "lp_pool")


@pytest.mark.parametrize("sample", [s for s in ONE_EACH if len(s.shapes[0]) > 1], ids=repr)
def test_any_other_axis_may_be_sharded_explicitly(sample):
    """The first and the last axis of even size, of every operand. No mesh is in force."""
    mesh = make_mesh(first=2, last=2)

    def spec(shape):
        even = [axis for axis, size in enumerate(shape) if size % 2 == 0]
        names = {**dict.fromkeys(even[:1], "first"), **dict.fromkeys(even[-1:], "last")}
        return P(*map(names.get, range(len(shape))))

    def loss(arrays):
        return sum((y * w).sum() for y, w in zip(floats(sample(*arrays)), factors, strict=True))

    factors = cotangents(sample)
    arrays = place(mesh, sample.arrays(np.float32), map(spec, sample.shapes))
    with jax.set_mesh(mesh), with_kernels():
        gradients = quick_jit(jax.grad(loss))(arrays)
    assert_close(gradients, expected(sample)[1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_data_parallel_network_runs_nothing_but_kernels(dtype):
    def loss(weights, x):
        kernel, depthwise, scale, matrix = weights
        x = jaxact.batch_norm(jaxact.conv(x, kernel, padding="SAME"), scale)[0]
        x = jaxact.max_pool(jaxact.conv(x, depthwise, scale, groups=16), (2, 2))
        x = jaxact.layer_norm(x.reshape(8, 16, 16)[:, :, None], scale)
        x = jaxact.dot_product_attention(x, x, x)
        return jaxact.cross_entropy(jaxact.dense(x[:, 0, 0], matrix), labels).sum()

    shapes, labels = [(3, 3, 3, 16), (3, 3, 1, 16), (16,), (16, 5)], np.arange(8) % 5
    weights = [(values(shape) / 8).astype(dtype) for shape in shapes]
    x, mesh = values((8, 10, 10, 3)).astype(dtype), make_mesh()
    with with_kernels():
        want = quick_jit(jax.grad(loss))(weights, x)
        with jax.set_mesh(mesh):
            args = place(mesh, weights, [P()] * 4), *place(mesh, [x], [P("batch")])
            records = jaxact.explain(jax.grad(loss), *args, platform="cpu")
            compiled = quick_jit(jax.grad(loss)).lower(*args).compile()
    assert {record.implementation for record in records} == {"native"}
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*args), want, 1e-5 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_attention_runs_its_kernel_on_shards_of_the_heads(key_heads):
    def loss(arrays):
        return jnp.sin(jaxact.dot_product_attention(*arrays, bias)).sum()

    bias = values((1, 4, 8, 8)).astype(np.float32)
    shapes = [(1, 8, 4, 4), *[(1, 8, key_heads, 4)] * 2]
    arrays = [values(shape, i).astype(np.float32) / 2 for i, shape in enumerate(shapes)]
    mesh = make_mesh(heads=2)
    specs = [P(None, None, "heads") if shape[2] > 1 else P() for shape in shapes]
    with with_kernels():
        want = quick_jit(jax.grad(loss))(arrays)
        with jax.set_mesh(mesh):
            placed = place(mesh, arrays, specs)
            assert len(native_operators(jax.grad(loss), placed)) == 2
            assert_close(quick_jit(jax.grad(loss))(placed), want)
            by_position = place(mesh, arrays, [P(None, "heads")] * 3)
            assert not native_operators(jax.grad(loss), by_position)


def test_explain_says_when_a_kernel_needs_a_sharded_axis_whole():
    mesh = make_mesh()
    (x,) = place(mesh, [np.ones((256, 256), np.float32)], [P(None, "batch")])
    (by_rows,), (by_columns,) = (jaxact.explain(jaxact.softmax, x, axis) for axis in (1, 0))
    assert "needs whole" in by_rows.declined["native"]
    assert by_columns.implementation == "native" and by_columns.shapes == ((256, 256),)


@pytest.mark.parametrize(
    "name, kernel, options",
    [
        ("conv", (3, 3, 2, 3), {}),
        ("conv", (3, 3, 2, 3), {"stride": 2}),
        ("conv", (3, 3, 1, 2), {"groups": 2}),
        ("conv_transpose", (3, 3, 1, 2), {"stride": 2, "padding": "SAME"}),
        ("avg_pool", None, {"window": (3, 3), "stride": 1}),
        ("max_pool", None, {"window": (3, 3), "stride": 2}),
        ("lp_pool", None, {"window": (3, 3), "stride": 1}),
    ],
)
@pytest.mark.parametrize(
    "mode, setting", [(AxisType.Auto, "auto"), (AxisType.Explicit, "portable")], ids=str
)
def test_a_sharded_spatial_axis_exchanges_a_halo(name, kernel, options, mode, setting):
    shapes = [(1, 16, 2, 2), kernel] if kernel else [(1, 16, 2, 2)]
    sample, mesh = (
        Sample(OPERATORS[name], name, shapes, {"padding": 1, **options}),
        make_mesh(mode),
    )
    arrays = place(mesh, sample.arrays(np.float32), [P(None, "batch"), P()][: len(shapes)])
    # Explicit sharding gathers a result whose length has changed.
    gathers = mode == AxisType.Explicit and options.get("stride", 1) > 1
    args = arrays, place(mesh, cotangents(sample), [P() if gathers else P(None, "batch")])
    with jax.set_mesh(mesh), jaxact.implementation(setting):
        compiled = quick_jit(with_gradients(sample)).lower(*args).compile()
    assert_close(compiled(*args), expected(sample))
    assert "collective-permute" in compiled.as_text()
    assert gathers or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("name", ["dense", "conv", "max_pool", "layer_norm", "leaky_relu"])
@either_mode
def test_per_example_gradients_of_a_sharded_batch(name, mode):
    sample, mesh = OPERATORS[name].samples[0], make_mesh(mode)
    (x, *weights), factors = sample.arrays(np.float32), cotangents(sample)

    def program(xs, weights):
        return jax.vmap(lambda x: with_gradients(sample)([x, *weights], factors))(xs)

    args = *place(mesh, [np.stack([x] * 4)], [P("batch")]), weights
    want = jax.tree.map(lambda a: np.stack([a] * 4), expected(sample))
    with jax.set_mesh(mesh):
        assert_runs_without_gathering(program, args, want)


@pytest.mark.parametrize("name", ["conv", "max_pool", "softmax", "layer_norm"])
def test_a_partly_manual_shard_map_uses_stablehlo(name):
    sample, mesh = OPERATORS[name].samples[0], make_mesh(AxisType.Auto, batch=2, model=2)
    specs = batch_specs(sample)
    mapped = jax.shard_map(
        sample, mesh=mesh, in_specs=tuple(specs), out_specs=P("batch"), axis_names={"batch"}
    )
    args = place(mesh, sample.arrays(np.float32), specs), cotangents(sample)
    _, text = assert_runs_without_gathering(with_gradients(mapped), args, expected(sample))
    assert 'custom_call_target="jaxact' not in text
    records = jaxact.explain(mapped, *args[0], platform="cpu")
    assert "native" not in {record.implementation for record in records}


def result_spec(fn, *operands):
    """The explicit sharding of a result, from the shape and the sharding of each operand."""
    mesh = make_mesh(a=2, b=2)
    types = [
        jax.ShapeDtypeStruct(s, np.float32, sharding=NamedSharding(mesh, p)) for s, p in operands
    ]
    with jax.set_mesh(mesh):
        return jax.make_jaxpr(fn)(*types).out_avals[0].sharding.spec


@pytest.mark.parametrize(
    "fn, operands, spec",
    [
        # The contracted axis is as long as the result's last, and is no source of it.
        (jaxact.dense, [((4, 8), P("a", "b")), ((8, 8), P())], P("a", None)),
        (jaxact.dense, [((4, 8), P("a")), ((8, 6), P(None, "b"))], P("a", "b")),
        (jaxact.dense, [((4, 8), P("a")), ((8, 6), P(None, "a"))], P("a", None)),
        (
            jaxact.conv_transpose,
            [((4, 2, 8), P("a")), ((1, 8, 8), P(None, None, "b"))],
            P("a", None, None),
        ),
        (
            jaxact.conv_transpose,
            [((4, 2, 8), P("a")), ((1, 6, 8), P(None, "b"))],
            P("a", None, "b"),
        ),
        (
            functools.partial(jaxact.conv, groups=8),
            [((4, 5, 8), P("a", None, "b")), ((3, 1, 8), P())],
            P("a", None, "b"),
        ),
        (
            functools.partial(jaxact.max_pool, window=(2,)),
            [((4, 8, 2), P("a", "b"))],
            P("a", None, None),
        ),
        (jaxact.layer_norm, [((4, 8), P("a")), ((8,), P("b"))], P("a", "b")),
        (
            jax.vmap(jaxact.dense),
            [((4, 4, 4), P("b", "a")), ((4, 4, 4), P("b"))],
            P("b", "a", None),
        ),
    ],
)
def test_a_result_axis_is_sharded_like_the_one_that_it_comes_from(fn, operands, spec):
    assert result_spec(fn, *operands) == spec


def test_pmap_and_eager_unchecked_shard_map():
    sample = OPERATORS["conv"].samples[0]
    x, *weights = sample.arrays(np.float32)
    pmapped = jax.pmap(lambda x: sample(x, *weights), devices=jax.devices("cpu"))
    assert_close(pmapped(x), expected(sample)[0])
    mesh, specs = make_mesh(), batch_specs(sample)
    options = {"in_specs": tuple(specs), "out_specs": P("batch"), "check_vma": False}
    mapped = jax.shard_map(sample, mesh=mesh, **options)
    assert_close(mapped(*place(mesh, [x, *weights], specs)), expected(sample)[0])


def across_devices(fn):
    """Maps `fn(x, where)` over leading axes of 4, with shard_map."""
    return jax.shard_map(
        lambda *arrays: jax.tree.map(lambda y: y[None], fn(*(a[0] for a in arrays))),
        mesh=make_mesh(AxisType.Auto),
        in_specs=P("batch"),
        out_specs=P("batch"),
    )


@pytest.mark.parametrize("spread", [functools.partial(jax.vmap, axis_name="batch"), across_devices])
@pytest.mark.parametrize("offset", [0, 2**14])
def test_every_counted_entry_weighs_the_same_across_devices(spread, offset):
    # The devices count 3, 1, 0 and 2 entries, and the last channel has none at all.
    where = (np.arange(3) < np.c_[[3, 1, 0, 2]])[..., None] & np.array([True, True, False])
    x, direction = np.round(values((4, 3, 3)) * 64) / 64 + offset, values((4, 3, 3), 1)

    def normalize(x, where):
        y, stats = jaxact.batch_norm(x, where=where, axis_name="batch")
        return jnp.where(where, y, 0), *stats

    def reference(h):
        y, *stats = normalization.batch_norm(x + h * direction, where=where)
        return np.where(where, y, 0), *(np.stack([s] * 4) for s in stats)

    def program(x, direction):
        return jax.jvp(lambda x: spread(normalize)(x, where), [x], [direction])

    got = quick_jit(program)(np.float32(np.where(where, x, np.nan)), np.float32(direction))
    assert_close(got, (reference(0), difference(reference, 2**-12)), 4e-6)
