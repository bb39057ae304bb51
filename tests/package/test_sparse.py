"""Sparse operands give what their dense form gives, for every operator and format."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, in_turns, python, quick_jit, run
from jax.experimental import sparse
from jax.experimental.sparse import BCOO, BCSR
from operators import ONE_EACH, values

import jaxact


def untidy(shape, n_batch=0, n_dense=0, kind=BCOO, dtype=np.float32, seed=0):
    """A sparse array with unsorted, repeated and padded indices, and its dense form.

    The padding holds NaN. Repeated entries differ in sign, and their sums are exact in float32.
    """
    rng = np.random.default_rng(seed)
    batch, block = shape[:n_batch], shape[len(shape) - n_dense :]
    sizes = shape[n_batch : len(shape) - n_dense]
    stored = max(np.prod(sizes, dtype=int) // 2, 1)
    indices = rng.integers(sizes, size=(*batch, stored + 3, len(sizes)), dtype=np.int32)
    data = values((*batch, stored + 3, *block), seed).astype(dtype)
    indices[..., -3, :], indices[..., -2:, :] = indices[..., 0, :], sizes
    entries = np.moveaxis(data, n_batch, 0)
    entries[-3], entries[-2:] = -np.sign(entries[0]) / 2, np.nan
    if kind is BCSR:
        order = np.argsort(indices[..., 0], stable=True)
        indices = np.take_along_axis(indices, order[..., None], -2)
        data = np.take_along_axis(data, order.reshape(order.shape + (1,) * n_dense), n_batch)
    dense = np.zeros(shape)
    for entry in np.ndindex(*batch, stored + 1):
        dense[(*entry[:-1], *indices[entry])] += data[entry].astype(float)
    if kind is BCOO:
        return BCOO((data, indices), shape=shape), dense
    indptr = (indices[..., :1] < np.arange(sizes[0] + 1)).sum(-2, np.int32)
    return BCSR((data, indices[..., 1], indptr), shape=shape), dense


def with_data(x, data):
    leaves, tree = jax.tree.flatten(x)
    return tree.unflatten([data, *leaves[1:]])


def at_stored(dense, x):
    """The entries of a dense array where x stores one, and 0 for x's padding."""
    coordinates = x if isinstance(x, BCOO) else x.to_bcoo()
    result, indices = np.zeros(x.data.shape), np.asarray(coordinates.indices)
    for entry in np.ndindex(indices.shape[:-1]):
        with contextlib.suppress(IndexError):
            result[entry] = dense[(*entry[:-1], *indices[entry])]
    return result


def densified(results):
    return [y.todense() if isinstance(y, BCOO | BCSR) else y for y in results]


