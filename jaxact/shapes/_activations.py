"""The activations' shape rules, and the table of their names and gradient arities."""

from collections.abc import Sequence

from jaxact.shapes._core.arguments import one_of
from jaxact.shapes._core.axes import Abstract, alike, shared_axes
from jaxact.shapes._core.operands import check_broadcasts

# Each activation enters itself in these as it is declared.
_BACKWARD_OPERANDS: dict[str, tuple[str, ...]] = {}
_NAMES: dict[str, str] = {}


def declare(name: str, aliases: Sequence[str], slope_from_output: bool) -> None:
    _BACKWARD_OPERANDS[name] = ("dy", "y") if slope_from_output else ("dy", "y", "x")
    _NAMES.update(dict.fromkeys((name, *aliases), name))


def activation_name(caller: str, act_type: str, argument: str = "act_type") -> str:
    """The activation that `act_type` names, in any letter case or by an alias."""
    return _NAMES[one_of(caller, argument, act_type, _NAMES)]


def backward_operands(name: str) -> tuple[str, ...]:
    """What MXNet's backward operator is handed: the cotangent `dy`, the output `y`, and maybe `x`.

    The gradient primitive reads only the first and the last, so a backward pass keeps one array.
    """
    return _BACKWARD_OPERANDS[name]


def grad_num_inputs(act_type: str) -> int:
    """How many arrays MXNet's backward operator takes for an activation.

    Args:
      act_type: the name of one of jaxact's activations.

    Returns:
      2 (`dy, y`) for relu, and 3 (`dy, y, x`) for every other one.

    Raises:
      ValueError: if no activation has that name.

    Examples:
      >>> jaxact.shapes.grad_num_inputs("relu"), jaxact.shapes.grad_num_inputs("softrelu")
      (2, 3)
    """
    return len(backward_operands(activation_name("grad_num_inputs", act_type)))


# The rules of the primitives.


def value(name: str, x: Abstract, parameter: Abstract | None = None, **_: object) -> Abstract:
    if parameter is None:
        return x
    check_broadcasts(name, "the parameter", parameter.shape, x.shape)
    return Abstract(shared_axes(x.axes, parameter.axes), x.dtype)


def gradient(name: str, dy: Abstract, x: Abstract, **_: object) -> Abstract:
    return alike(name, dy=dy, x=x)


def gradient_from_output(name: str, dy: Abstract, y: Abstract, **_: object) -> Abstract:
    return alike(name, dy=dy, y=y)


def gradient_with_parameter(
    name: str, dy: Abstract, x: Abstract, parameter: Abstract | None = None, **_: object
) -> Abstract:
    return value(name, gradient(name, dy, x), parameter)
