"""Every package has a docstring, every public name has an example, and every example gives what it shows."""

import ast
import doctest
import pathlib
import re

import pytest

import jax_blockscale as jbs
from support import doc_pages

PACKAGE = pathlib.Path(jbs.__file__).parent
PROMPT = re.compile(r"^ *>>> ", re.MULTILINE)
PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}
SOURCES = {module: path.read_text("utf-8") for module, path in PATHS.items()}
MODULES_WITH_EXAMPLES = [module for module, source in SOURCES.items() if PROMPT.search(source)]


def doctests(module):
    """Yields a doctest for each docstring in the module's source, with a copy of the module's globals.

    `doctest.testmod` would silently pass over wrapped functions, and public objects whose `__module__` is the package.
    """
    names, parser = vars(doc_pages.imported(module)), doctest.DocTestParser()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node, False)):
            name, line = getattr(node, "name", module), node.body[0].lineno - 1
            yield parser.get_doctest(text, names, name, str(PATHS[module]), line)


def test_every_package_has_a_docstring():
    packages = [module for module, path in PATHS.items() if path.name == "__init__.py"]
    assert [package for package in packages if not ast.get_docstring(ast.parse(SOURCES[package]))] == []


@pytest.mark.parametrize(
    "module", ["jax_blockscale", "jax_blockscale.nnx", "jax_blockscale.linen", "jax_blockscale.models"]
)
def test_every_public_function_and_class_has_an_example(module):
    module = doc_pages.imported(module)
    assert [name for name in module.__all__ if not PROMPT.search(getattr(module, name).__doc__ or "")] == []


def test_the_examples_are_found():
    assert {"jax_blockscale.ops.matmul.api", "jax_blockscale.nnx.linear"} <= set(MODULES_WITH_EXAMPLES)


@pytest.mark.filterwarnings("ignore:jax_blockscale is running its plain-JAX reference")  # GPUs before Ampere
@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_examples_in_docstrings(module):
    runner = doctest.DocTestRunner(verbose=False)
    outcomes = [runner.run(test) for test in doctests(module)]
    assert not any(outcome.failed for outcome in outcomes)
    assert sum(outcome.attempted for outcome in outcomes) == len(PROMPT.findall(SOURCES[module]))
