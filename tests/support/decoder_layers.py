"""Makes a small transformer's step of decoding from the public operations, as a user would write it."""

import jax.numpy as jnp

import jax_blockscale as jbs
from support import prologues
from support.operands import normal

WIDTH, HEADS, KV_HEADS, SIZE = 256, 8, 2, 64


def random_layers(rng, count, target=None):
    def weight(k, n):
        return jbs.prepare(jbs.quantize(normal(rng, k, n) * k**-0.5, "mxfp4", axis=0), target=target)

    def layer():
        matrices = {"qkv": weight(WIDTH, (HEADS + 2 * KV_HEADS) * SIZE), "out": weight(HEADS * SIZE, WIDTH)}
        return matrices | {"up": weight(WIDTH, 1024), "down": normal(rng, 512, WIDTH) / 32, "gain": normal(rng, WIDTH)}

    return [layer() for _ in range(count)]


def filled_cache(rng, batch, capacity, format=None, **options):
    rows = (normal(rng, batch, capacity // 2, KV_HEADS, SIZE) for _ in range(2))
    cache = jbs.KVCache.create(batch, capacity, KV_HEADS, SIZE, format, **options)
    return cache.append(*rows, rng.integers(1, capacity // 2, batch))


def step(layers, h, caches):
    """Returns the float32 `[batch, tokens, WIDTH]` residual stream after the layers, and the caches."""
    appended = []
    for layer, cache in zip(layers, caches, strict=True):
        norm = prologues.in_jax(prologues.rms_norm, layer["gain"], jnp.bfloat16)
        heads = jbs.matmul(norm(h), layer["qkv"]).reshape(*h.shape[:2], -1, SIZE)
        query, key, value = jnp.split(heads, [HEADS, HEADS + KV_HEADS], axis=2)
        appended.append(cache := cache.append(key, value))
        attended = cache.attend(query).reshape(*h.shape[:2], -1)
        h = jbs.matmul(attended, layer["out"], epilogue=lambda y, h=h: h + y, out_dtype=jnp.float32)
        h += jbs.matmul(jbs.matmul(norm(h), layer["up"], epilogue=jbs.swiglu), layer["down"])
    return h, appended
