"""Runs the examples in the public docstrings, the README and the pages under docs/."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from harness import ROOT, on_cpu

import jaxact

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^( *)```(?:python|pycon)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, type(jaxact)):
            yield from public_objects(value)
        else:
            yield value


PUBLIC = {f"{value.__module__}.{value.__name__}": value for value in public_objects(jaxact)}


def check(text, names, title, line=0):
    """Runs the `>>>` examples of `text` in the namespace `names`, and counts them."""
    test = doctest.DocTestParser().get_doctest(text, {}, title, title, line)
    test.globs, report = names, []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, out=report.append, clear_globs=False)
    assert not failed, "".join(report)
    return attempted


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    value = PUBLIC[name]
    assert value.__doc__
    with on_cpu():
        examples = check(value.__doc__, {"jax": jax, "jnp": jnp, "jaxact": jaxact}, name)
    assert examples or issubclass(value, Exception), "It has no example."


@pytest.mark.thorough
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in turn and share their names. The page imports what it uses."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    with on_cpu():
        for block in BLOCK.finditer(text):
            code = re.sub(f"(?m)^{block[1]}", "", block[2])
            line = text.count("\n", 0, block.start(2))
            if not check(code, names, page.name, line):
                exec(compile("\n" * line + code, str(page), "exec"), names)


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_a_docstring_has_its_sections_and_cites_no_file(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    sections = dict(re.findall(r"^(\w+):\n(.*?)(?:\n\n|\Z)", text, re.MULTILINE | re.DOTALL))
    arguments = re.findall(r"^  \**(\w+):", sections.get("Args", ""), re.MULTILINE)
    assert arguments == list(signature.parameters)
    assert ("Returns" in sections) == (signature.return_annotation is not None)
    assert "Raises" in sections and not re.search(r"\.(md|py)\b", text)


def test_the_reference_has_every_public_name_once():
    pages = (page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = [name for text in pages for name in re.findall(r"^::: (\S+)", text, re.MULTILINE)]
    assert sorted(listed) == sorted(PUBLIC)
