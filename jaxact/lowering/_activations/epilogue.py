"""What an operator may do to its result before that is rounded: scale, shift and activate it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations import native
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._native.call import Attribute, call_kernel


# Not a named tuple, since JAX takes a weak reference to a callable parameter.
@dataclass(frozen=True, repr=False)
class Following:
    """An activation that follows another operator, as a parameter of that one's primitive."""

    declaration: Activation
    options: tuple[tuple[str, bool | str], ...]
    function: Callable[..., Array]  # Binds the activation's own primitive.

    def __call__(self, x: Array) -> Array:
        return self.function(x, **dict(self.options))

    def __repr__(self) -> str:
        return native.kernel_name(self.declaration, dict(self.options))

    @property
    def is_clamp(self) -> bool:
        """Whether it only limits x, and so gives the same before and after rounding."""
        return self.declaration.limits is not None

    def attributes(self) -> dict[str, Attribute] | None:
        """What src/epilogue.h reads, or None if the kernels do not have this activation."""
        if self.declaration.limits is not None:
            return kernel_attributes(*self.declaration.limits)
        if self.declaration.native and native.unsupported_cpu() is None:
            return kernel_attributes(curve=native.loop_number(self.declaration, dict(self.options)))
        return None


def kernel_attributes(
    low: float = -np.inf, high: float = np.inf, curve: int = 0
) -> dict[str, Attribute]:
    return {"low": float(low), "high": float(high), "curve": curve}


class Epilogue(NamedTuple):
    """`activation(y * scale + shift)`, with a scale and a shift per channel, or with neither."""

    scale: Array | None = None
    shift: Array | None = None
    activation: Following | None = None

    @property
    def is_empty(self) -> bool:
        return self.scale is None and self.activation is None

    @property
    def needs_wide_result(self) -> bool:
        """Whether a kernel's result is not final, and so must not be rounded to half precision."""
        return self.activation is not None and not self.activation.is_clamp

    def __call__(self, y: Array, axis: int = -1) -> Array:
        if self.scale is not None and self.shift is not None:
            y = y * along_axis(self.scale, y, axis) + along_axis(self.shift, y, axis)
        return y if self.activation is None else self.activation(y)

    def call_kernel(
        self,
        kernel: str,
        operands: Sequence[Array],
        result: ShapeDtypeStruct,
        **attributes: Attribute,
    ) -> Array:
        """Calls a kernel whose last operand is a float32 bias, and that has an epilogue."""
        inside = None if self.activation is None else self.activation.attributes()
        if self.scale is None and inside is None:
            (y,) = call_kernel(kernel, operands, [result], **attributes, epilogue=False)
        else:
            # Unlike 0, adding -0 changes no value.
            vectors = [
                jnp.broadcast_to(neutral if given is None else given, operands[-1].shape)
                for given, neutral in ((self.scale, 1.0), (self.shift, -0.0))
            ]
            operands = [*operands, *(vector.astype(np.float32) for vector in vectors)]
            attributes.update(inside or kernel_attributes())
            (y,) = call_kernel(kernel, operands, [result], **attributes, epilogue=True)
        return y if self.activation is None or inside else self.activation(y)


def along_axis(vector: Array, y: Array, axis: int) -> Array:
    """`vector`, in y's type and ready to broadcast along its negative `axis`."""
    return to_rank(jnp.expand_dims(vector.astype(y.dtype), range(1, -axis)), y.ndim)
