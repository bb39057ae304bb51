"""What an operator may do to its result before that is rounded: scale, shift and activate it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxact.lowering._activations import native
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._core.arrays import to_rank
from jaxact.lowering._native.call import Attribute, call_kernel

# Up to this many channels, a kernel has these in place of a vector that is not given.
_LONGEST_CONSTANT = 4096
_NEUTRAL = {"bias": 0.0, "scale": 1.0, "shift": -0.0}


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
    """`activation(y * scale + shift + residual)`, with a scale and a shift per channel.

    It has both of those or neither, and a residual only with them.
    """

    scale: Array | None = None
    shift: Array | None = None
    activation: Following | None = None
    residual: Array | None = None

    @property
    def is_empty(self) -> bool:
        return self.scale is None and self.activation is None

    @property
    def needs_wide_result(self) -> bool:
        """Whether a kernel's result is not final, and so must not be rounded to half precision."""
        has_curve = self.activation is not None and not self.activation.is_clamp
        return has_curve or self.residual is not None

    def __call__(self, y: Array, axis: int = -1) -> Array:
        if self.scale is not None and self.shift is not None:
            y = y * along_axis(self.scale, y, axis) + along_axis(self.shift, y, axis)
        if self.residual is not None:
            y = y + self.residual.astype(y.dtype)
        return y if self.activation is None else self.activation(y)

    def in_kernel(
        self, bias: Array | None, channels: int, *, adds_residual: bool
    ) -> tuple[list[Array], dict[str, Attribute]]:
        """The operands and the attributes that src/epilogue.h reads."""
        vectors, attributes = {"bias": bias}, dict[str, Attribute](epilogue=not self.is_empty)
        if not self.is_empty:
            vectors.update(scale=self.scale, shift=self.shift)
            activation = self.activation and self.activation.attributes()
            attributes.update(activation or kernel_attributes())
        for name, vector in vectors.items():
            if vector is None and channels > _LONGEST_CONSTANT:
                vectors[name] = jnp.full(channels, _NEUTRAL[name], np.float32)
        if adds_residual and not self.is_empty:
            vectors["residual"] = self.residual
        attributes.update({name: vector is not None for name, vector in vectors.items()})
        return [x.astype(np.float32) for x in vectors.values() if x is not None], attributes

    def call_kernel(
        self,
        kernel: str,
        operands: Sequence[Array],
        bias: Array | None,
        channels: int,
        result: ShapeDtypeStruct,
        attributes: Mapping[str, Attribute],
        *,
        adds_residual: bool = False,
    ) -> Array:
        """Calls a kernel that has a bias and an epilogue, and then does what that cannot."""
        inside, after = self, Epilogue()
        if self.residual is not None and not adds_residual:
            inside, after = Epilogue(self.scale, self.shift), self._replace(scale=None, shift=None)
        elif self.activation is not None and self.activation.attributes() is None:
            inside, after = self._replace(activation=None), Epilogue(activation=self.activation)
        more, own = inside.in_kernel(bias, channels, adds_residual=adds_residual)
        (y,) = call_kernel(kernel, [*operands, *more], [result], **attributes, **own)
        return after(y)


def along_axis(vector: Array, y: Array, axis: int) -> Array:
    """`vector`, in y's type and ready to broadcast along its negative `axis`."""
    return to_rank(jnp.expand_dims(vector.astype(y.dtype), range(1, -axis)), y.ndim)
