"""Runs prefill and decoding on token ids, with the device always a call ahead of the host."""

import concurrent.futures
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from jax_blockscale.models import progress
from jax_blockscale.models.buckets import Buckets
from jax_blockscale.models.decoder import Decoder
from jax_blockscale.models.sampling import Sampler

# Passing a model's hundreds of arrays can take the host longer than one step takes a GPU.
STEPS_PER_CALL = 4

Caches = list[jbs.KVCache]

_compiler = concurrent.futures.ThreadPoolExecutor(1, "jax_blockscale")
_seen: set[Hashable] = set()  # the structures and shapes that have run


def generate(
    decoder: Decoder,
    prompts: Sequence[np.ndarray],
    steps: int,
    buckets: Buckets,
    sampler: Sampler,
    cache_format: str | None,
    shows_progress: bool,
) -> Iterator[np.ndarray]:
    """Yields the next token of each prompt, `steps` times. There are as many prompts as `buckets` has room for."""
    caches = decoder.empty_caches(buckets.batch, buckets.capacity, buckets.longest_chunk, cache_format)
    leaves, structure = jax.tree.flatten(decoder)  # flattening is slow, so it is done once
    shapes = structure, jax.tree.structure(sampler), buckets, cache_format, steps > 1
    if shapes in _seen:
        yield from decode(structure, leaves, sampler, *prefill(decoder, prompts, buckets, sampler, caches), steps)
        return

    # Lowering compiles our kernels, so those of decoding can be made beside those of prefill. XLA's part waits, since
    # it tunes its own kernels by timing them, and needs the GPU to itself.
    _seen.add(shapes)
    tokens = jax.ShapeDtypeStruct((buckets.batch,), jnp.int32, sharding=decoder.placement.sharding())
    arguments = structure, leaves, sampler, tokens, jax.tree.map(_type_of, caches)
    lowering = [_compiler.submit(_steps.lower, *arguments)] if steps > 1 else []
    with progress.spinner("Compiling", shows_progress):
        first, caches = jax.block_until_ready(prefill(decoder, prompts, buckets, sampler, caches))
    yield np.asarray(first)  # which `decode` would hold back until it had compiled
    concurrent.futures.wait(lowering)  # if that failed, decoding raises the same error
    yield from itertools.islice(decode(structure, leaves, sampler, first, caches, steps), 1, None)


def prefill(
    decoder: Decoder, prompts: Sequence[np.ndarray], buckets: Buckets, sampler: Sampler, caches: Caches
) -> tuple[jax.Array, Caches]:
    """Appends the prompts to the caches, which it donates, and returns the first new tokens."""
    last: Any = np.zeros((buckets.batch, decoder.width), np.float32)
    for tokens, lengths in buckets.chunks(prompts):
        hidden, caches = decoder.hidden(tokens, caches, lengths)
        last = _last(hidden, lengths, last)
    return _choose(sampler, decoder.logits(last), caches[0].lengths), caches


def decode(
    structure: Any, leaves: list[Any], sampler: Sampler, tokens: jax.Array, caches: Caches, steps: int
) -> Iterator[np.ndarray]:
    """Yields `tokens` and those that follow them, `steps` in all, for a flattened decoder. It donates `caches`.

    The last call may run past `steps`, and past the caches' capacity. Those tokens are dropped.
    """
    ready, count = tokens, 1
    for done in range(1, steps, STEPS_PER_CALL):
        (tokens, caches), following = _steps(structure, leaves, sampler, tokens, caches)
        following.copy_to_host_async()
        yield from np.atleast_2d(np.asarray(ready))
        ready, count = following, steps - done
    yield from np.atleast_2d(np.asarray(ready))[:count]


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="caches")
def _steps(structure: Any, leaves: list[Any], sampler: Sampler, tokens: jax.Array, caches: Caches) -> Any:
    decoder = structure.unflatten(leaves)

    @jbs.overlap
    def step(state: tuple[jax.Array, Caches], _: None) -> Any:
        hidden, caches = decoder.hidden(state[0][:, None], state[1])
        tokens = sampler.choose(decoder.logits(hidden[:, 0]), caches[0].lengths)
        return (tokens, caches), tokens

    return jax.lax.scan(step, (tokens, caches), length=STEPS_PER_CALL)


@jax.jit
def _last(hidden: jax.Array, lengths: jax.Array, earlier: jax.Array) -> jax.Array:
    """Returns the row of each prompt's last token in this chunk, or the `earlier` one if the prompt has ended."""
    rows = jnp.take_along_axis(hidden, jnp.maximum(lengths - 1, 0)[:, None, None], axis=1)[:, 0]
    return jnp.where(lengths[:, None] > 0, rows, earlier)


_choose = jax.jit(Sampler.choose)


def _type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)
