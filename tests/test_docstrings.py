import doctest
import sys

import pytest

import jax_blockscale as jbs
from jax_blockscale.linen import Dense


@pytest.mark.filterwarnings("ignore:jax_blockscale is running its plain-JAX reference")  # GPUs before Ampere
@pytest.mark.parametrize(
    "public",
    [
        jbs.Format,
        jbs.KVCache,
        jbs.Recipe,
        jbs.export_checks,
        jbs.make_attention_fn,
        jbs.make_dot_general,
        Dense,
        jbs.partition_specs,
        jbs.dot_product_attention,
        jbs.explain,
        jbs.from_packed,
        jbs.matmul,
        jbs.moe,
        jbs.quantize,
        jbs.ragged_dot,
        jbs.apply_epilogue,
        jbs.interleave,
        jbs.swiglu,
    ],
)
def test_examples_in_docstrings(public):
    outcome = doctest.testmod(sys.modules[public.__module__])
    assert outcome.attempted > 0
    assert outcome.failed == 0
