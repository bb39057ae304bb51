"""The shape rules of softmax and log-softmax."""

from jaxact.shapes._core.axes import Abstract, alike


def value(name: str, x: Abstract, **_: object) -> Abstract:
    return x


def tangent(name: str, dx: Abstract, y: Abstract, **_: object) -> Abstract:
    return alike(name, dx=dx, y=y)


def gradient(name: str, dy: Abstract, y: Abstract, **_: object) -> Abstract:
    return alike(name, dy=dy, y=y)
