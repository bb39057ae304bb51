"""Keeps a call from donating an array that a swap reads later than the program did."""

from collections.abc import Iterator, Sequence

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, primitives

from jaxact import _compat
from jaxact._accelerate.graph import read_by


def guarded(equations: Sequence[JaxprEqn], original: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, where a donating call gets copies if any read has moved past it.

    Which variables share a buffer is not known, so it does not matter whose read that is.
    """
    for position, call in enumerate(equations):
        if _compat.may_donate(call):
            places = (i for i, old in enumerate(original) if old.params is call.params)
            before = original[next(places, len(original)) :]
            if not _needed_after(equations[position:]) <= _needed_after(before):
                yield from _on_copies(call)
                continue
        yield call


def _needed_after(equations: Sequence[JaxprEqn]) -> set[Var]:
    """The variables from before the first of them that the others read."""
    return set(read_by(equations[1:])).difference(*(equation.outvars for equation in equations))


def _on_copies(call: JaxprEqn) -> Iterator[JaxprEqn]:
    copies = {x: Var(x.aval) for x in read_by([call]) if isinstance(x.aval, ShapedArray)}
    copying = call.replace(primitive=primitives.copy_p, params={}, effects=frozenset())
    for variable, copy in copies.items():
        yield copying.replace(invars=[variable], outvars=[copy])
    yield call.replace(invars=[copies.get(x, x) if isinstance(x, Var) else x for x in call.invars])