LAYOUTS = {
    "vector": {"shape": (6,)},
    "coo": {"shape": (5, 4)},
    "csr": {"shape": (5, 4), "kind": BCSR},
    "rows": {"shape": (5, 4), "n_dense": 1},
    "batch": {"shape": (3, 4), "n_batch": 1},
    "coo-3": {"shape": (3, 2, 4)},
    "csr-batch": {"shape": (2, 3, 4), "n_batch": 1, "kind": BCSR},
    "csr-blocks": {"shape": (3, 2, 4), "n_dense": 1, "kind": BCSR},
    "rows-3": {"shape": (5, 2, 4), "n_dense": 2},
    "rows-4": {"shape": (5, 2, 3, 4), "n_dense": 3},
    "mixed-4": {"shape": (2, 3, 2, 4), "n_batch": 1, "n_dense": 1},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
matrices = pytest.mark.parametrize("name", ["coo", "csr", "rows", "batch"])


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "sample, index",
    [(s, i) for s in ONE_EACH for i in range(len(s.shapes)) if s.operator.name != "max_unpool"],
    ids=repr,
)
def test_any_operand_of_any_operator_may_be_sparse(sample, index):
    operator, arrays = sample.operator, sample.arrays()
    shape = arrays[index].shape
    rank = len(shape)
    x, arrays[index] = untidy(shape, n_dense=(rank > 2) * (rank - 1), kind=(BCOO, BCSR)[rank == 2])
    want = sample.reference(*arrays)
    zero = sample.reference(np.zeros(sample.shapes[0]), *arrays[1:])[0]
    stays_sparse = operator.elementwise and index == 0 and not zero.any()
    stays_quiet = stays_sparse or (operator.name == "dense" and index < 2)
    size = f"{operator.name}: .* {np.prod(shape)} elements, {4 * np.prod(shape)} bytes"
    fallback = pytest.warns(jaxact.SparseFallbackWarning, match=size)
    operands = [x if i == index else np.float32(a) for i, a in enumerate(arrays)]

    def program(*operands):
        results = operator.function(
            **dict(zip(operator.operands, operands, strict=False)), **sample.options
        )
        results = jax.tree.leaves(results, lambda y: isinstance(y, BCOO | BCSR))
        assert isinstance(results[0], type(x) if stays_sparse else jax.Array)
        return densified(results)

    with contextlib.nullcontext() if stays_quiet else fallback:
        got = quick_jit(program)(*operands)
    if operator.name == "celu" and index == 1:  # Its alpha must not be 0.
        got, want = (np.asarray(y[0])[:, arrays[1] != 0] for y in (got, want))
    assert_close(got, want)


@every_layout
def test_an_activation_keeps_the_format_and_has_gradients(layout):
    x, dense = untidy(**layout)
    slope, factor = values(dense.shape[-1:], 1), values(dense.shape, 2)

    def loss(data, slope):
        y = jaxact.tanh(jaxact.leaky_relu(with_data(x, data), slope))
        return (y.todense() * factor).sum(), y

    program = quick_jit(jax.grad(loss, (0, 1), has_aux=True))
    gradients, y = program(x.data, np.float32(slope))
    assert (type(y), y.shape, y.n_batch, y.n_dense) == (type(x), x.shape, x.n_batch, x.n_dense)
    want = np.tanh(np.where(dense < 0, slope * dense, dense))
    inner = factor * (1 - want**2)
    dslope = (inner * np.minimum(dense, 0)).reshape(-1, slope.size).sum(0)
    assert_close(quick_jit(lambda y: y.todense())(y), want)
    assert_close(gradients, (at_stored(inner * np.where(dense < 0, slope, 1), x), dslope))


either_form = pytest.mark.parametrize("lowering", ["native", "portable"])


@either_form
@pytest.mark.parametrize("name, dtype", in_turns(LAYOUTS, ["float32", "bfloat16"]))
def test_dense_with_sparse_data(name, dtype, lowering):
    x, dense = untidy(**LAYOUTS[name], dtype=dtype)
    kernel, bias = values((dense.shape[-1], 3), 1), values(3, 2)
    dy = values((*dense.shape[:-1], 3), 3)

    def program(data, kernel, bias, dy):
        y, pullback = jax.vjp(lambda d, *a: jaxact.dense(with_data(x, d), *a), data, kernel, bias)
        return y, pullback(dy)

    got = run(lowering, program, x.data, *(a.astype(dtype) for a in (kernel, bias, dy)))
    rows, dys = dense.reshape(-1, len(kernel)), dy.reshape(-1, 3)
    assert got[0].dtype == dtype
    assert_close(
        got, (dense @ kernel + bias, (at_stored(dy @ kernel.T, x), rows.T @ dys, dys.sum(0)))
    )


@either_form
@matrices
def test_dense_with_a_sparse_kernel(name, lowering):
    kernel, dense = untidy(**LAYOUTS[name])
    x, dy = values((2, 3, len(dense)), 1), values((2, 3, 4), 2)

    def program(x, data, dy):
        y, pullback = jax.vjp(lambda x, data: jaxact.dense(x, with_data(kernel, data)), x, data)
        return y, pullback(dy)

    got = run(lowering, program, np.float32(x), kernel.data, np.float32(dy))
    dkernel = at_stored(np.einsum("abi,abo->io", x, dy), kernel)
    assert_close(got, (x @ dense, (dy @ dense.T, dkernel)))


