"""The error that a shape rule raises."""


class ShapeError(ValueError):
    """A call whose shapes, sizes or number of operands do not fit together."""

    __module__ = "jaxact"
