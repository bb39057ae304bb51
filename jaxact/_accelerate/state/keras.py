"""Carries the updates of Keras's variables out of a trace, and then assigns them."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jaxact import _compat
from jaxact._accelerate.state.runner import Runner, Thunk, Untraceable

_STATELESS = "Wrap `model.stateless_call` instead, or for `fit`, `model.compute_loss_and_updates`."


def _keras() -> ModuleType | None:
    """Keras 3, if the program has imported it."""
    keras = sys.modules.get("keras")
    return keras if hasattr(keras, "StatelessScope") else None


def unchanged() -> contextlib.AbstractContextManager[object]:
    """A context in which assignments to Keras's variables are discarded."""
    return contextlib.nullcontext() if (keras := _keras()) is None else keras.StatelessScope()


def carrying_state(run: Runner, thunk: Thunk) -> Any:
    if (keras := _keras()) is None:
        return run(thunk)
    scope = _recording_scope(keras)(collect_losses=True)

    def call() -> Any:
        result = thunk()
        masks = [_compat.keras_mask(x) if scope.is_used else None for x in jax.tree.leaves(result)]
        return result, masks, [scope.state_mapping[key] for key in scope.assigned]

    with scope:  # On leaving, and so outside the trace, it initialises any new variables.
        result, masks, values = run(call)
    if scope.original_scope is None and any(isinstance(x, jax.core.Tracer) for x in values):
        raise TypeError(
            "accelerate: the function assigns to Keras variables, which cannot keep their values "
            f"from inside jit, grad or vmap. {_STATELESS}"
        )
    for variable, value in zip(scope.assigned.values(), values, strict=True):
        variable.assign(value)
    for leaf, mask in zip(jax.tree.leaves(result), masks, strict=True):
        if mask is not None:
            _compat.set_keras_mask(leaf, mask)
    return result


def is_layer(x: object) -> bool:
    return (keras := _keras()) is not None and isinstance(x, keras.Layer)


def as_layer(layer: Any, call: Callable[..., Any]) -> Any:
    """`call` as a layer that has the weights of `layer`, so that a model that holds it has too."""
    return _wrapper_layer(_keras())(layer, call)


@functools.cache
def _wrapper_layer(keras: ModuleType) -> Callable[..., Any]:
    class Accelerated(keras.Layer):  # type: ignore[name-defined]
        def __init__(self, layer: Any, call: Callable[..., Any]) -> None:
            super().__init__(name=f"accelerated_{layer.name}")
            self.layer, self._accelerated, self.built = layer, call, True

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._accelerated(*args, **kwargs)

    return Accelerated


@functools.cache
def _recording_scope(keras: ModuleType) -> Callable[..., Any]:
    class RecordingScope(keras.StatelessScope):  # type: ignore[name-defined]
        """Reads through to any scope around it, and remembers which variables were assigned."""

        def __init__(self, **options: bool) -> None:
            super().__init__(**options)
            self.assigned: dict[int, Any] = {}
            self.is_used = False

        def add_update(self, update: tuple[Any, jax.Array]) -> None:
            self.assigned[id(update[0])] = update[0]
            super().add_update(update)

        def get_current_value(self, variable: Any) -> jax.Array | None:
            self.is_used = True
            value = super().get_current_value(variable)
            if value is None and self.original_scope is not None:
                value = self.original_scope.get_current_value(variable)
            return _compat.keras_stored_value(variable) if value is None else value

        def add_loss(self, _: jax.Array) -> None:
            if self.original_scope is None or self.original_scope.collect_losses:
                raise Untraceable(f"A Keras layer in it calls `add_loss`. {_STATELESS}")

    return RecordingScope
