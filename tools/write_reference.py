"""Writes docs/reference.md from the public docstrings. A test checks that the page is current."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxact

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

SECTIONS = {
    "primitives._activations": "Activations",
    "primitives._softmax": "Softmax and losses",
    "primitives._attention": "Attention",
    "primitives._linear": "Dense and convolution",
    "primitives._pooling": "Pooling",
    "primitives._normalization": "Normalisation",
    "primitives._lrn": "Normalisation",
    "_accelerate": "Existing models",
    "_checkpoint": "Existing models",
    "": "Lowerings, errors and warnings",
}

INTRODUCTION = """\
# Reference

<!-- Written by tools/write_reference.py: edit the docstrings instead. -->

[Conventions](conventions.md) has the rules that all operators share. The examples assume:

```pycon
>>> import jax
>>> import jax.numpy as jnp
>>> import jaxact
```
"""


def signature(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, Exception):
        return f"({value.__base__.__name__})"
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def entry(module: ModuleType, name: str) -> str:
    value, prefix = getattr(module, name), f"{module.__name__}.{name}"
    if value.__name__ != name:
        return f"### {name}\n\nAnother name for [`{value.__name__}`](#{value.__name__}).\n"
    paragraphs = re.split(r"\n\n+", inspect.getdoc(value) or "")
    body = (f"```pycon\n{text}\n```" if text.startswith(">>>") else text for text in paragraphs)
    return f"### {name}\n\n`{prefix}{signature(value)}`\n\n" + "\n\n".join(body) + "\n"


def defining_module(value: Any) -> str:
    """Where the source is. A public name's `__module__` is the public module."""
    if value is jaxact.BatchStats:
        return defining_module(jaxact.batch_norm)
    return value.__globals__["__name__"] if inspect.isfunction(value) else "jaxact."


def sections() -> Iterator[str]:
    grouped: dict[str, list[str]] = {title: [] for title in SECTIONS.values()}
    for name in jaxact.__all__:
        value = getattr(jaxact, name)
        if isinstance(value, ModuleType):
            grouped[value.__name__] = [entry(value, inner) for inner in value.__all__]
        else:
            home = next(
                key for key in SECTIONS if defining_module(value).startswith(f"jaxact.{key}")
            )
            grouped[SECTIONS[home]].append(entry(jaxact, name))
    for title, entries in grouped.items():
        yield "\n".join([f"## {title}\n", *entries])


def page() -> str:
    return "\n".join([INTRODUCTION, *sections()])


if __name__ == "__main__":
    PAGE.write_text(page())
