"""Imports run one way, and what is internal looks internal."""

import ast
import collections
import graphlib
import inspect
import typing
from pathlib import Path

import pytest

import jaxact

ROOT = Path(jaxact.__file__).parent
MODULES = {
    ".".join(("jaxact", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.rglob("*.py")
}
PUBLIC_MODULES = [jaxact, jaxact.shapes, jaxact.mx, jaxact.testing]

# A part of the package imports from itself and from those on earlier lines.
ORDER = [
    ["_compat", "_public"],
    ["shapes"],
    ["lowering", "_sparse"],
    ["primitives"],
    ["_checkpoint"],
    ["_accelerate", "mx", "testing"],
    ["_explain"],
    [""],
    ["__main__"],
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}
# Within shapes/, lowering/ and primitives/, any folder may build on these, and they on no other.
MACHINERY = ["_core", "_native", "_layout", "_activations"]
# Beyond that, a folder may build on one whose operators it is made of.
MADE_OF = {"_attention": "_softmax", "_linear": "_sparse"}


def imported_names(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import."
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in MODULES else node.module


IMPORTS = {
    module: {name for name in imported_names(module) if name in MODULES} for module in MODULES
}


def part_and_folder(module):
    _, part, folder, *_ = *module.split("."), "", ""
    return part, folder if part in ("shapes", "lowering", "primitives") else ""


def may_import(module, other):
    (part, folder), (other_part, other_folder) = part_and_folder(module), part_and_folder(other)
    if part != other_part and LEVELS[other_part] >= LEVELS[part]:
        return False
    if not folder or not other_folder or other_folder in (folder, MADE_OF.get(folder)):
        return True
    return other_folder in MACHINERY[: MACHINERY.index(folder) if folder in MACHINERY else None]


def test_imports_run_one_way():
    assert [(a, b) for a, imports in IMPORTS.items() for b in imports if not may_import(a, b)] == []
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    "module, other",
    [
        ("jaxact.shapes._linear", "jaxact.lowering._core.arrays"),
        ("jaxact.lowering._linear.native", "jaxact.primitives._linear.options"),
        ("jaxact.lowering._core.dispatch", "jaxact.lowering._native.call"),
        ("jaxact.primitives._core.fused", "jaxact.shapes._normalization"),
        ("jaxact.primitives._linear.operators", "jaxact.lowering._pooling.native"),
        ("jaxact.mx._linear", "jaxact"),
    ],
)
def test_the_rule_refuses_an_import_the_wrong_way(module, other):
    assert not may_import(module, other)


def test_nothing_imports_jax_s_private_modules():
    assert not [
        m for m in MODULES if any(name.startswith("jax._src") for name in imported_names(m))
    ]


def test_no_two_classes_share_a_name():
    nodes = (node for path in MODULES.values() for node in ast.parse(path.read_text()).body)
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_internal_modules_have_an_underscore():
    plain = {module for module in MODULES if "._" not in module}
    assert plain == {"jaxact.lowering", "jaxact.primitives", *(m.__name__ for m in PUBLIC_MODULES)}


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_public_names_have_public_modules_and_real_types(module):
    for value in (getattr(module, name) for name in module.__all__):
        if callable(value):
            assert value.__module__ in (module.__name__, "jaxact")
        if inspect.isfunction(value):
            assert typing.Any not in typing.get_type_hints(value).values(), value
