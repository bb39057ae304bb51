"""Operands that are reduced or unreduced along a mesh axis, in explicit sharding and shard_map."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, cotangents, expected, floats, local_form, quick_jit, uses_of
from jax import lax
from jax.experimental.sparse import BCOO
from jax.sharding import NamedSharding, PartitionSpec as P, reshard
from operators import ONE_EACH, OPERATORS, values

import jaxact

REDUCED, UNREDUCED = P(reduced={"d"}), P(unreduced={"d"})
PRODUCTS = ("dense", "conv", "conv_transpose")


def with_all_weights(operator):
    sample = max(operator.samples, key=lambda sample: len(sample.shapes))
    if "temperature" in operator.operands:  # The table's has a batch axis, unlike a weight.
        return dataclasses.replace(sample, shapes=((4, 5), ()))
    return sample


WEIGHTED = [
    sample
    for sample in map(with_all_weights, OPERATORS.values())
    if len(sample.shapes) > sample.operator.batched
]
# The other convolutions are lowered in other ways.
GROUPED = [OPERATORS["conv"].samples[1], *OPERATORS["conv_transpose"].samples[1:3]]
LAYERS = [OPERATORS[name].samples[0] for name in ("dense", "conv", "layer_norm", "leaky_relu")]
# One of each way in which a weight's gradient is summed.
TWO_LAYERS = [LAYERS[0], LAYERS[-1]]

either_mode = pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])


@pytest.fixture(autouse=True)
def mesh():
    mesh = jax.make_mesh((2, 2), ("d", "m"), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        yield mesh


def place(arrays, specs):
    return [jax.device_put(x, spec) for x, spec in zip(arrays, specs, strict=True)]


def whole(tree):
    """The arrays on the host. An unreduced one, which must not be split too, is added up."""

    def add_terms(x):
        mesh, unreduced = x.sharding.mesh, x.sharding.spec.unreduced
        copies = np.prod([size for name, size in mesh.shape.items() if name not in unreduced])
        terms = [np.asarray(shard.data, np.float64) for shard in x.addressable_shards]
        return np.float32(sum(terms) / copies)

    return jax.tree.map(lambda x: add_terms(x) if x.sharding.spec.unreduced else np.array(x), tree)


def specs_of(sample, data, weights):
    return [data if i < sample.operator.batched else weights for i in range(len(sample.shapes))]


def in_mode(manual, fn, in_specs, out_specs):
    return jax.shard_map(fn, in_specs=tuple(in_specs), out_specs=out_specs) if manual else fn


def with_gradients(fn, factors, wanted=None):
    """`arrays -> (results, gradients)`, with no communication besides that of `fn`'s own."""

    def program(arrays):
        def differentiable(*chosen):
            given = dict(zip(indices, chosen, strict=True))
            results = fn(*(given.get(i, x) for i, x in enumerate(arrays)))
            return floats(results), results

        indices = range(len(arrays)) if wanted is None else wanted
        outputs, pullback, results = jax.vjp(
            differentiable, *(arrays[i] for i in indices), has_aux=True
        )
        pairs = zip(outputs, factors, strict=True)
        return results, list(pullback([as_cotangent(w, y) for y, w in pairs]))

    return program


def as_cotangent(w, y):
    spec = jax.typeof(y).sharding.spec
    w = jnp.asarray(w, y.dtype)
    if spec.reduced:
        # Every device gets a term, so that losing one or counting it twice shows.
        terms = reshard(jnp.stack([w * 3, w * -2]), P("d"))
        return lax.reduce_sum(terms, (0,), out_sharding=UNREDUCED)
    return reshard(w, spec)


def run(program, *args):
    """The results, and the collectives that it takes to compute them."""
    compiled = quick_jit(program).lower(*args).compile()
    pattern = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)[-\w]*\("
    return compiled(*args), re.findall(pattern, compiled.as_text())


@pytest.mark.parametrize("sample", [*WEIGHTED, *GROUPED], ids=repr)
@either_mode
def test_a_reduced_weight_has_an_unreduced_gradient_and_no_all_reduce(sample, manual):
    specs = specs_of(sample, P("d"), REDUCED)
    local, out_specs = local_form(sample, "d") if manual else (sample, None)
    program = with_gradients(in_mode(manual, local, specs, out_specs), cotangents(sample))
    got, collectives = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))
    assert all(g.sharding.spec.unreduced == {"d"} for g in got[1][sample.operator.batched :])
    # The batch's statistics need theirs.
    assert set(collectives) == ({"all-reduce"} if sample.operator.name == "batch_norm" else set())


