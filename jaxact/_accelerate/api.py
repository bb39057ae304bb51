"""The public functions, and the tracing of a call with arbitrary arguments and results."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import find_top_trace
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxact import _compat
from jaxact._accelerate import rewrite, state
from jaxact._accelerate.closures import Closures
from jaxact._accelerate.context import Choice, Context, current_report, read_choice, recording
from jaxact._accelerate.misses import KEEPS_JAX_RULE, Misses
from jaxact._accelerate.state import keras, nnx
from jaxact.lowering._core.setting import is_inline
from jaxact.primitives._core.arguments import Operand, as_array

P = ParamSpec("P")
T = TypeVar("T")


def accelerate(
    fn: Callable[P, T],
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
) -> Callable[P, T]:
    """The same function as `fn`, with JAX's own operators swapped for jaxact's.

    Convolutions, pooling, activations, softmax, normalisations, attention and cross-entropy are
    swapped, also inside `jit`, control flow, `checkpoint` and `shard_map`. What would gain nothing
    is left, and so are functions with a user's own derivative rule. `explain` shows what a given
    model gets.

    Args:
      fn: a model, a loss or a whole training step. It must be traceable as under `jit`, but its
        arguments may be anything. Unless it is jitted, it is traced on each call.
      only: one or several of the families `"activation"`, `"softmax"`, `"loss"`, `"attention"`,
        `"dense"`, `"conv"`, `"pool"`, `"norm"`, `"sparse"`, `"loop"` and `"random"`. By default
        all are swapped, except that a GPU keeps JAX's softmax, norms, attention, losses and
        overlapping average pools. The last three families are only for a CPU.
      skip: families to leave to JAX.

    Returns:
      A function with `fn`'s arguments and results, which updates the state of Flax NNX, Keras and
      Haiku as usual. If `fn` is a pytree, such as an Equinox or NNX module, or a Keras layer, so is
      the result.

    Raises:
      TypeError: if `fn` is not callable.
      ValueError: if a family is unknown.

    Examples:
      >>> fast = jaxact.accelerate(lambda x, train: jax.nn.sigmoid(x) if train else x)
      >>> print(f"{jax.grad(fast)(20.0, train=True):.4e}")
      2.0612e-09
    """
    if not callable(fn):
        raise TypeError(
            f"accelerate: fn must be callable, got {type(fn).__name__}. Pass the function that "
            "applies the model, such as `model.apply`."
        )

    module = _Accelerated(fn, read_choice(only, skip))
    if nnx.is_module(fn) or not jax.tree_util.all_leaves([fn]):
        nnx.allow_as_attribute(_Accelerated)
        return module

    call: Callable[..., Any] = module
    if _compat.is_jitted(fn):
        call = _jitted_once(fn, module.choice)
    elif type(fn) is functools.partial and _compat.is_jitted(fn.func):
        call = functools.partial(_jitted_once(fn.func, module.choice), *fn.args, **fn.keywords)

    # Unlike that pytree, a function is a leaf and may be a static argument.
    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> T:
        return call(*args, **kwargs)

    return keras.as_layer(fn, accelerated) if keras.is_layer(fn) else accelerated


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class _Accelerated:
    """As a pytree it has the leaves of what it wraps, so that an optimiser still finds them."""

    __wrapped__: Callable[..., Any]
    choice: Choice = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        names = ("__module__", "__name__", "__qualname__", "__doc__")
        functools.update_wrapper(self, self.__wrapped__, assigned=names, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_inline():
            return self.__wrapped__(*args, **kwargs)
        misses = Misses()
        run = functools.partial(_run_swapped, Context.current(self.choice), misses)
        with recording(self.choice.refusals):
            results = state.carrying(run, self.__wrapped__, args, kwargs)
        if (report := current_report()) is not None:
            report.add(misses.described())
        elif not vars(self).get("_has_warned") and (lost := [*misses.described(KEEPS_JAX_RULE)]):
            vars(self)["_has_warned"] = True
            names = ", ".join(dict.fromkeys(left.operator for left in lost))
            message = f"accelerate cannot swap {names}, as at {lost[0].source}: {KEEPS_JAX_RULE}"
            warnings.warn(message, stacklevel=3)
        return results


def _jitted_once(jitted: Any, choice: Choice) -> Callable[..., Any]:
    """A jitted function with the swaps inside its `jit`, so that calls take JAX's fast path."""
    inlined, traces = _compat.inlined(jitted), list[weakref.ref[Any]]()
    module = _Accelerated(inlined, choice)

    def swapped(*args: Any, **kwargs: Any) -> Any:
        traces.append(weakref.ref(inlined.trace(*args, **kwargs).jaxpr))
        return module(*args, **kwargs)

    twin = _compat.jit_like(jitted, functools.wraps(jitted, updated=())(swapped))

    def call(*args: Any, **kwargs: Any) -> Any:
        # After `jitted.clear_cache()` its traces are gone, and it would read its closure anew.
        if any(trace() is None for trace in traces):
            traces.clear()
            twin.clear_cache()
        return twin(*args, **kwargs)

    return call


