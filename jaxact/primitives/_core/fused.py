"""Fused operators: a primitive that equals a composition, and may have kernels of its own.

One declaration gives three primitives:

| primitive        | operands                              | results                          |
|------------------|---------------------------------------|----------------------------------|
| `<name>`         | `*operands`                           | y, and the first `save` saved    |
| `<name>_tangent` | `*tangents, *operands, *saved`        | the tangent of y                 |
| `<name>_grad`    | `dy, *operands, *saved`               | some operands' cotangents        |

The last two are each other's transposes. Their parameter `wanted` lists the operands that have a
tangent or get a cotangent. What the forward pass saves is only a shortcut for the candidates of
`<name>_grad`: it is a function of the operands, so derivatives ignore it, and go through the
decomposition instead.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import ad

from jaxact import _compat
from jaxact.lowering._core.dispatch import Candidate, Formula
from jaxact.primitives._core.derivatives import along, formula_tangents, moving, total
from jaxact.primitives._core.operator import define
from jaxact.primitives._core.vmaps import Linear, Tangents
from jaxact.shapes._core.axes import Abstract, Axis, SplitRule, alike
from jaxact.shapes._core.operands import Arity, arity_of, expect


class _Parts(NamedTuple):
    """The operands of a derivative's primitive. They are arrays, or stand for arrays."""

    linear: Sequence[Any]
    operands: Sequence[Any]
    saved: Sequence[Any]


