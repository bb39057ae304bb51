"""Checks for programs that use jaxact."""

from collections.abc import Callable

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


def assert_implementations_agree(
    fn: Callable[..., object], *args: object, tolerance: float | None = None
) -> None:
    """Runs `fn(*args)` and its gradient under each implementation, and compares with "portable".

    The gradient is taken by every floating-point array among `args`, for a fixed random cotangent.
    Sums may be ordered differently, so an entry may differ by `tolerance` times the largest finite
    entry of its array: by default 256 machine epsilons, or 4 in half precision. NaNs, infinities
    and integers must match exactly. A gradient that is nothing but rounding errors, such as that of
    a bias before a batch norm, is measured against the largest gradient instead.

    >>> x = jnp.arange(32.0).reshape(4, 4, 2)
    >>> jaxact.testing.assert_implementations_agree(lambda x: jaxact.max_pool(x, (2, 2)), x)
    """
    expected = _run("portable", fn, args)
    others: tuple[Implementation, ...] = ("xla", "auto", "decomposed")
    for name in others:
        for part, actual in _run(name, fn, args).items():
            wanted = jax.tree.leaves_with_path(expected[part])
            overall = max((_largest(x) for _, x in wanted), default=0) if part == "gradient" else 0
            for got, (path, want) in zip(jax.tree.leaves(actual), wanted, strict=True):
                where = part + jax.tree_util.keystr(path)
                message = f"{where} differs between {name!r} and 'portable'"
                _compare(np.asarray(got), np.asarray(want), tolerance, overall, message)


def _is_inexact(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(
        x.dtype, jnp.inexact
    )


def _run(name: Implementation, fn: Callable[..., object], args: object) -> dict[str, object]:
    leaves, tree = jax.tree.flatten(args)

    def call(inputs: dict[int, jax.Array]) -> object:
        return fn(*jax.tree.unflatten(tree, [inputs.get(i, x) for i, x in enumerate(leaves)]))

    def differentiable(inputs: dict[int, jax.Array]) -> list[jax.Array]:
        return list(filter(_is_inexact, jax.tree.leaves(call(inputs))))

    with implementation(name):
        inputs = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_inexact(leaf)}
        outputs, pullback = jax.vjp(differentiable, inputs)
        rng = np.random.default_rng(0)
        noise = [jnp.zeros_like(y) + rng.normal(size=y.shape).astype(y.dtype) for y in outputs]
        # The value is computed apart, since differentiation may use another forward primitive.
        return {"value": call(inputs), "gradient": pullback(noise)[0]}


def _widened(x: ArrayLike) -> np.ndarray:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _largest(x: ArrayLike) -> float:
    sizes = np.abs(_widened(x))
    return float(np.max(sizes, where=np.isfinite(sizes), initial=0))


def _compare(
    got: np.ndarray, want: np.ndarray, tolerance: float | None, overall: float, message: str
) -> None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise AssertionError(f"{message}: {got.dtype}{got.shape} against {want.dtype}{want.shape}")
    if not _is_inexact(want):
        np.testing.assert_array_equal(got, want, err_msg=message)
        return
    if tolerance is None:
        epsilons = _HALF_PRECISION_EPSILONS if want.itemsize < 4 else _EPSILONS
        tolerance = float(jnp.finfo(want.dtype).eps) * epsilons
    largest = _largest(want)
    allowed = tolerance * (largest if largest > tolerance * overall else overall)
    np.testing.assert_allclose(_widened(got), _widened(want), rtol=0, atol=allowed, err_msg=message)