def _run_swapped(context: Context, misses: Misses, thunk: Callable[[], Any]) -> Any:
    """`thunk()`, with the swaps.

    The arguments are closed over rather than abstracted, so flags stay flags and functions stay
    functions, and the tracers of enclosing transformations become the jaxpr's constants.
    """
    traced = []

    def tracers() -> dict[int, Any]:
        leaves, tree = jax.tree.flatten(thunk())
        found = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        others = [None if i in found else leaf for i, leaf in enumerate(leaves)]
        traced.append((tree, others, list(found), weakref.ref(find_top_trace(()))))
        return found

    closed = jax.make_jaxpr(tracers)()
    ((tree, leaves, positions, trace),) = traced
    jaxpr = _compat.open_jaxpr(closed)
    # A trace lives on only if something holds one of its tracers, as a derivative rule may.
    if trace() is not None and any(isinstance(x, jax.core.Tracer) for x in closed.consts):
        closures = Closures(trace())
        if (changed := closures.recording(jaxpr)) is not jaxpr:
            jaxpr, context = changed, context._replace(serve_closure=closures.serve)
    results = jax.core.eval_jaxpr(rewrite.mark(jaxpr, context, misses), closed.consts)
    for i, value in zip(positions, results[: len(positions)], strict=True):
        leaves[i] = value if isinstance(value, Array) else jnp.asarray(value)
    return jax.tree.unflatten(tree, leaves)


def conv_general_dilated(
    lhs: Operand,
    rhs: Operand,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, computed by `conv` or `conv_transpose` where they apply.

    It fits the `conv_general_dilated=` argument of Flax's `Conv`. lax itself gets integers, more
    than three spatial axes, and the calls that are marked below.

    Args:
      lhs: the data.
      rhs: the kernel.
      window_strides: a stride for each spatial axis.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, or a `(low, high)` pair for each spatial axis.
      lhs_dilation: the data's dilation. Together with strides, it leaves the call to lax.
      rhs_dilation: the kernel's dilation.
      dimension_numbers: the three layouts, as lax takes them.
      feature_group_count: the number of groups of channels.
      batch_group_count: more than 1 leaves the call to lax.
      precision: as in lax.
      preferred_element_type: as in lax.
      out_sharding: any but None leaves the call to lax.

    Returns:
      What lax returns, up to rounding.

    Raises:
      Exception: whatever lax raises for the same arguments.

    Examples:
      >>> x, kernel = jnp.array([[[1.0, 2.0, 3.0]]]), jnp.array([[[1.0, 10.0]]])
      >>> print(jaxact.conv_general_dilated(x, kernel, (1,), "VALID"))
      [[[21. 32.]]]
    """
    return accelerate(lax.conv_general_dilated)(
        as_array("conv_general_dilated", lhs),
        as_array("conv_general_dilated", rhs),
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
        batch_group_count,
        precision,
        preferred_element_type,
        out_sharding,
    )
