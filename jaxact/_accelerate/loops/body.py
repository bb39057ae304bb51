"""A `scan`'s body, and what each of its values depends on."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxact import _compat
from jaxact._accelerate import calls
from jaxact._accelerate.context import Context
from jaxact._accelerate.graph import MOVES, Graph, is_float, live, read_by, size
from jaxact._accelerate.matches import is_static_and_whole
from jaxact.lowering._linear import costs
from jaxact.shapes._core.sizes import is_static

Values: TypeAlias = Mapping[Var, Array]

# The scope of a `scan` that comes from these rewrites.
SCOPE = "jaxact:loop"
ADDING = {"add", "add_any"}
REARRANGING = {"transpose", "reshape", "squeeze", "concatenate", "slice", "split", "copy"}
# These are cheap enough to repeat, and take a leading axis of steps.
_MOVABLE = {*ADDING, *REARRANGING, "neg", "sub", "mul", "reduce_sum", "dot_general", *MOVES}
_PRODUCTS = {"mul", "div", "dot_general"}
_CURVES = {"tanh", "logistic", "exp", "log", "erf", "erfc", "sin", "cos", "max", "integer_pow"}
# A step's product is fast enough with more rows, and cheap enough with fewer weights.
_MOST_ROWS, _LEAST_WEIGHTS = 256, 2**10
_LEAST_STEPS = 4
# Any loop may take so many more bytes.
_FREE_BYTES = 2**16


class Kind(enum.IntEnum):
    """The last of the arguments that a value depends on."""

    FIXED = 0
    SLICED = 1
    CARRIED = 2


class Product(NamedTuple):
    """A product of one step's data and fixed weights."""

    equation: JaxprEqn
    side: int  # Of the weights.

    @property
    def weights(self) -> Any:
        return self.equation.invars[self.side]

    @property
    def data(self) -> Any:
        return self.equation.invars[1 - self.side]

    @property
    def result(self) -> Any:
        return self.equation.outvars[0]

    @property
    def summed_axes(self) -> tuple[int, int]:
        """That of the data and that of the weights, if it sums along just one."""
        summed, _ = self.equation.params["dimension_numbers"]
        return summed[1 - self.side][0], summed[self.side][0]

    @property
    def rows(self) -> int:
        return size(self.data) // _terms(self.equation)

    @property
    def is_fast_in_a_step(self) -> bool:
        """Whether it has the rows and the work to run at a large product's speed."""
        return (
            self.rows >= costs.FEW_ROWS and self.rows * size(self.weights) >= costs.LEAST_PRODUCTS
        )


