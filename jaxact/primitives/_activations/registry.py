"""The activations by name. Each enters itself as it is declared."""

from collections.abc import Callable, Sequence

from jax import Array

from jaxact.lowering._activations.epilogue import Following
from jaxact.primitives._core.arguments import Operand
from jaxact.shapes import _activations as shapes

_FUNCTIONS: dict[str, Callable[..., Array]] = {}
# By the name of the `jax.nn` function that `accelerate` swaps for each.
REPLACEMENTS: dict[str, Callable[..., Array]] = {}
# Those that are elementwise, with their default options.
FOLLOWING: dict[str, Following] = {}


def register(
    name: str,
    function: Callable[..., Array],
    *,
    aliases: Sequence[str] = (),
    replaces: str | None = None,
    slope_from_output: bool = False,
) -> None:
    shapes.declare(name, aliases, slope_from_output)
    _FUNCTIONS.update(dict.fromkeys((name, *aliases), function))
    if replaces is not None:
        REPLACEMENTS[replaces] = function


def activation(x: Operand, act_type: str) -> Array:
    """The activation named `act_type`, with its default parameters.

    Args:
      x: a real array.
      act_type: the name of one of jaxact's activations, in any letter case.

    Returns:
      What that activation returns.

    Raises:
      ValueError: if no activation has that name.
      TypeError: if `x` is not an array of real numbers.

    Examples:
      >>> print(jaxact.activation(jnp.array([-1.0, 2.0]), "relu"))
      [0. 2.]
    """
    function = _FUNCTIONS.get(act_type) if type(act_type) is str else None
    return (function or _FUNCTIONS[shapes.activation_name("activation", act_type)])(x)


def read_activation(caller: str, name: str | None) -> Following | None:
    """Another operator's argument `activation`."""
    if name is None:
        return None
    known = shapes.activation_name(caller, name, "activation")
    if known not in FOLLOWING:
        raise ValueError(
            f"{caller}: activation {name!r} changes the shape, so apply it in a call of its own."
        )
    return FOLLOWING[known]
