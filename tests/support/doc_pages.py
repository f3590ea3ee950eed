"""Reads the README and the pages under docs/, and runs their examples."""

import doctest
import importlib
import re

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from support.paths import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(PAGES[page]) if language in languages]


def examples(page, on_real_model=False):
    """Returns the examples that need a language model, which are all those of its own page, or else the others."""
    codes = blocks(page, "python", "pycon")
    return [code for code in codes if (REAL_MODEL in code or page == "docs/guide/models.md") == on_real_model]


def run(page, on_real_model=False):
    """Runs a page's examples in order, with the README's imports, and returns the names that they define."""
    names = {} if page == "README.md" else {"jax": jax, "jnp": jnp, "jbs": jbs}
    for code in examples(page, on_real_model):
        if code.startswith(">>> "):
            session = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False).run(session).failed
        else:
            exec(compile(code, f"<an example in {page}>", "exec"), names)
    return names


def imported(module):
    """Imports `module`, or skips the test if it needs `flax.nnx` and this jax is too new for that."""
    if module.startswith(("jax_blockscale.nnx", "jax_blockscale.models")) and jax.__version_info__ >= (0, 12, 2):
        try:
            importlib.import_module("flax.nnx")
        except Exception as error:
            pytest.skip(f"flax.nnx cannot be imported beside jax {jax.__version__}: {error!r}")
    return importlib.import_module(module)
