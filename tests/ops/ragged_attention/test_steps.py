"""Checks the contract of `ragged_paged_attention` on every back end. Each case compiles one program."""

import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from support.serving import Served


def pool_of(format, page_size=16, kv_heads=2, head_dim=64, **options):
    """Returns a pool with room for what `Served.serve` stores, and some pages to spare."""
    return jbs.KVPool.create(1600 // page_size + 8, page_size, kv_heads, head_dim, format, **options)


@pytest.mark.parametrize(
    ("format", "page_size", "head_dim", "options"),
    [
        (None, 16, 64, {}),
        ("mxfp8", 64, 128, {"has_sinks": True, "drafts": 8}),
        ("nvfp4", 3, 40, {"window": 300, "logits_soft_cap": 3.0, "scale": 0.2}),
        ("mxfp4", 1, 64, {"window": 5, "drafts": 150}),
        ("fp8_128x128", 128, 128, {"dtype": jnp.float16}),
    ],
)
def test_mixed_steps(rng, implementation, format, page_size, head_dim, options):
    Served(rng, implementation, pool_of(format, page_size, head_dim=head_dim), **options).serve()


@pytest.mark.parametrize(
    ("format", "head_dim", "value_dim"), [(None, 192, 128), ("mxfp8", 512, 512), ("mxfp4", 24, 80)]
)
def test_wide_and_unequal_heads(rng, implementation, format, head_dim, value_dim):
    Served(rng, implementation, pool_of(format, 64, 1, head_dim, value_dim=value_dim), heads=2).serve()


@pytest.mark.parametrize(
    ("format", "head_dim", "value_dim"),
    [(None, 576, 512), ("fp8_1x128", 576, 512), ("nvfp4", 576, 512), ("mxfp4", 56, 40)],
)
def test_latent(rng, implementation, format, head_dim, value_dim):
    Served(rng, implementation, pool_of(format, 64, 1, head_dim, value_dim=value_dim, latent=True)).serve()
