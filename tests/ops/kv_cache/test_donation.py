"""Checks, from the memory that XLA plans, that a donated `KVCache` is updated in place."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_blockscale as jbs
from support.operands import abstract


def abstract_cache(*arguments, **options):
    return jax.eval_shape(lambda: jbs.KVCache.create(*arguments, **options))


def assert_in_place(function, cache, *arguments):
    memory = jax.jit(function, donate_argnums=0).lower(cache, *arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 20


@pytest.mark.slow_on("reference")
@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("options", [{}, {"page_size": 16}, {"window": 100}], ids=["contiguous", "paged", "ring"])
def test_a_donated_cache_is_appended_in_place(implementation, options, format):
    cache, x = abstract_cache(2, 4096, 2, 64, format, **options), abstract(2, 1, 2, 64, dtype=jnp.float32)
    assert_in_place(functools.partial(jbs.KVCache.append, implementation=implementation), cache, x, x)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (None, {}),
        (None, {"page_size": 16, "window": 100}),
        (None, {"dtype": jnp.float16, "page_size": 16}),
        (None, {"dtype": jnp.float32, "window": 100}),
        ("mxfp8", {"page_size": 16}),
        ("fp8_128x128", {}),
    ],
)
def test_a_whole_step_on_a_cpu_does_not_copy_a_donated_cache(on_cpu, format, options):
    def step(cache, x, pages):
        cache = cache.copy_pages(pages, pages + 7) if cache.page_size else cache
        cache = cache.replace(lengths=cache.lengths - 1).append(x, x)
        return cache, cache.attend(x)

    x, pages = abstract(2, 3, 8, 64, dtype=jnp.float32), abstract(2, dtype=jnp.int32)
    assert_in_place(step, abstract_cache(2, 2048, 8, 64, format, **options), x, pages)


def test_a_cpu_writes_only_the_new_tokens_of_a_bfloat16_cache(on_cpu):
    """An update that widens the whole cache can still be in place, so the planned memory does not show it."""
    cache, x = abstract_cache(2, 2048, 8, 64, None), abstract(2, 3, 8, 64)
    program = jax.jit(jbs.KVCache.append, donate_argnums=0).lower(cache, x, x).compile().as_text()
    assert "bf16[2,8,2048,64]" in program
    assert "f32[2,8,2048,64]" not in program
