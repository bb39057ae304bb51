"""Translates a `scan` to a program for the recurrent kernel, once all its derivatives are taken."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxact._accelerate.graph import SAME, shape_of, size
from jaxact._accelerate.loops.body import Kind, Loop
from jaxact._accelerate.loops.flat import flattened
from jaxact._accelerate.loops.rows import NoKernel, Rows, product_of
from jaxact.lowering._activations.declaration import Activation
from jaxact.lowering._activations.native import loop_number
from jaxact.lowering._recurrence import native
from jaxact.lowering._recurrence.builder import Builder, Columns, InOperand
from jaxact.lowering._recurrence.program import Matrix, Opcode, Strides
from jaxact.primitives._activations.operators import DECLARATIONS

_BINARY = {
    **dict.fromkeys(("add", "add_any"), Opcode.ADD),
    "sub": Opcode.SUBTRACT,
    **dict.fromkeys(("mul", "and"), Opcode.MULTIPLY),
    "div": Opcode.DIVIDE,
    **dict.fromkeys(("max", "or"), Opcode.MAXIMUM),
    "min": Opcode.MINIMUM,
    "lt": Opcode.LESS,
    "le": Opcode.AT_MOST,
    "eq": Opcode.EQUAL,
}
_MIRRORED = {"gt": "lt", "ge": "le"}
# A row's value stays what it is. `Rows` checks their axes.
_KEEPING = {*SAME, "name", "stop_gradient", "reshape", "squeeze", "transpose", "reduce_sum"}
_OUR_NAMES = {"logistic": "jaxact_sigmoid", "tanh": "jaxact_tanh"}
_FLOAT32 = np.finfo(np.float32)
# The packed weights of any loop may take so many more bytes than its other rewrites.
_FREE_BYTES = 2**19


class Translation:
    """Raises `NoKernel` for a loop that has none."""

    def __init__(self, loop: Loop) -> None:
        _check_types(loop.carried)  # This is quick, and rules out most large programs.
        self._loop = loop = flattened(loop)
        equations = [e for e in loop.equations if loop.kind(e.outvars[0]) != Kind.FIXED]
        _check_types([*loop.updated, *loop.stacked])
        _check_types(atom for e in equations for atom in (*e.invars, *e.outvars))
        self._rows, self._builder = Rows(loop, equations), Builder()
        # The kernel's operands: the loop's own, its fixed values, and numbers.
        self._operands: list[Var | np.generic] = []
        self._values: dict[Var, Columns] = {
            x: self._builder.carry(self._in_operand(x)) for x in loop.carried
        }
        made = {id(y) for equation in equations for y in equation.outvars}
        self._stack(y for y in loop.stacked if id(y) not in made)
        for equation in equations:
            for y, value in zip(equation.outvars, self._translated(equation), strict=True):
                if value.width != self._rows.width(y):
                    raise NoKernel(f"{equation.primitive.name} works along a row")
                self._values[y] = value
            self._stack(equation.outvars)
        self._builder.update([self._value(y) for y in loop.updated])
        for i, x in enumerate(loop.carried):
            self._builder.store(self._values[x], i, self._strides(x), is_last=True)
        program = self._builder.program(loop.length, loop.options["reverse"], self._rows.count)
        packed_bytes = program.weights * _FLOAT32.dtype.itemsize
        self.program = program._replace(packs=packed_bytes <= loop.room + _FREE_BYTES)

    def run(self, *operands: Array) -> list[Array]:
        """The results of the `scan` for its operands."""
        loop, sums, rows = self._loop, self._rows.sums, self._rows.count
        fixed, carried, stacks = loop.arguments(operands)
        known: dict[Any, Any] = {**fixed, **carried, **stacks}
        computed = [x for x in self._operands if isinstance(x, Var) and x not in known]
        known |= zip(computed, loop.evaluate(fixed, computed), strict=True)
        # The first row's term of a sum starts with all of it.
        for x in sums & carried.keys():
            known[x] = jnp.zeros((rows, *shape_of(x)), np.float32).at[0].set(known[x])
        arrays = [jnp.asarray(known[x] if isinstance(x, Var) else x) for x in self._operands]
        types = [ShapeDtypeStruct(known[x].shape, known[x].dtype) for x in loop.carried]
        types += [ShapeDtypeStruct((loop.length, *shape_of(y)), y.aval.dtype) for y in loop.stacked]
        results = native.run(self.program, arrays, types)
        pairs = itertools.zip_longest(loop.carried, results)
        return [y.sum(0) if x in sums else y for x, y in pairs]

    def _operand(self, source: Var | np.generic) -> int:
        """Numbers are compared as text, which tells 0.0 from -0.0 and from False."""
        for i, known in enumerate(self._operands):
            if known is source or (isinstance(source, np.generic) and repr(known) == repr(source)):
                return i
        self._operands.append(source)
        return len(self._operands) - 1

    def _strides(self, atom: Any, *, is_stack: bool = False) -> Strides:
        if isinstance(atom, Var) and atom in self._rows.sums:
            return Strides(0, self._rows.width(atom), 1)
        return self._rows.strides(atom, is_stack=is_stack)

    def _in_operand(self, x: Var) -> Columns:
        strides = self._strides(x, is_stack=x in self._loop.sliced)
        return Columns(InOperand(self._operand(x), strides), self._rows.width(x))

    def _number(self, number: Any) -> Columns:
        return Columns(InOperand(self._operand(np.float32(number)), Strides(0, 0, 0)), 1)

    def _value(self, atom: Any) -> Columns:
        if isinstance(atom, Literal):
            if shape_of(atom):
                raise NoKernel("an array is written into a step")
            return self._number(atom.val)
        return self._values[atom] if atom in self._values else self._in_operand(atom)

    def _stack(self, values: Iterable[Any]) -> None:
        """Stores those of them that are stacked."""
        known = set(map(id, values))
        for i, y in enumerate(self._loop.stacked, start=len(self._loop.carried)):
            if id(y) in known:
                strides = self._strides(y, is_stack=True)
                self._builder.store(self._value(y), i, strides, is_last=False)

    def _translated(self, equation: JaxprEqn) -> Sequence[Columns]:
        if equation.primitive is lax.dot_general_p:
            return [self._product(equation)]
        name, params, width = equation.primitive.name, equation.params, self._rows.width
        operands = list(map(self._value, equation.invars))
        x, y = operands[0], equation.outvars[0]
        if name in _KEEPING or _keeps_float32(equation):
            return [x]
        if name == "broadcast_in_dim":
            return [x.spread(width(y))]
        if name == "concatenate":
            return [self._builder.joined(operands)]
        if name == "split":
            return list(_pieces(x, list(map(width, equation.outvars))))
        if name == "slice" and set(params["strides"] or [1]) == {1}:
            return [x.cut(sum(params["start_indices"]), width(y))]
        if name == "pad":
            return [self._padded(equation, *operands)]
        return [self._entrywise(equation, *operands)]

    def _product(self, equation: JaxprEqn) -> Columns:
        product, precision = product_of(equation, self._loop), equation.params["precision"]
        if not isinstance(precision, tuple | None) or not self._loop.is_rearranged(product.weights):
            raise NoKernel("a product's precision names an algorithm, or its weights are computed")
        weights, summed = product.weights, product.summed_axes[1]
        if {x.aval.dtype for x in (weights, product.data)} != {_FLOAT32.dtype}:
            raise NoKernel("a product is of truth values")
        while (moved := self._loop.graph.producer(weights)) and moved.primitive is lax.transpose_p:
            weights, summed = moved.invars[0], moved.params["permutation"][summed]
        terms, columns = shape_of(weights)[summed], shape_of(weights)[1 - summed]
        matrix = Matrix(self._operand(weights), terms, columns, terms_are_adjacent=summed == 1)
        return self._builder.product(self._value(product.data), matrix)

    def _padded(self, equation: JaxprEqn, x: Columns, filling: Columns) -> Columns:
        padding = np.array(equation.params["padding_config"], int).reshape(-1, 3)
        row = self._rows.axis(equation.outvars[0])
        if (padding < 0).any() or padding[:, 2].any() or (row is not None and padding[row].any()):
            raise NoKernel("its padding is not just at the ends of a row")
        low, high = (filling.spread(int(count)) for count in padding.sum(0)[:2])
        return self._builder.joined([part for part in (low, x, high) if part.width > 0])

    def _entrywise(self, equation: JaxprEqn, *operands: Columns) -> Columns:
        name, params, x = equation.primitive.name, equation.params, operands[0]
        apply, one = self._builder.entrywise, self._number
        if name in _BINARY:
            return apply(_BINARY[name], *operands)
        if name in _MIRRORED:
            return apply(_BINARY[_MIRRORED[name]], *reversed(operands))
        if name == "select_n" and len(operands) == 3:
            return apply(Opcode.SELECT, *operands)
        if name == "neg":
            return apply(Opcode.MULTIPLY, x, one(-1))
        if name == "not":
            return apply(Opcode.SUBTRACT, one(1), x)
        if name == "ne":
            return apply(Opcode.SUBTRACT, one(1), apply(Opcode.EQUAL, *operands))
        if name == "square" or (name == "integer_pow" and params["y"] == 2):
            return apply(Opcode.MULTIPLY, x, x)
        if name == "one_minus_square":
            factors = (apply(sign, one(1), x) for sign in (Opcode.ADD, Opcode.SUBTRACT))
            return apply(Opcode.MULTIPLY, *factors)
        activation, order = _activation(name), params.get("order", 0)
        is_plain = not params.get("accuracy") and not getattr(params.get("vmaps"), "levels", ())
        if activation is None or not is_plain or order > 1 or len(operands) > order + 1:
            raise NoKernel(f"the kernel does not have this {name}")
        operation = Opcode.SLOPE if order else Opcode.VALUE
        return apply(operation, *operands, numbers=(loop_number(activation, params),))


def _check_types(atoms: Iterable[Any]) -> None:
    for atom in atoms:
        if getattr(atom.aval, "dtype", None) not in (np.float32, np.bool_) or size(atom) == 0:
            raise NoKernel("the kernel has only float32 and truth values, and no empty arrays")


def _activation(primitive: str) -> Activation | None:
    """The one that it gives the value or a derivative of, if the kernels have that."""
    name = _OUR_NAMES.get(primitive, primitive).removesuffix("_grad")
    return next((one for one in DECLARATIONS if one.native and name == f"jaxact_{one.name}"), None)


def _keeps_float32(equation: JaxprEqn) -> bool:
    """Whether it is a cast or a rounding to float32, which changes nothing that the kernel has."""
    name, params = equation.primitive.name, equation.params
    if name == "reduce_precision":
        return (
            params["exponent_bits"] >= _FLOAT32.nexp and params["mantissa_bits"] >= _FLOAT32.nmant
        )
    return name == "convert_element_type" and params["new_dtype"] == np.float32


def _pieces(x: Columns, widths: Sequence[int]) -> Iterator[Columns]:
    return map(x.cut, itertools.accumulate(widths, initial=0), widths)