@pytest.mark.many_cases
@pytest.mark.parametrize("sample", ONE_EACH, ids=repr)
@either_mode
def test_reduced_data_gives_a_reduced_result_except_in_a_product(sample, manual):
    specs = specs_of(sample, REDUCED, REDUCED)
    out_spec = P() if sample.operator.name in (*PRODUCTS, "dot_product_attention") else REDUCED
    program = with_gradients(in_mode(manual, sample, specs, out_spec), cotangents(sample))
    got, collectives = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))
    assert all(y.sharding.spec.reduced == out_spec.reduced for y in got[0])
    assert all(g.sharding.spec.unreduced == {"d"} for g in got[1])
    assert not (manual and collectives)


@pytest.mark.parametrize("sample", TWO_LAYERS, ids=repr)
@pytest.mark.parametrize("data", [P(), P(("d", "m"))], ids=["replicated", "both_axes"])
@either_mode
def test_a_reduced_weight_goes_with_any_data(sample, data, manual):
    specs = specs_of(sample, data, REDUCED)
    program = with_gradients(in_mode(manual, sample, specs, data), cotangents(sample))
    got, _ = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))
    assert not got[0][0].sharding.spec.reduced


@pytest.mark.parametrize("name", ["dense", "batch_norm_inference", "group_norm"])
def test_the_bias_alone_may_be_reduced_and_differentiated(name):
    sample = OPERATORS[name].samples[0]
    specs = [*specs_of(sample, P("d"), P())[:-1], REDUCED]
    program = with_gradients(sample, cotangents(sample), wanted=[len(specs) - 1])
    (_, gradients), collectives = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(gradients), expected(sample)[1][-1:])
    assert not collectives


@pytest.mark.parametrize(
    "fn, shapes, kernel_spec",
    [
        (jaxact.dense, [(4, 3), (3, 6)], P(None, "d")),
        (jaxact.conv, [(4, 5, 3), (2, 3, 6)], P(None, None, "d")),
        (jaxact.conv_transpose, [(4, 5, 3), (2, 6, 3)], P(None, "d")),
    ],
    ids=PRODUCTS,
)
def test_reduced_data_with_a_kernel_that_is_split_by_its_outputs(fn, shapes, kernel_spec):
    arrays = [np.float32(values(shape)) for shape in shapes]
    factors = [values(jax.eval_shape(fn, *arrays).shape, 1)]
    program = with_gradients(lambda *arrays: [fn(*arrays)], factors)
    got, collectives = run(program, place(arrays, [REDUCED, kernel_spec]))
    assert_close(whole(got), quick_jit(program)(place(arrays, [P(), P()])))
    assert set(collectives) <= (set() if fn is jaxact.dense else {"all-reduce"})


@pytest.mark.parametrize(
    "specs",
    [(P("d", "m"), P(reduced={"d", "m"})), (P("d"), P(reduced={"d", "m"}))],
    ids=["two_batch_axes", "one_batch_axis"],
)
def test_dense_in_half_precision_may_be_reduced_along_two_axes(specs):
    x, w = values((4, 6, 3)).astype(jnp.bfloat16), values((3, 2)).astype(jnp.bfloat16)
    x = np.round(x)  # So that each device's share of the gradient is exact.
    program = with_gradients(lambda x, w: [jaxact.dense(x, w)], [np.ones((4, 6, 2))], wanted=[1])
    (_, (gradient,)), collectives = run(program, place([x, w], specs))
    assert jax.typeof(gradient).sharding.spec == P(None, None, unreduced={"d", "m"})
    assert gradient.dtype == w.dtype
    assert_close(whole(gradient), np.float32(x).sum((0, 1))[:, None] * np.ones(2))
    assert not collectives


def test_dense_communicates_like_dot_with_a_kernel_that_is_split_too():
    arrays = [np.float32(values(shape)) for shape in [(4, 3), (3, 6)]]
    placed = place(arrays, [P("d"), P(None, "m", reduced={"d"})])
    (got, ours), (want, theirs) = (
        run(with_gradients(lambda x, w, fn=fn: [fn(x, w)], [values((4, 6), 1)]), placed)
        for fn in (jaxact.dense, jnp.dot)
    )
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(reshard(got, P()), reshard(want, P()))
    assert ours == theirs


def test_a_scale_may_be_split_along_one_mesh_axis_and_reduced_along_another():
    sample = OPERATORS["group_norm"].samples[0]
    specs = specs_of(sample, P("d"), P("m", reduced={"d"}))
    arrays = place(sample.arrays(np.float32), specs)
    got, _ = run(with_gradients(sample, cotangents(sample)), arrays)
    assert_close(reshard(got, P()), expected(sample))


