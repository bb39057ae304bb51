"""float8, operands of mixed types, and named algorithms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import LOWERINGS, cotangents, quick_jit, run, with_gradients
from operators import REPRESENTATIVE

import jaxact

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
NEAR_2_TO_THE_24 = np.float32([2**24, 1, 1, -(2**24)])


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, jnp.float8_e4m3fnuz])
def test_a_type_without_infinities_pools_and_masks(lowering, dtype):
    def program(x, logits):
        pooled = (
            jaxact.max_pool(x, (2,)),
            *jaxact.max_pool_with_indices(-abs(x), (3,), stride=2, padding=1),
        )
        return *pooled, jaxact.softmax(logits, where=np.array([True, False, True]))

    got = run(
        lowering, program, np.array([[1], [-2], [3], [0.5]], dtype), np.array([1, 5, 1], dtype)
    )
    assert [a.astype(float).ravel().tolist() for a in got] == [
        [1, 3],
        [-1, -0.5],
        [0, 3],
        [0.5, 0, 0.5],
    ]


@pytest.mark.parametrize(
    "sample", [s for s in REPRESENTATIVE if np.prod(s.shapes[0]) < 256], ids=repr
)
@pytest.mark.many_cases
def test_float8_is_computed_in_float32_and_rounded_once(sample):
    def program(arrays, factors):
        wide = [x.astype(np.float32) for x in arrays]
        return with_gradients(sample)(arrays, factors), with_gradients(sample)(wide, factors)

    factors = [np.float32(w.astype(E4M3)) for w in cotangents(sample)]
    narrow, wide = quick_jit(program)(sample.arrays(E4M3), factors)
    for got, want in zip(jax.tree.leaves(narrow), jax.tree.leaves(wide), strict=True):
        # Half of the spacing of the normal numbers, and of the subnormal ones.
        np.testing.assert_allclose(np.float64(got), want, rtol=2**-4 + 1e-5, atol=2**-10 + 1e-5)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("other", [E4M3, jnp.bfloat16, np.float32, np.int8])
def test_operands_without_a_common_type_multiply_into_a_preferred_one(lowering, other):
    def products(x, kernel):
        options = {"preferred_element_type": np.float32}
        return [
            jaxact.dense(x, kernel, **options),
            jaxact.conv(x[None], kernel[None], **options)[0],
            jaxact.conv_transpose(x[None], kernel.T[None], **options)[0],
        ]

    for y in run(lowering, products, np.array([96, 96], E5M2), np.array([[96], [2]], other)):
        np.testing.assert_array_equal(y, np.float32([9408]), strict=True)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("rows", [1, 24])
def test_a_float64_algorithm_is_honoured(lowering, rows):
    def products(x, kernel):
        options = {"precision": "F64_F64_F64"}
        return [
            jaxact.dense(x, kernel, **options),
            jaxact.conv(x[..., None], kernel[:, None], **options),
            jaxact.conv(jnp.stack([x, x], -1), jnp.ones((4, 1, 2)), groups=2, **options),
            jax.grad(lambda v: jnp.vdot(jaxact.dense(v, kernel.T, **options), x))(x[:, :1]),
        ]

    for y in run(lowering, products, np.tile(NEAR_2_TO_THE_24, (rows, 1)), np.ones((4, 1), "f")):
        assert y.dtype == np.float32 and (y == 2).all()


def test_no_kernel_takes_another_algorithm_than_its_own():
    x = np.ones((256, 256), np.float32)
    for name, taken in ("F32_F32_F32", True), ("BF16_BF16_F32", False), ("highest", True):
        (record,) = jaxact.explain(
            lambda x, name=name: jaxact.dense(x, x, precision=name), x, platform="cpu"
        )
        assert (record.implementation == "native") == taken
