"""Draws seeded cases of `dot_product_attention`, and of a `KVCache`'s life."""

import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from support.generators.random_operands import DTYPES, as_multiplied, on_host
from support.generators.random_transformations import Case, Stack
from support.oracles import oracle
from support.oracles.attention_oracle import EIGHT_BITS, Attention, precision


def _heads(draw):
    """Returns the numbers of query heads and of KV heads, and the head size."""
    kv_heads = draw.between(1, 3)
    return kv_heads * draw.one(1, 1, 2, 5), kv_heads, draw.one(64, 128, draw.size(256, least=1))


def _some(draw, options, probability):
    return {name: value for name, value in options.items() if draw.chance(probability)}


def attention(draw, implementation):
    batch, queries, keys, (heads, kv_heads, size) = draw.size(3), draw.size(200), draw.size(300), _heads(draw)
    dtype, logits = draw.one(jnp.bfloat16, *DTYPES), (batch, heads, queries, keys)
    formats = draw.one((None, None), (draw.format(),) * 2, (draw.one(None, draw.format()), draw.format()))
    rng, window = draw.rng, draw.one(draw.size(140), (draw.size(140), draw.between(-2, 40)))
    options = {"is_causal": True, "local_window_size": window, "logits_soft_cap": 2.5, "scale": -(size**-0.5) / 2}
    options, compute = _some(draw, options, 0.3), draw.one(None, None, None, "fp8")
    bias_shape, mask_shape = (draw.broadcasting_to(logits) for _ in range(2))

    def stored(leading, format):
        x = draw.array((*leading, batch, keys, kv_heads, size), dtype)
        return x if format is None else on_host(jbs.quantize(x, format))

    makers = {
        "x": lambda leading: draw.array((*leading, batch, queries, heads, size), dtype),
        "key": lambda leading: stored(leading, formats[0]),
        "value": lambda leading: stored(leading, formats[1]),
    }
    optional = {
        "bias": lambda leading: draw.array((*leading, *bias_shape), dtype),
        "mask": lambda leading: np.asarray(rng.random((*leading, *mask_shape)) < 0.8),
        "sinks": lambda leading: draw.array((*leading, heads), jnp.float32),
        "segment_ids": lambda leading: tuple(np.sort(rng.integers(3, size=(*leading, batch, n))) for n in logits[2:]),
        "query_seq_lengths": lambda leading: rng.integers(queries + 1, size=(*leading, batch)),
        "key_value_seq_lengths": lambda leading: rng.integers(keys + 1, size=(*leading, batch)),
    }
    makers |= _some(draw, optional, 0.25)
    stack = Stack(draw, [*makers])
    arrays = {name: make(stack.leading(name)) for name, make in makers.items()}

    def function(x, **rest):
        return jbs.dot_product_attention(x, **rest, **options, compute=compute, implementation=implementation)

    def check(result, x, **rest):
        assert result.dtype == dtype
        Attention.of(x, **rest, **options).check(result, EIGHT_BITS if compute else precision(implementation))

    given = arrays | {name: draw.rearranged(arrays[name]) for name in ("key", "value")}
    description = stack, logits, kv_heads, size, dtype, formats, [*makers], options, compute
    return Case(description, stack.around(function), given, stack.checking_each(check, arrays))


def cache(draw, implementation):
    """Draws steps of uneven lengths, each of which appends and attends. The pages are shuffled."""
    batch, (heads, kv_heads, size), format = draw.between(1, 3), _heads(draw), draw.one(None, *oracle.FORMATS)
    counts = [draw.size(140, least=1), *(draw.size(4, least=1) for _ in range(draw.between(0, 2)))]
    window, page_size = draw.one(None, draw.size(70, least=1)), draw.one(None, draw.size(70, least=1))
    capacity = (sum(counts) if window is None else window - 1 + max(counts)) + draw.one(0, draw.size(70))
    empty = jbs.KVCache.create(batch, capacity, kv_heads, size, format, window=window, page_size=page_size)
    if page_size is not None:
        table = np.asarray(empty.page_table)
        empty = empty.replace(page_table=draw.rng.permutation(table.ravel()).reshape(table.shape))
    options = _some(draw, {"sinks": draw.array((heads,), jnp.float32), "logits_soft_cap": 2.5}, 0.3)
    stack = Stack(draw, ["x", "keys", "values", "lengths"])

    def by_step(name, heads):
        return [draw.array((*stack.leading(name), batch, count, heads, size), jnp.bfloat16) for count in counts]

    arrays = {"x": by_step("x", heads), "keys": by_step("keys", kv_heads), "values": by_step("values", kv_heads)}
    shape = (*stack.leading("lengths"), batch)
    arrays["lengths"] = [draw.rng.integers(2 * count, size=shape, endpoint=True).clip(max=count) for count in counts]

    def function(x, keys, values, lengths):
        cache, results = empty, []
        for query, key, value, own in zip(x, keys, values, lengths, strict=True):
            cache = cache.append(key, value, own, implementation=implementation)
            results.append(cache.attend(query, query_lengths=own, **options, implementation=implementation))
        return results, cache.lengths

    def check(results, x, keys, values, lengths):
        np.testing.assert_array_equal(results[1], sum(lengths))
        stored = [[oracle.values(as_multiplied(new, format)) for new in each] for each in (keys, values)]
        for step, i in np.ndindex(len(counts), batch):
            key, value = (np.concatenate([each[s][i, : lengths[s][i]] for s in range(step + 1)]) for each in stored)
            queries, own = np.arange(counts[step])[:, None], lengths[step][i]
            behind = len(key) - own + queries - np.arange(len(key))
            mask = (behind >= 0) & (behind < (window or np.inf)) & (queries < own)
            expected = Attention.of(x[step][i, None], key[None], value[None], mask=mask, **options)
            expected.check(results[0][step][i, None], precision(implementation))

    description = stack, empty, heads, counts, [*options]
    return Case(description, stack.around(function), arrays, stack.checking_each(check, arrays))