def test_an_empty_batch():
    arrays = place([np.ones((0, 3), np.float32), np.ones((3, 2), np.float32)], [P("d"), REDUCED])
    gradient = quick_jit(jax.grad(lambda x, w: jaxact.dense(x, w).sum(), 1))(*arrays)
    assert_close(whole(gradient), np.zeros((3, 2)))


@pytest.mark.parametrize("sample", TWO_LAYERS, ids=repr)
def test_reverse_mode_over_the_gradient(sample):
    def penalty(arrays):
        _, gradients = with_gradients(sample, cotangents(sample))(arrays)
        return (reshard(gradients[1], P()) ** 2).sum() + (gradients[0] ** 2).sum()

    got, want = (
        quick_jit(jax.grad(penalty))(place(sample.arrays(np.float32), specs_of(sample, *specs)))
        for specs in [(P("d"), REDUCED), (P(), P())]
    )
    assert_close(whole(got), whole(want))


@pytest.mark.parametrize("index", [2, 6], ids=["channels_first", "reflect"])
def test_a_convolution_s_other_forms(index):
    sample = OPERATORS["conv"].samples[index]
    arrays = place(sample.arrays(np.float32), specs_of(sample, REDUCED, REDUCED))
    got, _ = run(with_gradients(sample, cotangents(sample)), arrays)
    assert_close(whole(got), expected(sample))


@pytest.mark.parametrize("sample", LAYERS, ids=repr)
@either_mode
def test_vmap_over_the_batch(sample, manual):
    def mapped(x, *weights):
        return jax.vmap(lambda x: sample(x, *weights))(x)

    specs = specs_of(sample, P("d"), REDUCED)
    program = with_gradients(in_mode(manual, mapped, specs, P("d")), cotangents(sample))
    got, collectives = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))
    if manual or sample.operator.name in PRODUCTS:
        assert not collectives


@pytest.mark.parametrize("sample", TWO_LAYERS, ids=repr)
@either_mode
def test_vmap_over_weights(sample, manual):
    def member(x, first, *rest):
        # `jax.vmap` maps no reduced array under explicit sharding, but one may arise inside it.
        return sample(x, first if manual else reshard(first, REDUCED), *rest)

    def ensemble(x, first, *rest):
        results = jax.vmap(lambda w: member(x, w, *rest))(jnp.stack([first, first]))
        return [y.mean(0) for y in results]

    specs = specs_of(sample, P("d"), REDUCED)
    specs[1] = REDUCED if manual else P()
    program = with_gradients(in_mode(manual, ensemble, specs, P("d")), cotangents(sample))
    got, _ = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))


@pytest.mark.parametrize("sample", TWO_LAYERS, ids=repr)
@either_mode
def test_gradients_add_up_over_a_scan_with_no_all_reduce(sample, manual):
    specs = specs_of(sample, P("d"), REDUCED)
    step = in_mode(manual, sample, specs, P("d"))

    def loop(x, *weights):
        _, results = lax.scan(lambda _, x: (None, step(x, *weights)), None, jnp.stack([x, x]))
        return [y.mean(0) for y in results]

    arrays = place(sample.arrays(np.float32), specs)
    got, collectives = run(with_gradients(loop, cotangents(sample)), arrays)
    assert_close(whole(got), expected(sample))
    assert not collectives


@pytest.mark.parametrize("sample", TWO_LAYERS, ids=repr)
@pytest.mark.parametrize("data", [P("d"), REDUCED], ids=["sharded", "reduced"])
@either_mode
def test_forward_mode_over_the_gradient(sample, data, manual):
    specs = specs_of(sample, data, REDUCED)
    out_spec = P() if data == REDUCED and sample.operator.name in PRODUCTS else data

    def tangents(fn, specs):
        program = functools.partial(jax.jvp, with_gradients(fn, cotangents(sample)))
        point, direction = (place(sample.arrays(np.float32, seed), specs) for seed in (0, 1))
        return whole(quick_jit(program)([point], [direction])[1])

    got = tangents(in_mode(manual, sample, specs, out_spec), specs)
    assert_close(got, tangents(sample, [P()] * len(specs)))


