"""Each assumption that jaxact/_compat.py makes about JAX. Flax's are with its models' tests."""

import sys

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from harness import CPU_LOWERINGS, flags, lowered_as, on_cpu
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxact
from jaxact import _compat

X = np.ones((4, 6, 2), np.float32)


def line_of_devices():
    return jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))


def last_equation(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns[-1]


def test_what_a_lowering_rule_is_told():
    seen = []

    def lower(ctx, x):
        seen.append((_compat.is_export(ctx), _compat.is_partitioned(ctx)))
        return [x]

    probe = Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lower)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    sharded = jax.device_put(X, NamedSharding(mesh, P("a")))

    jax.jit(probe.bind).lower(X)
    jax.export.export(jax.jit(probe.bind))(X)
    jax.jit(probe.bind).lower(sharded)
    for manual in {"a"}, {"a", "b"}:
        options = {"in_specs": P("a"), "out_specs": P("a"), "axis_names": manual}
        jax.jit(jax.shard_map(probe.bind, mesh=mesh, **options)).lower(sharded)
    assert seen == [(False, False), (True, False), (False, True), (False, True), (False, False)]


def test_the_product_fence_changes_no_value():
    x = np.float32([np.nan, -np.inf, np.finfo("f").max, np.finfo("f").tiny, 1 / 3, -0.0])
    assert jax.jit(_compat.fence_product)(x).tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "lowering, dtype", [*((name, np.float32) for name in CPU_LOWERINGS), ("cpu", np.float64)]
)
def test_a_product_before_a_sum_is_compiled_right(lowering, dtype):
    """jaxlib 0.10.2 fuses the two, and on some CPUs then gets thousands of these rows wrong."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((40001, 3), (3, 3)))
    forms = [
        jax.vmap(lambda r, w: (jaxact.dense(r, w.T) ** 2).sum(), (0, None)),
        jax.vmap(lambda r, w: (jaxact.dense(w, r[:, None]) ** 2).sum(), (0, None)),
        lambda x, w: (jaxact.dense(w, x.T) ** 2).sum(0),
        lambda x, w: (jaxact.conv(w, x.T[None]) ** 2).sum(0),
        lambda x, w: (jaxact.conv_transpose(w, x[None]) ** 2).sum(0),
    ]
    with jax.enable_x64(dtype is np.float64), on_cpu():
        for form in forms:
            compiled = jax.jit(lowered_as(lowering, form)).lower(x, w).compile()
            np.testing.assert_array_equal(compiled(x, w), ((x @ w.T) ** 2).sum(1))
            fusions = [c for c in compiled.as_text().split("\n\n") if not c.startswith("ENTRY")]
            is_fused = any(" dot(" in fusion and " reduce(" in fusion for fusion in fusions)
            assert not (is_fused and jaxlib.__version__ == "0.10.2")


def test_a_weak_type_can_be_set_and_cleared():
    weak = _compat.with_weak_type(jnp.asarray(X), True)
    assert jax.typeof(weak).weak_type
    assert not jax.typeof(_compat.with_weak_type(weak, False)).weak_type


def test_varying_axes():
    def local(x, shared):
        assert [_compat.varying_axes(jax.typeof(a)) for a in (x, shared)] == [{"a"}, set()]
        assert _compat.unvarying(jax.typeof(x)) == jax.typeof(shared)
        return x

    mapped = jax.shard_map(local, mesh=line_of_devices(), in_specs=(P("a"), P()), out_specs=P("a"))
    assert jax.eval_shape(mapped, X, X[:1]).shape == X.shape


def marks(x):
    aval = jax.typeof(x)
    return _compat.reduced_axes(aval), _compat.unreduced_axes(aval)


def test_reduced_and_unreduced_axes_under_explicit_sharding():
    seen = []

    def transpose(cotangent, x):
        seen.append(_compat.unreduced_axes(x.aval))
        return [cotangent]

    def loss(w):
        assert marks(w) == ({"a"}, set())
        assert _compat.partitions(jax.typeof(w)) == ("b", None, None)
        return jax.sharding.reshard(probe.bind(w), P()).sum()

    probe = Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    ad.deflinear2(probe, transpose)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))):
        jax.make_jaxpr(jax.grad(loss))(jax.device_put(X, P("b", reduced={"a"})))
    assert seen == [{"a"}]


def test_a_manual_cast_changes_only_the_type():
    cast, axes = _compat.define_manual_cast("probe"), frozenset("a")

    def local(x):
        assert marks(cast.bind(x, reduced=axes)) == ({"a"}, set())
        terms = cast.bind(x, unreduced=axes)
        assert marks(terms) == (set(), {"a"})
        return lax.psum(terms, "a"), cast.bind(terms, varying=axes)

    x = np.arange(4, dtype=np.float32)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), devices=jax.devices("cpu"))):
        mapped = jax.shard_map(local, in_specs=P("a"), out_specs=(P(), P("a")))
        total, same = jax.jit(mapped)(jax.device_put(x, P("a")))
    assert (total.tolist(), same.tolist()) == ([6], x.tolist())


def test_the_names_of_the_casts_to_varying():
    def local(x):
        return [lax.pcast(a, "a", to="varying") for a in (x, lax.pcast(x, "a", to="reduced"))]

    mapped = jax.shard_map(local, mesh=line_of_devices(), in_specs=P(), out_specs=P("a"))
    _, *casts = last_equation(mapped, X).params["jaxpr"].eqns
    assert [equation.primitive.name in _compat.CASTS_TO_VARYING for equation in casts] == [True] * 2


def test_partition_count():
    sharded = jax.device_put(X, NamedSharding(line_of_devices(), P("a")))
    assert [_compat.partition_count(jax.jit(jnp.sin).lower(x)) for x in (X, sharded)] == [1, 4]


HIGHER_ORDER = {
    "jit": jax.jit(lax.sin),
    "remat2": jax.checkpoint(lax.sin),
    "scan": lambda x: lax.scan(lambda x, _: (lax.sin(x), None), x, length=2)[0],
    "RematTraced": lambda x: jax.checkpoint(lax.sin)(x),
    "Scan3": lambda x: lax.scan(lambda x, _: (lax.sin(x), None), x, length=2)[0],
    "while": lambda x: lax.while_loop(lambda x: x.max() > 0.5, lax.sin, x),
    "cond": lambda x: lax.cond(x.max() > 0, lax.sin, lax.cos, x),
    "shard_map": lambda x: jax.shard_map(
        lax.sin, mesh=line_of_devices(), in_specs=P("a"), out_specs=P("a")
    )(x),
    closed_call_p.name: lambda x: closed_call(jax.make_jaxpr(lax.sin)(x), x),
}


def closed_call(jaxpr, x):
    return closed_call_p.bind(x, **closed_call_p.get_bind_params({"call_jaxpr": jaxpr}))


@pytest.mark.parametrize("name", _compat.BODY_PARAMETERS)
def test_where_higher_order_primitives_keep_their_code(name):
    with flags(*(["jax_remat3", "jax_scan3"] if name in ("RematTraced", "Scan3") else [])):
        equations = jax.make_jaxpr(HIGHER_ORDER[name])(X).eqns
    (equation,) = (one for one in equations if _compat.kind(one) == name)
    holds_code = {
        key
        for key, value in _compat.parameters(equation).items()
        if isinstance(
            value[0] if isinstance(value, tuple) and value else value, Jaxpr | ClosedJaxpr
        )
    }
    assert holds_code == set(_compat.BODY_PARAMETERS[name])


def test_accelerate_enters_a_closed_call():
    def model(x):
        return closed_call(jax.make_jaxpr(pool)(x), x)[0]

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID")

    x = np.arange(48, dtype=np.float32).reshape(X.shape)
    fast = jaxact.accelerate(model)
    np.testing.assert_array_equal(jax.jit(fast)(x), pool(x))
    assert "jaxact_" in str(jax.make_jaxpr(fast)(x))


def test_calls_have_their_function_s_name_and_code_and_can_be_bound_again():
    def double(x):
        return x + x

    with_rule = jax.custom_jvp(double)
    with_rule.defjvps(lambda tangent, *_: 2 * tangent)
    for call in jax.jit(double), with_rule:
        equation = last_equation(call, X)
        assert _compat.call_name(equation) == "double"
        assert [inner.primitive.name for inner in _compat.call_body(equation).eqns] == ["add"]
        assert _compat.bind_again(equation, [3 * X])[0].max() == 6
    placed = jax.jit(double, out_shardings=NamedSharding(line_of_devices(), P("a")))
    assert _compat.call_body(last_equation(placed, X)) is None
    assert _compat.call_name(last_equation(lax.sin, X)) is None


def test_a_custom_jvp_around_one_operation_is_seen_through():
    def seen(fn):
        with_rule = jax.custom_jvp(fn)
        with_rule.defjvps(lambda tangent, *_: tangent)
        equation = last_equation(with_rule, X)
        return _compat.without_custom_jvp(equation.primitive, equation.params)[0].name

    assert seen(lambda x: lax.sin(x)) == "sin"
    assert seen(lambda x: lax.sin(lax.cos(x))) == "custom_jvp_call"


def test_a_body_knows_its_definition_and_takes_on_its_call_s_scopes():
    def wave(x):
        return jax.named_scope("inner")(lax.sin)(x)

    call = last_equation(jax.named_scope("outer")(jax.jit(wave)), X)
    body = _compat.call_body(call)
    assert _compat.definition_of(call).startswith(f"wave at {__file__}:")
    source = _compat.source_within(call, body.eqns[0], is_at_call=True)
    assert _compat.scopes(call.replace(source_info=source)) == ["outer", "inner"]


def test_the_legacy_attributes_of_a_jaxpr_are_not_used(monkeypatch):
    """From jax 0.12 on, a closed jaxpr is a `Jaxpr`, whose `.jaxpr` is due to be removed."""
    readers = set()

    def legacy(jaxpr):
        readers.add(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return jaxpr

    def loss(x):
        y = jax.jit(lambda x: jax.nn.softmax(jax.nn.softplus(x)))(x)
        return lax.scan(lambda y, _: (jax.checkpoint(jax.nn.gelu)(y), None), y, length=2)[0].sum()

    monkeypatch.setattr(Jaxpr, "jaxpr", property(legacy), raising=False)
    assert jaxact.explain(jaxact.accelerate(jax.grad(loss)), X)
    assert "jaxact" not in readers


def test_a_transposition_is_known_inside_jit():
    known = []
    jax.make_jaxpr(lambda w: known.extend(map(_compat.is_transposition, [w.T, w, -w.T])))(X[0])
    assert known == [True, False, False] and not _compat.is_transposition(jnp.asarray(X[0]).T)