@dataclasses.dataclass(frozen=True)
class Loop:
    equations: Sequence[JaxprEqn]
    operands: Sequence[Var]  # The arguments in their order, and then by their kinds.
    fixed: Sequence[Var]
    carried: Sequence[Var]
    sliced: Sequence[Var]
    # The results.
    updated: Sequence[Any]
    stacked: Sequence[Any]
    length: int
    options: Mapping[str, Any]  # For `lax.scan`.
    context: Context
    blank: Jaxpr  # It has no equations, and lends its other fields to the body's parts.

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.equations, [*self.updated, *self.stacked], self.context)

    @functools.cached_property
    def _kinds(self) -> dict[Var, Kind]:
        kinds = dict.fromkeys(self.sliced, Kind.SLICED) | dict.fromkeys(self.carried, Kind.CARRIED)
        for equation in self.equations:
            read = [kinds[x] for x in read_by([equation]) if x in kinds]
            kinds.update(dict.fromkeys(equation.outvars, max(read)) if read else {})
        return kinds

    @property
    def room(self) -> int:
        """The bytes that a rewrite may add: as many as the stacks take."""
        return _FREE_BYTES + self.length * bytes_of(*self.sliced, *self.stacked)

    def kind(self, atom: Any) -> Kind:
        return self._kinds.get(atom, Kind.FIXED) if isinstance(atom, Var) else Kind.FIXED

    def _products(self) -> Iterable[JaxprEqn]:
        for equation in self.equations:
            if equation.primitive is lax.dot_general_p and all(map(is_float, equation.invars)):
                _, (batch, _) = equation.params["dimension_numbers"]
                is_plain = not batch and all(isinstance(x, Var) for x in equation.invars)
                if is_plain and not self.context.objection("loop", equation):
                    yield equation

    @functools.cached_property
    def layers(self) -> list[Product]:
        found = []
        for equation in self._products():
            is_fixed = [self.kind(x) == Kind.FIXED for x in equation.invars]
            if sum(is_fixed) == 1:
                layer = Product(equation, is_fixed.index(True))
                if _has_few_rows(layer.rows, layer.weights):
                    found.append(layer)
        return found

    @functools.cached_property
    def outer_products(self) -> list[JaxprEqn]:
        """Those of two arrays of few rows, as is a step's share of some weights' gradient."""
        return [
            equation
            for equation in self._products()
            if Kind.FIXED not in map(self.kind, equation.invars)
            and _has_few_rows(_terms(equation), equation.outvars[0])
        ]

    def recurrent_layers(self) -> list[Product]:
        """Those that have to wait for the step before, and that the next step waits for."""
        needed = set(map(id, live(self.equations, self.updated)))
        carried = (layer for layer in self.layers if self.kind(layer.data) == Kind.CARRIED)
        return [layer for layer in carried if id(layer.equation) in needed]

    def nonlinear_operands(self) -> Iterator[Var]:
        """The carried values that a derivative needs, or needs a function of."""
        for equation in self.equations:
            read = [x for x in read_by([equation]) if self.kind(x) == Kind.CARRIED and is_float(x)]
            name = equation.primitive.name
            is_curve = name in _CURVES or _compat.is_custom_jvp(equation)
            yield from read if is_curve or (name in _PRODUCTS and len(read) > 1) else ()

    def is_known_early(self, value: Var) -> bool:
        """Whether it can be had for all steps before the loop."""
        return self.kind(value) != Kind.CARRIED and are_movable(self.between((), [value]))

    def is_rearranged(self, weights: Var) -> bool:
        """Whether they are only moved from the arguments. Others, as narrow ones, would grow."""
        return all(e.primitive.name in REARRANGING for e in self.between(self.fixed, [weights]))

    def between(self, known: Iterable[Var], wanted: Iterable[Any]) -> list[JaxprEqn]:
        return self.graph.between(known, [atom for atom in wanted if isinstance(atom, Var)])

    def arguments(self, operands: Sequence[Array]) -> list[dict[Var, Array]]:
        """The scan's fixed, carried and sliced operands. A fixed one may come in a stack."""
        given = dict(zip(self.operands, operands, strict=True))
        fixed = {x: given[x] if given[x].size == size(x) else given[x][0] for x in self.fixed}
        return [fixed, *({x: given[x] for x in kind} for kind in (self.carried, self.sliced))]

    def evaluate(self, known: Values, wanted: Sequence[Any]) -> list[Array]:
        """Some of one step's values from others."""
        part = self.blank.replace(
            invars=list(known), outvars=list(wanted), eqns=self.between(known, wanted)
        )
        return jax.core.eval_jaxpr(part, (), *known.values())

    def for_all_steps(self, fixed: Values, stacks: Values, wanted: Sequence[Any]) -> list[Array]:
        def step(*slices: Array) -> list[Array]:
            return self.evaluate({**fixed, **dict(zip(stacks, slices, strict=True))}, wanted)

        return jax.vmap(step, axis_size=self.length)(*stacks.values()) if wanted else []

    def replacing(self, changes: Mapping[int, Sequence[JaxprEqn]], **others: Any) -> "Loop":
        """With other equations in the place of those with these `id`s, and any other fields."""
        loop = dataclasses.replace(self, **others)
        equations = [new for old in self.equations for new in changes.get(id(old), [old])]
        return dataclasses.replace(loop, equations=live(equations, [*loop.updated, *loop.stacked]))

    def spliced(
        self, fn: Callable[..., Any], operands: Sequence[Any], results: Sequence[Var], at: JaxprEqn
    ) -> list[JaxprEqn]:
        """The equations of `fn` on these variables, with the source and the scopes of another."""
        with at.ctx.manager:
            (call,) = jax.make_jaxpr(jax.jit(fn))(*(atom.aval for atom in operands)).eqns
        call = call.replace(
            invars=list(operands), outvars=list(results), source_info=at.source_info
        )
        return list(calls.equations_of(call, call.params["jaxpr"], {}))