@either_mode
def test_mxnet_s_prelu(manual):
    def prelu(x, gamma):
        return [jaxact.mx.LeakyReLU(x, gamma, act_type="prelu")]

    sample, specs = OPERATORS["leaky_relu"].samples[0], [P("d"), REDUCED]
    program = with_gradients(in_mode(manual, prelu, specs, P("d")), cotangents(sample))
    got, collectives = run(program, place(sample.arrays(np.float32), specs))
    assert_close(whole(got), expected(sample))
    assert not collectives


def test_eager_calls_need_no_mesh_in_force(mesh):
    for sample in LAYERS:
        specs = [NamedSharding(mesh, spec) for spec in specs_of(sample, P("d"), REDUCED)]
        arrays = place(sample.arrays(np.float32), specs)
        factors = place(cotangents(sample), specs[:1])
        with jax.set_mesh(None):
            results, pullback = jax.vjp(sample, *arrays)
            assert_close(whole((results, list(pullback(factors)))), expected(sample))


def test_accelerate_in_shard_map():
    def model(x, kernel, slope):
        return [jax.nn.leaky_relu(lax.conv(x, kernel, (1,), "VALID"), slope)]

    specs = [P("d"), REDUCED, REDUCED]
    arrays = place([np.float32(values(shape)) for shape in [(4, 2, 5), (2, 2, 1), ()]], specs)
    stock = in_mode(True, model, specs, P("d"))
    (got, collectives), (want, _) = (
        run(with_gradients(fn, [values((4, 2, 5), 1)]), arrays)
        for fn in (jaxact.accelerate(stock), stock)
    )
    assert_close(whole(got), whole(want))
    assert not collectives
    swapped = [use.operator.name for use in uses_of(jaxact.accelerate(stock), *arrays)]
    assert swapped == ["conv", "leaky_relu"]


def test_accelerate_keeps_the_all_reduce_deferred():
    def model(x, w):
        return [jax.nn.sigmoid(x @ jnp.tanh(w))]

    arrays = place([np.float32(values(shape) / 4) for shape in [(4, 3), (3, 2)]], [P("d"), REDUCED])
    (got, collectives), (want, _) = (
        run(with_gradients(fn, [values((4, 2), 1)]), arrays)
        for fn in (jaxact.accelerate(model), model)
    )
    assert_close(whole(got), whole(want))
    assert not collectives
    assert [use.operator.name for use in uses_of(jaxact.accelerate(model), *arrays)] == ["sigmoid"]


def assert_refuses_each_operand(name, fn, shapes, manual):
    mesh, cure = jax.sharding.get_abstract_mesh(), "psum" if manual else "reshard"
    for index in range(len(shapes)):
        specs = [UNREDUCED if i == index else P() for i in range(len(shapes))]
        types = [
            jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))
            for shape, spec in zip(shapes, specs, strict=True)
        ]
        with pytest.raises(TypeError, match=rf"^{name}\w*: .* unreduced along .*'d'.*{cure}\("):
            jax.eval_shape(in_mode(manual, fn, specs, P()), *types)


@pytest.mark.parametrize("sample", dict.fromkeys([*ONE_EACH, *WEIGHTED]), ids=repr)
@either_mode
def test_an_unreduced_operand_is_refused(sample, manual):
    assert_refuses_each_operand(sample.operator.name, sample, sample.shapes, manual)


@either_mode
def test_so_are_an_unreduced_eps_and_the_partner_of_a_sparse_operand(manual):
    sparse = BCOO((np.ones(2, np.float32), np.int32([[0, 0], [1, 2]])), shape=(2, 3))
    product = functools.partial(jaxact.dense, sparse)
    assert_refuses_each_operand("dense", product, [(3, 2), (2,)], manual)
    normalize = functools.partial(jaxact.layer_norm, np.ones(3))
    assert_refuses_each_operand("layer_norm", lambda eps: normalize(eps=eps), [()], manual)


@either_mode
def test_the_cure_in_the_message_works(manual):
    x = np.float32(values((2, 6)))

    def program(x, cure):
        if manual:
            return jaxact.relu(cure(lax.pcast(x[0], "d", to="unreduced")))
        return jaxact.relu(cure(lax.reduce_sum(x, (0,), out_sharding=UNREDUCED)))

    def call(cure):
        fn = in_mode(manual, functools.partial(program, cure=cure), [P("d")], P())
        return jax.jit(fn)(jax.device_put(x, P("d")))

    with pytest.raises(TypeError) as error:
        call(lambda x: x)
    cure = re.search(r"first, with (.*)\.", str(error.value))[1]
    assert_close(call(lambda x: eval(cure, {"jax": jax, "operand": x})), np.maximum(x.sum(0), 0))
