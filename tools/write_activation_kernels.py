"""Writes the activations' C++ formulas from their declarations in Python.

    python tools/write_activation_kernels.py

It traces the value and the slope of each activation that is declared `native`, and prints their
float32 arithmetic on the vectors of src/elementwise.h.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxact import _compat
from jaxact.lowering._activations import native, portable
from jaxact.lowering._activations.declaration import Activation
from jaxact.primitives._activations.operators import DECLARATIONS

TARGET = Path(native.__file__).with_name("src") / "formulas.cc"
HEAD = """\
// Written by tools/write_activation_kernels.py from the activations' declarations. Do not edit.
// clang-format off

#include "elementwise.h"

namespace jaxact {
namespace {
"""
KERNELS = """
{value}
{slope}
const Kernel {name}_kernel("{name}", plan_value<{name}_value>);
const Kernel {name}_grad_kernel("{name}_grad", plan_gradient<{name}_slope, Use::{use}>);
"""
TAIL = """
}}  // namespace

Loop* value_loop(Index number) {{
{values}  return nullptr;
}}

Loop* gradient_loop(Index number) {{
{gradients}  return nullptr;
}}

}}  // namespace jaxact
"""
CASE = "  if (number == {number}) return loop<{formula}, Use::{use}>;\n"
LONGEST_EXPRESSION = 36

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "shift_left": "<<"},
    **{"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
FUNCTIONS = {
    "neg": "negate",
    "abs": "magnitude",
    "round": "nearest",
    "floor": "round_down",
    "bitcast_convert_type": "reinterpret",
}


class Node(NamedTuple):
    """An operation that depends on x. Equal ones compare equal, and so are computed once."""

    template: str
    operands: tuple["Node | str", ...] = ()


X = Node("x")
Value = Node | np.ndarray


def operand(value: Value) -> Node | str:
    if isinstance(value, Node):
        return value
    # NumPy prints the fewest digits that give the same float32 back.
    return f"{value[()]!s}f" if value.dtype == np.float32 else str(value)


def apply(equation: JaxprEqn, values: Sequence[Value]) -> Sequence[Value]:
    name = equation.primitive.name
    if (body := _compat.call_body(equation)) is not None:
        return evaluate(body, values)
    if not any(isinstance(value, Node) for value in values):
        return list(map(np.asarray, _compat.bind_again(equation, values)))
    # A test of a parameter, which has its default value, is decided here.
    if name == "and" and any(not isinstance(value, Node) and not value for value in values):
        return [np.asarray(False)]
    if name == "select_n" and not isinstance(values[0], Node):
        return [values[1 + int(values[0])]]
    operands = tuple(map(operand, values))
    if name == "convert_element_type":
        return values if equation.invars[0].aval.dtype == np.float32 else [as_floats(*values)]
    if name == "not":
        return [Node("({} == 0)", operands)]
    if name == "select_n":
        return [select(*operands)]
    if name in INFIX:
        return [Node(f"({{}} {INFIX[name]} {{}})", operands)]
    return [Node(f"{FUNCTIONS[name]}({{}})", operands)]


def as_floats(choice: Node) -> Node:
    """The only integers that the formulas convert are a choice between two constants."""
    test, *constants = choice.operands
    return Node(choice.template, (test, *(operand(np.array(c, np.float32)) for c in constants)))


def select(test: Node, if_false: Node | str, if_true: Node | str) -> Node:
    for symbol, function in ("<", "at_least"), (">", "at_most"):
        if test == Node(f"({{}} {symbol} {{}})", (if_false, if_true)):
            return Node(f"{function}({{}}, {{}})", (if_false, if_true))
    return Node("select({}, {}, {})", (test, if_true, if_false))


def evaluate(jaxpr: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    known = dict(zip(_compat.open_jaxpr(jaxpr).invars, arguments, strict=True))

    def read(atom: object) -> Value:
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, _compat.open_jaxpr(jaxpr).outvars))


def statements(result: Node) -> Iterator[str]:
    """The body of a function. A value gets a name if it is used twice or has grown long."""
    uses, names, lines = collections.Counter([result]), {X: "x"}, []

    def count(node: Node) -> None:
        for child in node.operands:
            uses[child] += 1
            if isinstance(child, Node) and uses[child] == 1:
                count(child)

    def spell(node: Node | str) -> str:
        if isinstance(node, str) or node in names:
            return names.get(node, node)
        text = node.template.format(*map(spell, node.operands))
        if node is result or (uses[node] == 1 and len(text) <= LONGEST_EXPRESSION):
            return text
        names[node] = f"v{len(lines)}"
        lines.append(f"const auto {names[node]} = {text};")
        return names[node]

    count(result)
    last = spell(result)
    yield from (*lines, f"return {last};")


def function(name: str, formula: Callable[[jax.Array], jax.Array]) -> str:
    with jax.enable_x64(False):
        (result,) = evaluate(jax.make_jaxpr(formula)(np.float32(0)), [X])
    body = "".join(f"  {line}\n" for line in statements(result))
    return f"JAXACT_INLINE inline Values {name}(const Values& x) {{\n{body}}}\n"


def variants() -> Iterator[tuple[Activation, dict[str, bool]]]:
    for activation in sorted(DECLARATIONS, key=lambda activation: activation.name):
        flags = itertools.product([False, True], repeat=len(activation.options))
        for values in flags if activation.native else ():
            yield activation, dict(zip(activation.options, values, strict=True))


def source() -> str:
    kernels, values, gradients = "", "", ""
    for activation, options in variants():
        name = native.kernel_name(activation, options)
        number = native.loop_number(activation, options)
        use = "kPiecewiseSlope" if activation.is_piecewise_linear else "kSlope"
        kernels += KERNELS.format(
            name=name,
            use=use,
            value=function(f"{name}_value", partial(portable.value, activation, **options)),
            slope=function(f"{name}_slope", partial(portable.slope, activation, **options)),
        )
        values += CASE.format(number=number, formula=f"{name}_value", use="kValue")
        gradients += CASE.format(number=number, formula=f"{name}_slope", use=use)
    return HEAD + kernels + TAIL.format(values=values, gradients=gradients)


if __name__ == "__main__":
    TARGET.write_text(source())
