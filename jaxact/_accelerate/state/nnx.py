"""Carries the updates that Flax NNX makes in place out of a trace.

NNX lets only the trace that made an object change it. So the function runs on copies made inside
the trace, whatever it changed in them leaves with its results, and is then written to the
originals. Objects that it left alone are not written to, so they may belong to an outer trace.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import jax

from jaxact import _compat
from jaxact._accelerate.state.runner import Runner


@dataclasses.dataclass(frozen=True)
class _Reference:
    """Stands for one of the caller's objects among the results of the trace."""

    index: int


def carrying_state(
    run: Runner, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`, through `run`."""
    # A program that has not imported NNX has none of its objects.
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return run(lambda: fn(*args, **kwargs))

    is_stateful = partial(_is_stateful, nnx)

    def reachable(roots: list[Any]) -> list[Any]:
        found = (x for _, x in nnx.iter_graph(roots, graph=True) if is_stateful(x))
        return list({id(x): x for x in found}.values())

    leaves, tree = jax.tree.flatten(_unbound(fn, args, kwargs), is_leaf=is_stateful)
    roots = list(filter(is_stateful, leaves))
    originals = reachable(roots)

    def call() -> Any:
        if not roots:
            return fn(*args, **kwargs), []
        copied_roots = nnx.clone(roots, graph=True)
        copies, fresh = reachable(copied_roots), iter(copied_roots)
        for original, copy in zip(originals, copies, strict=True):
            _share_refs(nnx, original, copy)
        references = {id(copy): _Reference(i) for i, copy in enumerate(copies)}

        def flatten(value: Any) -> tuple[list[Any], Any]:
            leaves, tree = jax.tree.flatten(value, is_leaf=lambda x: id(x) in references)
            return [references.get(id(leaf), leaf) for leaf in leaves], tree

        def contents() -> dict[tuple[int, str], Any]:
            return {
                (i, key): flatten(value)
                for i, copy in enumerate(copies)
                for key, value in _contents(nnx, copy).items()
            }

        before = contents()
        swapped = [next(fresh) if is_stateful(x) else x for x in leaves]
        function, positional, keywords = jax.tree.unflatten(tree, swapped)
        result_leaves, result_tree = flatten(function(*positional, **keywords))
        after = contents()
        # Each change is where it goes, then the new value, or nothing for a deletion.
        changes: list[Any] = [(place,) for place in before if place not in after]
        for place, (new_leaves, new_tree) in after.items():
            if place not in before or not _is_identical(before[place], after[place]):
                changes.append((place, new_tree.unflatten(new_leaves)))
        return result_tree.unflatten(result_leaves), changes

    try:
        outcome = run(call)
    except sys.modules["flax.errors"].TraceContextError as error:
        error.add_note(
            "accelerate: an NNX object that the function updates must be one of its arguments, "
            "not a variable that it closes over."
        )
        raise
    if not roots:
        return outcome[0]
    result, changes = jax.tree.map(
        lambda x: originals[x.index] if isinstance(x, _Reference) else x, outcome
    )
    for (index, key), *value in changes:
        _write(nnx, originals[index], key, *value)
    return result


def is_module(x: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Pytree)


def allow_as_attribute(pytree_type: type) -> None:
    """NNX refuses an attribute that holds arrays, unless it knows its type to be data."""
    if (nnx := sys.modules.get("flax.nnx")) is not None:
        nnx.register_data_type(pytree_type)


def _is_stateful(nnx: ModuleType, x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable) and not _is_mutable_in_jax(nnx, x)


def _is_mutable_in_jax(nnx: ModuleType, x: object) -> bool:
    """Whether JAX itself tracks writes to `x`, from any trace."""
    return isinstance(x, jax.Ref) or (
        isinstance(x, nnx.Variable) and _compat.nnx_is_tracked_by_jax(x)
    )


def _unbound(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The same call, with what a method or a `partial` holds among the arguments."""
    if isinstance(fn, MethodType):
        return _unbound(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) is partial:
        return _unbound(fn.func, (*fn.args, *args), {**fn.keywords, **kwargs})
    return fn, args, kwargs


def _contents(nnx: ModuleType, node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {**node.get_metadata(), "": node.get_raw_value()}
    return _compat.nnx_attributes(node)


def _write(nnx: ModuleType, node: Any, key: str, *value: Any) -> None:
    """Sets or, without a value, deletes one entry. NNX raises if another trace owns the node."""
    if not value:
        delattr(node, key)
    elif not isinstance(node, nnx.Variable):
        setattr(node, key, *value)
    elif key:
        node.set_metadata(key, *value)
    else:
        node.set_raw_value(*value)


def _share_refs(nnx: ModuleType, original: Any, copy: Any) -> None:
    """Gives `copy` the original's `jax.Ref`s, since a write to a cloned one would go unseen."""

    def is_leaf(x: object) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def choose(theirs: Any, own: Any) -> Any:
        return theirs if _is_mutable_in_jax(nnx, theirs) else own

    for key, value in _contents(nnx, original).items():
        if any(_is_mutable_in_jax(nnx, leaf) for leaf in jax.tree.leaves(value, is_leaf)):
            own = _contents(nnx, copy)[key]
            _write(nnx, copy, key, jax.tree.map(choose, value, own, is_leaf=is_leaf))


def _is_identical(old: tuple[list[Any], Any], new: tuple[list[Any], Any]) -> bool:
    return old[1] == new[1] and all(a is b for a, b in zip(old[0], new[0], strict=True))
