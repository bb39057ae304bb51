"""Checks for programs that use jaxact."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxact.lowering._core.setting import Implementation, implementation

__all__ = ["assert_implementations_agree"]

# The default tolerances. Long sums in another order differ by many roundings, but half precision is
# summed in float32 and rounded only a few times.
_EPSILONS = 256
_HALF_PRECISION_EPSILONS = 4
# Multiples of the cotangent that round in other ways, and the share of its size by which a gradient
# must then move to count as rounding errors.
_PROBES = (0.7, 1.3)
_ROUNDING_SCATTER = 1 / 16


def assert_implementations_agree(
    fn: Callable[..., object], *args: object, tolerance: float | None = None
) -> None:
    """Runs `fn(*args)` and its gradient under each implementation, and compares with "portable".

    NaNs, infinities and integers must match exactly. A gradient that is nothing but rounding
    errors, such as that of a bias before a batch norm, is measured against the largest gradient.

    Args:
      fn: a function that calls jaxact's operators.
      *args: its arguments. The gradient is taken by every floating-point array among them, for a
        fixed random cotangent.
      tolerance: how far an entry may differ, as a share of its array's largest finite entry, since
        sums may be ordered differently. It defaults to 256 machine epsilons, or 4 in half
        precision.

    Raises:
      AssertionError: if a value or a gradient differs.

    Examples:
      >>> x = jnp.arange(32.0).reshape(4, 4, 2)
      >>> jaxact.testing.assert_implementations_agree(lambda x: jaxact.max_pool(x, (2, 2)), x)
    """
    value, gradient, rescaled = _run("portable", fn, args, _PROBES)
    overall = max(map(_largest, jax.tree.leaves(gradient)), default=0)
    yardsticks = jax.tree.map(partial(_yardstick, overall, tolerance), gradient, *rescaled)
    others: tuple[Implementation, ...] = ("xla", "auto")
    for name in others:
        actual = _run(name, fn, args)
        where = f"between {name!r} and 'portable'"
        _compare_trees(
            "value", where, actual.value, value, jax.tree.map(_largest, value), tolerance
        )
        _compare_trees("gradient", where, actual.gradient, gradient, yardsticks, tolerance)


def _is_inexact(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(
        x.dtype, jnp.inexact
    )


class _Outcome(NamedTuple):
    value: object
    gradient: object
    rescaled: list[
        object
    ]  # The gradient again, from each multiple of the cotangent, divided by it.


def _run(
    name: Implementation, fn: Callable[..., object], args: object, multiples: Sequence[float] = ()
) -> _Outcome:
    leaves, tree = jax.tree.flatten(args)

    def call(inputs: dict[int, jax.Array]) -> object:
        return fn(*jax.tree.unflatten(tree, [inputs.get(i, x) for i, x in enumerate(leaves)]))

    def differentiable(inputs: dict[int, jax.Array]) -> list[jax.Array]:
        return list(filter(_is_inexact, jax.tree.leaves(call(inputs))))

    with implementation(name):
        inputs = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_inexact(leaf)}
        outputs, pullback = jax.vjp(differentiable, inputs)
        rng = np.random.default_rng(0)
        noise = [rng.normal(size=y.shape) for y in outputs]

        def gradient(multiple: float) -> object:
            pairs = zip(outputs, noise, strict=True)
            return pullback([jnp.zeros_like(y) + (n * multiple).astype(y.dtype) for y, n in pairs])[
                0
            ]

        rescaled = [jax.tree.map(lambda g, m=m: _widened(g) / m, gradient(m)) for m in multiples]
        # The value is computed apart, since differentiation may use another forward primitive.
        return _Outcome(call(inputs), gradient(1), rescaled)


def _widened(x: ArrayLike) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _largest(x: ArrayLike) -> float:
    if not _is_inexact(np.asarray(x)):
        return 0
    sizes = np.abs(_widened(x))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0))


def _tolerance_for(dtype: np.dtype, tolerance: float | None) -> float:
    if tolerance is not None:
        return tolerance
    return float(jnp.finfo(dtype).eps) * (
        _HALF_PRECISION_EPSILONS if dtype.itemsize < 4 else _EPSILONS
    )


def _yardstick(
    overall: float, tolerance: float | None, gradient: jax.Array, *rescaled: np.ndarray
) -> float:
    """What the tolerance of a gradient is relative to: `overall` if it is only rounding errors.

    Those are small, and unlike a small true gradient they do not scale with the cotangent.
    """
    largest = _largest(gradient)
    with np.errstate(invalid="ignore"):
        scatter = max(_largest(other - _widened(gradient)) for other in rescaled)
    is_small = largest <= _tolerance_for(gradient.dtype, tolerance) * overall
    return overall if is_small and scatter >= _ROUNDING_SCATTER * largest else largest


def _compare_trees(
    part: str,
    where: str,
    actual: object,
    expected: object,
    yardsticks: object,
    tolerance: float | None,
) -> None:
    leaves = (
        jax.tree.leaves(actual),
        jax.tree.leaves_with_path(expected),
        jax.tree.leaves(yardsticks),
    )
    for leaf, (path, wanted), yardstick in zip(*leaves, strict=True):
        got, want = np.asarray(leaf), np.asarray(wanted)
        message = f"{part}{jax.tree_util.keystr(path)} differs {where}"
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(
                f"{message}: {got.dtype}{got.shape} against {want.dtype}{want.shape}"
            )
        if _is_inexact(want):
            allowed = _tolerance_for(want.dtype, tolerance) * yardstick
            np.testing.assert_allclose(
                _widened(got), _widened(want), rtol=0, atol=allowed, err_msg=message
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=message)
