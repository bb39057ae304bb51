"""Tells whether a saved sweep still describes an activation, on any version of JAX."""

import hashlib
import re
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import Literal

from jaxact import _compat
from jaxact.lowering._activations import native
from jaxact.lowering._core.setting import Setting, use_setting
from jaxact.primitives._activations.operators import DECLARATIONS
from jaxact.primitives._core.uses import lowerings_in, uses_in

_X = jax.ShapeDtypeStruct((8,), np.float32)
# The parameters that bear on a result.
_SETTINGS = ("y", "new_dtype", "rounding_method", "exponent_bits", "mantissa_bits", "accuracy")


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _outputs(jaxpr, inputs):
    """Each output's expression, without calls, broadcasts and conversions that change nothing."""
    known = dict(zip(_compat.open_jaxpr(jaxpr).invars, inputs, strict=True))

    def read(atom):
        return (
            np.asarray(atom.val, atom.aval.dtype).item()
            if isinstance(atom, Literal)
            else known[atom]
        )

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if (body := _compat.call_body(equation)) is not None:
            results = _outputs(body, operands)
        elif name == "broadcast_in_dim":
            results = operands
        elif name == "convert_element_type" and not isinstance(operands[0], str):
            results = [np.asarray(operands[0], equation.params["new_dtype"]).item()]
        elif (
            name == "convert_element_type"
            and equation.invars[0].aval.dtype == equation.params["new_dtype"]
        ):
            results = operands
        else:
            settings = [
                repr(equation.params[key])
                for key in _SETTINGS
                if equation.params.get(key) is not None
            ]
            results = [_digest(name, settings, operands)]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, _compat.open_jaxpr(jaxpr).outvars))


def _digest_of(jaxpr):
    return _digest(_outputs(jaxpr, [f"operand {i}" for i in range(len(jaxpr.in_avals))]))


def expression_digest(fn):
    return _digest_of(jax.make_jaxpr(fn)(_X))


def fingerprint(activation):
    """A digest of the CPU's StableHLO for the value and the first two derivatives."""
    with use_setting(Setting("xla")), jax.enable_x64(False):
        jaxpr = jax.make_jaxpr(jax.vmap(jax.grad(jax.grad(activation))))(_X)
        return _digest(
            sorted({_digest_of(lowered.trace()) for lowered in lowerings_in(jaxpr, "cpu")})
        )


def kernel_fingerprint(activation):
    """A digest of the C++ of the value and the slope, and of the arithmetic under it; or None."""
    (use,) = uses_in(jax.make_jaxpr(activation)(_X))
    (declared,) = (one for one in DECLARATIONS if one.name == use.operator.name)
    if not declared.native:
        return None
    folder, name = Path(native.__file__).with_name("src"), native.kernel_name(declared, use.params)
    formulas = re.findall(
        rf" {name}_(?:value|slope)\(.*?\n}}", (folder / "formulas.cc").read_text(), re.S
    )
    arithmetic = re.sub(r"//.*|\s", "", (folder / "values.h").read_text())
    return _digest(formulas, arithmetic)
