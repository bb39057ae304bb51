"""Makes the names that a public module imports its own."""

import sys
from types import ModuleType

# Where jaxact 0.1.0 defined its public names. Pickles refer to them by these modules.
_OLD_MODULES = {
    "jaxact": (
        "jaxact.lowering.dispatch",
        "jaxact.lowering.native",
        "jaxact.lowering.native.loader",
        "jaxact.primitives._normalize",
        "jaxact.primitives.activations",
        "jaxact.primitives.linear",
        "jaxact.primitives.lrn",
        "jaxact.primitives.normalization",
        "jaxact.primitives.pooling",
        "jaxact.primitives.softmax",
        "jaxact.sparse",
    ),
    "jaxact.shapes": ("jaxact.shapes.gradients", "jaxact.shapes.linear", "jaxact.shapes.pooling"),
}


def publish(module_name: str) -> list[str]:
    """Returns the `__all__` of a module that has just imported its functions and classes.

    They get that module as their `__module__`, so that new pickles hold no internal path, and the
    paths in old pickles are made to lead to them.
    """
    public = {
        name: value
        for name, value in vars(sys.modules[module_name]).items()
        if callable(value) and not name.startswith("_") and value.__module__.startswith("jaxact")
    }
    for value in public.values():
        if value.__module__ != "jaxact":
            value.__module__ = module_name
    for old_name in _OLD_MODULES.get(module_name, ()):
        sys.modules[old_name] = ModuleType(old_name)
        vars(sys.modules[old_name]).update(public)
    return sorted(public)