class FusedOperator:
    """Declares a fused operator. Call it to apply it.

    Args:
      decomposition: `(*operands, **params) -> [y, *saved]`, in JAX's operations or jaxact's. It is
        the last candidate of all three primitives, and gives all higher derivatives.
      shape_rule: gives the same list. It names the operands, or else the parameter `given` does.
      saved: the names of the arrays that the forward pass saves for the `gradient` candidates.
      value: candidates `(*operands, save, **params) -> [y, *saved[:save]]`.
      tangent: candidates `(*tangents, *operands, *saved, wanted, **params) -> [tangent of y]`.
      gradient: candidates `(dy, *operands, *saved, wanted, **params) -> cotangents`.
      batched: the operands that may have any leading axes, which they share with the results.
      linear: those in which y is linear, so that `jax.linear_transpose` takes it as it is.
      inline: `(*operands, **params) -> y` for `implementation("inline")`, if not the decomposition.
      splits: the axes along which the operands may be split, as for `define`.
      decomposes_to_share: as for `define`, of the tangent. It suits a decomposition that keeps
        the operands apart.
    """

    def __init__(
        self,
        name: str,
        *,
        decomposition: Callable[..., Sequence[Array]],
        shape_rule: Callable[..., list[Abstract]],
        saved: Sequence[str] = (),
        value: Sequence[Candidate] = (),
        tangent: Sequence[Candidate] = (),
        gradient: Sequence[Candidate] = (),
        batched: Collection[int] = (0,),
        linear: Collection[int] = (),
        inline: Callable[..., Array] | None = None,
        splits: SplitRule = lambda *_, **__: (),
        decomposes_to_share: bool = False,
    ) -> None:
        self._inline = inline
        self._decomposition = decomposition
        self._shape_rule = shape_rule
        self._saved = tuple(saved)
        self._batched = batched
        self._linear = linear
        self._splits = splits
        self._value = define(
            name,
            shape_rule=self._value_shape,
            candidates=[*value, _decomposed(self._value_formula)],
            jvp=self._value_jvp,
            transpose=self._value_transpose,
            batched=batched,
            inline=inline and self._value_inline,
            splits=lambda *operands, save, **params: splits(*operands, **params),
            multiple_results=True,
        )
        self.primitive = self._value.primitive
        self._tangent = define(
            f"{name}_tangent",
            shape_rule=self._tangent_shape,
            candidates=[*tangent, _decomposed(self._tangent_formula)],
            jvp=self._tangent_jvp,
            transpose=self._tangent_transpose,
            batched=self._tangent_batched,
            decomposes_to_share=decomposes_to_share,
            multiple_results=True,
        )
        self._gradient = define(
            f"{name}_grad",
            shape_rule=self._gradient_shape,
            candidates=[*gradient, _decomposed(self._gradient_formula)],
            jvp=self._gradient_jvp,
            transpose=self._gradient_transpose,
            batched=self._gradient_batched,
            splits=self._gradient_splits,
            multiple_results=True,
        )

    def __call__(self, *operands: Array, **params: object) -> Array:
        return self._value(*operands, save=0, **params)[0]

    def with_saved(self, count: int, *operands: Array, **params: object) -> list[Array]:
        """y, and the first `count` saved arrays, which have no derivatives."""
        y, *saved = self._value(*operands, save=count, **params)
        return [y, *map(jax.lax.stop_gradient, saved)]

    def _arity(self, params: Mapping[str, Any]) -> Arity:
        return arity_of(self._shape_rule) or Arity(params["given"])

    def _split(self, arrays: Sequence[object], linear: int) -> _Parts:
        saved_from = len(arrays) - len(self._saved)
        return _Parts(arrays[:linear], arrays[linear:saved_from], arrays[saved_from:])

    # The value.

    def _value_shape(
        self, name: str, *operands: Abstract, save: int, **params: object
    ) -> list[Abstract]:
        self._arity(params).check(name, operands)
        return self._shape_rule(name, *operands, **params)[: 1 + save]

    def _value_formula(self, *operands: Array, save: int, **params: object) -> Sequence[Array]:
        return self._decomposition(*operands, **params)[: 1 + save]

    def _value_inline(self, *operands: Array, save: int, **params: object) -> list[Array]:
        assert self._inline is not None
        saved = self._value_formula(*operands, save=save, **params)[1:] if save else []
        return [self._inline(*operands, **params), *saved]

    def _value_jvp(
        self, primals: Sequence[Array], tangents: Tangents, *, save: int, **params: object
    ) -> tuple[list[Array], Tangents]:
        y, *saved = self._value(*primals, save=len(self._saved), **params)
        directions = moving(tangents)
        (dy,) = self._tangent.bind(
            *directions.values(), *primals, *saved, wanted=tuple(directions), **params
        )
        return [y, *saved[:save]], [dy, *[None] * save]

    def _value_transpose(
        self, cotangents: Sequence[Array], *operands: Linear, save: int, **params: object
    ) -> Tangents:
        """A linear function is its own tangent, at any point."""
        unknown = {i: x for i, x in enumerate(operands) if isinstance(x, ad.UndefinedPrimal)}
        if any(i not in self._linear for i in unknown):
            raise NotImplementedError(f"{self._value.name} is not linear in these operands.")
        point = [
            ad.zeros_like_aval(x.aval) if isinstance(x, ad.UndefinedPrimal) else x for x in operands
        ]
        _, *saved = self._value.bind(*point, save=len(self._saved), **params)
        arrays: list[Linear] = [*unknown.values(), *point, *saved]
        results = self._tangent_transpose(cotangents[:1], *arrays, wanted=tuple(unknown), **params)
        by_operand = dict(zip(unknown, results, strict=True))
        return [by_operand.get(i) for i in range(len(operands))]

    # The tangent.

    def _tangent_shape(
        self, name: str, *arrays: Abstract, wanted: Sequence[int], **params: object
    ) -> list[Abstract]:
        arity = self._arity(params)
        names = [*arity.required, *arity.optional]
        tangent_names = [f"d{names[i]}" for i in wanted]
        parts, y = self._checked(name, arrays, tangent_names, params)
        for argument, tangent, i in zip(tangent_names, parts.linear, wanted, strict=True):
            expect(name, argument, tangent, parts.operands[i].shape, parts.operands[i].dtype)
        return [y]

    def _tangent_formula(
        self, *arrays: Array, wanted: Sequence[int], **params: object
    ) -> list[Array]:
        tangents, operands, _ = self._split(arrays, len(wanted))
        fn = along(lambda *a: self._decomposition(*a, **params)[0], operands, wanted)
        return [jax.jvp(fn, [operands[i] for i in wanted], list(tangents))[1]]

    def _tangent_jvp(
        self,
        primals: Sequence[Array],
        tangents: Tangents,
        *,
        wanted: Sequence[int],
        **params: object,
    ) -> tuple[list[Array], Tangents]:
        results = self._tangent.bind(*primals, wanted=wanted, **params)
        directions, linear = moving(tangents[: len(wanted)]), None
        if directions:
            subset = tuple(wanted[i] for i in directions)
            (linear,) = self._tangent.bind(
                *directions.values(), *primals[len(wanted) :], wanted=subset, **params
            )
        (curved,) = formula_tangents(
            lambda *arrays: self._tangent_formula(*arrays, wanted=wanted, **params),
            results,
            primals,
            self._only_of_operands(tangents, len(wanted)),
        )
        return results, [total(linear, curved)]

    def _tangent_transpose(
        self, cotangents: Sequence[Array], *arrays: Linear, wanted: Sequence[int], **params: object
    ) -> Tangents:
        parts = self._split(arrays, len(wanted))
        unknown = {
            i: t for i, t in zip(wanted, parts.linear, strict=True) if ad.is_undefined_primal(t)
        }
        results = self._gradient.bind(
            *cotangents, *parts.operands, *parts.saved, wanted=tuple(unknown), **params
        )
        by_operand = {
            i: _compat.with_weak_type(cotangent, tangent.aval.weak_type)
            for (i, tangent), cotangent in zip(unknown.items(), results, strict=True)
        }
        return [by_operand.get(i) for i in wanted]

    def _tangent_batched(self, count: int, *, wanted: Sequence[int], **_: object) -> list[int]:
        parts = self._split(range(count), len(wanted))
        tangents = [t for t, i in zip(parts.linear, wanted, strict=True) if i in self._batched]
        return [*tangents, *self._batched_point(parts)]

    # The gradient.

    def _gradient_shape(
        self, name: str, *arrays: Abstract, wanted: Sequence[int], **params: object
    ) -> list[Abstract]:
        parts, y = self._checked(name, arrays, ["dy"], params)
        alike(name, y=y, dy=parts.linear[0])
        return [parts.operands[i] for i in wanted]

    def _gradient_formula(
        self, *arrays: Array, wanted: Sequence[int], **params: object
    ) -> list[Array]:
        (dy,), operands, _ = self._split(arrays, 1)
        fn = along(lambda *a: self._decomposition(*a, **params)[0], operands, wanted)
        return list(jax.vjp(fn, *(operands[i] for i in wanted))[1](dy))

    def _gradient_jvp(
        self, primals: Sequence[Array], tangents: Tangents, **params: Any
    ) -> tuple[list[Array], Tangents]:
        results = self._gradient.bind(*primals, **params)
        linear = [None] * len(results)
        if tangents[0] is not None:
            linear = self._gradient.bind(tangents[0], *primals[1:], **params)
        curved = formula_tangents(
            lambda *arrays: self._gradient_formula(*arrays, **params),
            results,
            primals,
            self._only_of_operands(tangents, 1),
        )
        return results, list(map(total, linear, curved))

    def _gradient_transpose(
        self, cotangents: Sequence[Array], _: Linear, *point: Array, **params: object
    ) -> Tangents:
        return self._tangent.bind(*cotangents, *point, **params)

    def _gradient_batched(self, count: int, *, wanted: Sequence[int], **_: object) -> list[int]:
        if any(i not in self._batched for i in wanted):  # That cotangent is summed over the batch.
            return []
        return [0, *self._batched_point(self._split(range(count), 1))]

    def _gradient_splits(self, *arrays: Abstract, wanted: object, **params: object) -> list[Axis]:
        """The operands' own, which dy and the saved arrays have wherever they come from them."""
        (dy,), operands, saved = self._split(arrays, 1)
        results = self._shape_rule(self._value.name, *operands, **params)
        pairs = [
            pair
            for given, result in zip((dy, *saved), results, strict=True)
            for pair in zip(given.axes, result.axes, strict=True)
        ]
        axes = []
        for size, sources in self._splits(*operands, **params):
            more = (own.sources for own, model in pairs if set(model.sources) & set(sources))
            axes.append(Axis(size, sum(more, sources)))
        return axes

    # What the two derivatives share.

    def _checked(
        self,
        name: str,
        arrays: Sequence[Abstract],
        linear: Sequence[str],
        params: dict[str, object],
    ) -> tuple[_Parts, Abstract]:
        """The parts, whose leading ones have the names `linear`, and y."""
        required, optional = self._arity(params)
        Arity((*linear, *required, *self._saved), optional).check(name, arrays)
        parts = self._split(arrays, len(linear))
        y, *saved = self._shape_rule(name, *parts.operands, **params)
        for argument, given, right in zip(self._saved, parts.saved, saved, strict=True):
            expect(name, argument, given, right.shape, right.dtype)
        return parts, y

    def _only_of_operands(self, tangents: Tangents, linear: int) -> Tangents:
        parts = self._split(tangents, linear)
        return [*[None] * linear, *parts.operands, *[None] * len(parts.saved)]

    def _batched_point(self, indices: _Parts) -> list[int]:
        operands = [index for i, index in enumerate(indices.operands) if i in self._batched]
        return [*operands, *indices.saved]


def _decomposed(formula: Formula) -> Candidate:
    return Candidate("decomposition", formula, composite=True)