@either_form
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64])
def test_dense_drops_an_entry_with_any_index_out_of_range(dtype, lowering):
    info, kernel = np.iinfo(dtype), np.float32(values((3, 2)))
    far = 2**32 + 1 if dtype == np.int64 else info.max
    indices = [[1, 0, 2], [0, 2, 1], [2, 0, 0], [0, 0, 3], [far, 0, 0], [0, far, 0], [0, 0, far]]
    dense = np.zeros((2, 2, 3))
    dense[1, 0, 2] = 1
    if info.min < 0:  # As in JAX, a negative one counts from the end, but only once.
        indices += [[-2, -1, -3], [0, -3, 0], [0, 0, -far]]
        dense[0, 1, 0] = 1
    with jax.enable_x64(dtype == np.int64):
        x = BCOO((np.ones(len(indices), "f"), np.array(indices, dtype)), shape=dense.shape)
        assert_close(run(lowering, jaxact.dense, x, kernel), dense @ kernel)


def test_dense_with_data_or_indices_that_examples_share():
    data, indices = np.float32([[1, 2], [3, 4]]), np.int32([[[0], [2]], [[1], [1]]])
    kernel = np.float32(values((3, 2)))
    for buffers in (data[:1], indices), (data, indices[:1]), (data[:1], indices[:1]):
        x = BCOO(buffers, shape=(2, 3))
        assert_close(jaxact.dense(x, kernel), np.float64(x.todense()) @ kernel)
        assert_close(jaxact.dense(kernel, x), kernel @ np.float64(x.todense()))


def test_dense_of_two_sparse_operands_densifies_the_kernel():
    (x, dense_x), (kernel, dense_kernel) = untidy((5, 4)), untidy((4, 3), kind=BCSR)
    with pytest.warns(jaxact.SparseFallbackWarning, match=r"dense: .*\(4, 3\)"):
        assert_close(quick_jit(jaxact.dense)(x, kernel), dense_x @ dense_kernel)


@pytest.mark.parametrize(
    "kind, buffers",
    [
        (BCOO, ([2.0], [[0, 0]])),
        (BCSR, ([2.0], [0], [0, 1, 1])),
        (BCOO, ([2.0, 0.0, 0.0], [[0, 0], [2, 2], [2, 2]])),  # With padding.
    ],
)
@either_form
def test_dense_skips_unstored_entries_even_against_inf(kind, buffers, lowering):
    x = kind((np.float32(buffers[0]), *map(np.int32, buffers[1:])), shape=(2, 2))
    other = np.float32([[1, 3], [np.inf, np.nan]])
    np.testing.assert_array_equal(run(lowering, jaxact.dense, x, other), [[2, 6], [0, 0]])
    np.testing.assert_array_equal(run(lowering, jaxact.dense, other.T, x), [[2, 0], [6, 0]])


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_vmap_over_sparse_examples_and_over_kernels(kind):
    x, dense = untidy((2, 3, 4), n_batch=1, kind=kind)
    kernels = np.float32(values((5, 4, 2)))

    def layer(x, kernel):
        return jaxact.dense(jaxact.relu(x), kernel)

    nested = jax.vmap(jax.vmap(layer, (0, None)), (None, 0))
    assert_close(quick_jit(nested)(x, kernels), np.maximum(dense, 0) @ kernels[:, None])
    assert_close(quick_jit(jax.vmap(jaxact.relu))(x).todense(), np.maximum(dense, 0))
    with pytest.warns(jaxact.SparseFallbackWarning):
        pooled = quick_jit(jax.vmap(lambda x: jaxact.sum_pool(x, (3,))))(x)
    assert_close(pooled, dense.sum(1, keepdims=True))


