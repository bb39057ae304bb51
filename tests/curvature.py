"""A sample's second derivatives, by a loss that is restricted to a plane so that they are 2×2."""

import functools

import numpy as np
from harness import cotangents, difference, floats, moved


def operands(sample, dtype):
    """A point, and the two directions that span the plane through it."""
    return sample.arrays(dtype), [sample.arrays(dtype, seed) for seed in (1, 2)]


def loss(sample, arrays, plane, t, fn=None):
    """It squares the results, so that even a piecewise linear operator's count in the Hessian."""
    point = moved(moved(arrays, plane[0], t[0] / 16), plane[1], t[1] / 16)
    results = (fn or sample)(*(p.astype(x.dtype) for p, x in zip(point, arrays, strict=True)))
    terms = zip(floats(results), cotangents(sample), strict=True)
    return sum((abs(w) * y * y).sum() for y, w in terms)


@functools.cache
def reference(sample):
    """The loss at the origin and its Hessian there, by finite differences of the reference."""
    at = functools.partial(loss, sample, *operands(sample, np.float64), fn=sample.reference)

    def mixed(u, v):
        return difference(lambda a: difference(lambda b: at(a * u + b * v), 1e-4), 1e-4)

    return at(np.zeros(2)), np.array([[mixed(u, v) for v in np.eye(2)] for u in np.eye(2)])
