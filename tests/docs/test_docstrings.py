"""Every example in a docstring gives what it shows."""

import doctest
import pathlib
import re

import pytest

import jax_blockscale as jbs
from support import doc_pages

PACKAGE = pathlib.Path(jbs.__file__).parent
# By module. They are counted in the text, since doctest passes over some wrapped functions in silence.
PROMPTS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): count
    for path in sorted(PACKAGE.rglob("*.py"))
    if (count := len(re.findall(r"^ *>>> ", path.read_text("utf-8"), re.MULTILINE)))
}


def test_the_examples_are_found():
    assert {"jax_blockscale.ops.matmul.api", "jax_blockscale.nnx.linear"} <= PROMPTS.keys()


@pytest.mark.filterwarnings("ignore:jax_blockscale is running its plain-JAX reference")  # GPUs before Ampere
@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=[pytest.mark.thorough] * (".nnx." in name)) for name in PROMPTS]
)
def test_examples_in_docstrings(module):
    outcome = doctest.testmod(doc_pages.imported(module), verbose=False)
    assert (outcome.failed, outcome.attempted) == (0, PROMPTS[module])
