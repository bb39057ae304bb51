"""The shape rules of softmax and log-softmax. `scale` is the inverse of a temperature."""

import numpy as np

from jaxact.shapes._core.axes import Abstract, alike
from jaxact.shapes._core.operands import expect, expect_kind


def value(name: str, x: Abstract, scale: Abstract | None = None, **_: object) -> Abstract:
    if scale is not None:
        expect(name, "scale", scale, ())
        expect_kind(name, np.floating, scale=scale)
    return x


def tangent(
    name: str, dx: Abstract, y: Abstract, scale: Abstract | None = None, **_: object
) -> Abstract:
    return value(name, alike(name, dx=dx, y=y), scale)


def gradient(
    name: str, dy: Abstract, y: Abstract, scale: Abstract | None = None, **_: object
) -> Abstract:
    return value(name, alike(name, dy=dy, y=y), scale)