def are_movable(equations: Iterable[JaxprEqn]) -> bool:
    return all(equation.primitive.name in _MOVABLE for equation in equations)


def renamed(equation: JaxprEqn, names: Mapping[Var, Var]) -> JaxprEqn:
    return equation.replace(
        invars=[names.get(x, x) if isinstance(x, Var) else x for x in equation.invars],
        outvars=[names.get(y, y) for y in equation.outvars],
    )


def bytes_of(*atoms: Any) -> int:
    return sum(size(atom) * atom.aval.dtype.itemsize for atom in atoms)


def _terms(product: JaxprEqn) -> int:
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(_compat.operand_avals(product)[0].shape[axis] for axis in summed)


def _has_few_rows(rows: int, weights: Any) -> bool:
    return rows <= _MOST_ROWS and size(weights) >= _LEAST_WEIGHTS


def argument_counts(scan: JaxprEqn) -> tuple[int, int] | None:
    """How many of its operands are fixed and how many are carried, if all are plain arrays."""
    body = _compat.open_jaxpr(scan.params["jaxpr"])
    outer: list[Any] = [*scan.invars, *scan.outvars]
    inner: list[Any] = [*body.invars, *body.outvars]
    if len(outer) != len(inner) or not all(isinstance(x.aval, ShapedArray) for x in outer):
        return None
    # The operands are constants, carries and stacks, and the results are carries and stacks.
    is_stack = [x.aval.ndim > y.aval.ndim for x, y in zip(outer, inner, strict=True)]
    count = len(scan.invars)
    whole, carries = is_stack[:count].count(False), is_stack[count:].count(False)
    return whole - carries, carries


def read_scan(scan: JaxprEqn, context: Context) -> Loop | None:
    """None unless it is a pure loop of some steps, which carries floats, on whole arrays."""
    body, length = _compat.open_jaxpr(scan.params["jaxpr"]), scan.params["length"]
    if scan.effects or body.constvars:
        return None
    if (counts := argument_counts(scan)) is None or not is_static(length) or length < _LEAST_STEPS:
        return None
    equations = live(calls.opened(body.eqns, context), body.outvars)
    products = [x for e in equations if e.primitive is lax.dot_general_p for x in e.invars]
    atoms: list[Any] = [*body.invars, *body.outvars, *products]
    if not is_static_and_whole(*atoms) or any(_compat.varying_axes(x.aval) for x in atoms):
        return None
    fixed, carries = counts
    loop = Loop(
        equations,
        operands=body.invars,
        fixed=body.invars[:fixed],
        carried=body.invars[fixed : fixed + carries],
        sliced=body.invars[fixed + carries :],
        updated=body.outvars[:carries],
        stacked=body.outvars[carries:],
        length=length,
        options={name: scan.params[name] for name in ("reverse", "unroll")},
        context=context,
        blank=_compat.open_jaxpr(_compat.with_arguments(body, [], [])).replace(outvars=[]),
    )
    # Without a carry it is a `lax.map`, which is there to keep the steps' arrays apart.
    return loop if any(map(is_float, loop.carried)) else None