def test_only_stored_entries_have_gradients_through_a_fallback():
    x, dense = untidy((5, 4))
    with pytest.warns(jaxact.SparseFallbackWarning):
        gradient = quick_jit(sparse.grad(lambda x: jaxact.softrelu(x).sum()))(x)
    np.testing.assert_array_equal(gradient.indices, x.indices)
    assert_close(gradient.data, at_stored(1 / (1 + np.exp(-dense)), x))


def test_sparse_masks_and_indices():
    def program(*dense):
        y, indices, where = (BCOO.fromdense(x, nse=2) for x in dense)
        return jaxact.max_unpool(y, indices, (3,)), jaxact.softmax(np.ones(2), where=where)

    with pytest.warns(jaxact.SparseFallbackWarning):
        got = quick_jit(program)(np.float32([[5], [3]]), np.int32([[0], [2]]), np.arange(2) == 1)
    assert_close(got, (np.c_[[5, 0, 3]], np.array([0, 1])))


def test_integers_and_empty_arrays():
    x = BCOO((np.int8([3, -5, 2]), np.int32([[0, 1], [0, 1], [1, 0]])), shape=(2, 2))
    assert jaxact.relu(x).dtype == np.int8
    np.testing.assert_array_equal(jaxact.relu(x).todense(), [[0, 0], [2, 0]])
    assert_close(jaxact.dense(x, np.eye(2, dtype=np.int8)), np.array([[0, -2], [2, 0]]))
    for shape in (3, 4), (0, 4), (3, 0):
        nothing = sparse.empty(shape, np.float32)

        def program(x, shape=shape):
            y = jaxact.tanh(x)
            return jaxact.dense(y, jnp.ones((shape[1], 2))), jaxact.dense(jnp.ones(shape[0]), y)

        assert_close(quick_jit(program)(nothing), (np.zeros((shape[0], 2)), np.zeros(shape[1])))


def test_every_fallback_warns_at_the_caller_s_line():
    x = BCOO.fromdense(np.eye(2, dtype=np.float32))
    with pytest.warns(jaxact.SparseFallbackWarning) as caught:
        for _ in range(2):
            jaxact.sigmoid(x)
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("dtype, size", [(np.int8, 128), (np.int32, 2**32)])
def test_a_dimension_too_large_for_the_index_type(dtype, size):
    x = BCOO((np.float32([1]), np.zeros((1, 2), dtype)), shape=(size, 1))
    for name, args in ("relu", ()), ("sigmoid", ()), ("dense", (np.ones((1, 1)),)):
        with pytest.raises(
            jaxact.ShapeError, match=f"{name}: .*too large for its {dtype.__name__}"
        ):
            getattr(jaxact, name)(x, *args)


@pytest.mark.parametrize("n_dense", [0, 1])
def test_memory_follows_the_stored_entries(n_dense):
    """The dense form of x would take 4 GB, and a term per stored entry and output 1 GB."""
    shape, stored, outputs = (10**6, 1000), 1000, 256
    buffers = np.ones((stored, *shape[2 - n_dense :]), "f"), np.ones((stored, 2 - n_dense), "i")
    x, kernel = BCOO(buffers, shape=shape), jax.ShapeDtypeStruct((1000, outputs), np.float32)
    program = quick_jit(lambda x, kernel: jaxact.dense(jaxact.relu(x), kernel))
    assert program.lower(x, kernel).compile().memory_analysis().temp_size_in_bytes < 10**8


def test_jaxact_works_without_scipy():
    """JAX's sparse module needs SciPy, which newer versions of JAX do not install."""
    program = (
        "import sys, jaxact; jaxact.relu([1.0]); print('jax.experimental.sparse' in sys.modules)"
    )
    assert python("-c", program).stdout.strip() == "False"
