"""`jaxact.testing` accepts what agrees, and finds what does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import on_cpu
from operators import values

import jaxact
from jaxact.lowering._core.setting import current_setting
from jaxact.primitives._linear import operators
from jaxact.testing import assert_implementations_agree

X = np.float32(values((4, 6, 2)))


@pytest.fixture(autouse=True)
def _automatic_choice_on_cpu():
    with on_cpu(), jaxact.implementation("auto"):
        yield


def pool(x):
    return jaxact.max_pool(x, (2,))


class TestAssertImplementationsAgree:
    @pytest.mark.thorough
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_accepts_a_model_with_arguments_and_results_of_every_kind(self, dtype):
        """The bias before a batch norm has no gradient but rounding errors, which do not agree."""

        def model(parameters, x, window, name):
            y = jaxact.batch_norm(jaxact.conv(x, *parameters, groups=2))[0]
            return {"pooled": jaxact.max_pool_with_indices(y, window), "name": name}

        parameters = values((3, 1, 2)).astype(dtype), values(2).astype(dtype)
        assert_implementations_agree(model, parameters, X.astype(dtype), (2,), "stem")

    def test_accepts_half_precision_nan_and_complex(self):
        x = np.where(X > 3, np.nan, X)
        assert_implementations_agree(pool, x.astype(jnp.bfloat16))
        assert_implementations_agree(lambda x: jaxact.sum_pool(x, (6,)), np.complex64(X * 1j))

    @pytest.mark.parametrize(
        "fault", [lambda y: y * 1.001, lambda y: y.at[0, 0, 0].set(np.nan), lambda y: y[:, :-1]]
    )
    def test_finds_a_wrong_value(self, fault):
        def model(x):
            return fault(x) if current_setting().implementation == "xla" else x

        with pytest.raises(AssertionError, match="differs between 'xla' and 'portable'"):
            assert_implementations_agree(model, X)

    def test_finds_a_kernel_gradient_in_the_wrong_layout(self, monkeypatch):
        operator = operators.conv.kernel_gradient
        (right,) = (form for form in operator.candidates if form.name == "depthwise_kernel")
        wrong = right._replace(run=lambda *a, **params: right.run(*a, **params).swapaxes(0, 1))
        monkeypatch.setattr(operator, "candidates", [wrong, *operator.candidates])
        # No other test has these shapes, so no cache holds the right or keeps the wrong program.
        x, kernel = np.float32(values((1, 3, 3, 19))), np.float32(values((2, 2, 1, 19)))
        with pytest.raises(AssertionError, match=r"gradient\[1\] differs between 'auto'"):
            assert_implementations_agree(lambda *a: jaxact.conv(*a, groups=19), x, kernel)

    @pytest.mark.parametrize("dtype, weight", [("bfloat16", 2**-8), ("float32", 2**-20)])
    def test_finds_a_wrong_gradient_that_is_small_beside_another(self, dtype, weight):
        def model(x, kernel):
            if current_setting().implementation == "auto":
                x = jax.lax.stop_gradient(2 * x) - x
            return jaxact.conv(x, kernel)

        kernel = (values((3, 2, 2)) * weight).astype(dtype)
        with pytest.raises(AssertionError, match=r"gradient\[0\] differs between 'auto'"):
            assert_implementations_agree(jax.jit(model), X.astype(dtype), kernel)

    def test_tolerance(self):
        def model(x):
            return x * (1.001 if current_setting().implementation == "auto" else 1)

        assert_implementations_agree(model, X, tolerance=0.002)
        with pytest.raises(AssertionError, match="'auto'"):
            assert_implementations_agree(model, X, tolerance=0.0005)
