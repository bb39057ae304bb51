"""Which equations and groups of equations have a swap, and the running of those swaps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from jaxact import _compat
from jaxact._accelerate import activations, epilogues, fusions, norms, products, windows
from jaxact._accelerate.context import Context, Family, LeftToJax
from jaxact._accelerate.fusions import Fusion
from jaxact._accelerate.gradients import convolutions
from jaxact._accelerate.graph import BROADCAST, Graph, is_supported, read_by
from jaxact._accelerate.stand_in import StandIn
from jaxact.primitives._core.avals import conform
from jaxact.primitives._core.reduced import is_reduced
from jaxact.shapes._core.limits import LimitError


class Rule(NamedTuple):
    family: Family
    run: Callable[..., Array]  # Takes an equation and its operands.


_RULES: dict[Primitive, Rule] = {
    primitives.conv_general_dilated_p: Rule("conv", products.convolution),
    primitives.reduce_window_max_p: Rule("pool", windows.pooling),
    primitives.reduce_window_sum_p: Rule("pool", windows.pooling),
    primitives.reduce_window_p: Rule("pool", windows.pooling),
    primitives.select_and_scatter_add_p: Rule("pool", windows.maximum_gradient),
    primitives.logistic_p: Rule("activation", activations.elementary),
    primitives.tanh_p: Rule("activation", activations.elementary),
}
FINDERS = (
    convolutions.kernel_gradient_at,
    windows.sum_gradient_at,
    fusions.activated_at,
    epilogues.starting_at,
    products.large_product_at,
    norms.sums_at,
    norms.affine_at,
    windows.average_at,
)

# What a swap raises to leave its equations as they are. JAX has none of jaxact's limits.
_REFUSALS = (LeftToJax, LimitError)


def rule_for(equation: JaxprEqn, context: Context) -> Rule | None:
    """The rule that may swap an equation by itself."""
    rule = _RULES.get(equation.primitive)
    if rule is None and (family := activations.family_of(equation)) is not None:
        rule = Rule(family, activations.named_call)
    if rule is None or len(equation.outvars) != 1 or not equation.invars:
        return None
    if reason := context.objection(rule.family, equation) or _why_not_its_types(equation):
        context.leave(equation, reason)
        return None
    return rule


def is_left_to_fuse(equation: JaxprEqn, graph: Graph) -> bool:
    """Whether it is an activation or a log-softmax of a broadcast, which XLA need not write out."""
    if not graph.is_broadcast(next(iter(equation.invars), None)):
        return False
    if isinstance(equation.primitive, StandIn) or activations.family_of(equation) is None:
        return False
    graph.context.leave(equation, BROADCAST)
    return True


def _why_not_its_types(equation: JaxprEqn) -> str | None:
    if not all(is_supported(v.aval) for v in (equation.invars[0], *equation.outvars)):
        return "only float16, bfloat16, float32 and, under jax_enable_x64, float64 are swapped"
    if is_reduced(_compat.operand_avals(equation)[0]):
        return "for reduced data, a swap could change the result's type or add an all-reduce"
    return None


def try_rule(
    rule: Rule, equation: JaxprEqn, context: Context, operands: Sequence[Array]
) -> list[Array] | None:
    try:
        return [conform(rule.run(equation, *operands), equation.outvars[0].aval)]
    except _REFUSALS as refusal:
        # JAX gives a call's name to the calls that compute its derivatives too.
        if equation.primitive is not primitives.jit_p or context.at(equation).order == 0:
            context.leave(equation, str(refusal))
        return None


def fused(fusion: Fusion, alone: Callable[[JaxprEqn], JaxprEqn]) -> JaxprEqn:
    """The stand-in for a fusion. If that is refused, each equation runs as `alone` marks it."""
    own = {variable for equation in fusion.equations for variable in equation.outvars}
    inputs = [v for v in dict.fromkeys(read_by(fusion.equations)) if v not in own]

    def run(*operands: Array) -> Sequence[Array]:
        values = dict(zip(inputs, operands, strict=True))
        read = partial(_read, values)
        try:
            results = fusion.run(read)
        except _REFUSALS:
            _compat.evaluate(list(map(alone, fusion.equations)), values)
            return list(map(read, fusion.results))
        return [conform(y, v.aval) for y, v in zip(results, fusion.results, strict=True)]

    return StandIn(fusion.place, run).equation(inputs, fusion.results)


def _read(values: dict[Any, Array], atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]
