"""Times a matmul roughly, beside XLA's. The careful timings are in the repository's benchmarks/."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs

SIZE = 4096
_PAIRS = ((None, "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"))
CASES = {
    f"time {x_format or 'bfloat16'} x {format}, {phase}": (x_format, format, phase == "prefill")
    for x_format, format in _PAIRS
    for phase in ("decode", "prefill")
}


def run(name: str, implementation: str) -> str:
    x_format, format, is_prefill = CASES[name]
    # Decoding goes through enough weights that none of them stays in a cache.
    m, layers = ((256, 1) if implementation == "cpu" else (SIZE, 4)) if is_prefill else (1, 16)
    x = jax.random.normal(jax.random.key(0), (m, SIZE), jnp.bfloat16)
    w = jax.random.normal(jax.random.key(1), (SIZE, SIZE), jnp.bfloat16) * SIZE**-0.5
    prepared = jbs.prepare(jbs.quantize(w, format, axis=0), input_format=x_format, target=implementation)
    ours = _seconds(partial(jbs.matmul, input_format=x_format, implementation=implementation), x, prepared, layers)
    dtype = jnp.float32 if implementation == "cpu" else jnp.bfloat16  # whichever XLA is faster in
    xla = _seconds(jnp.matmul, x.astype(dtype), w.astype(dtype), layers)
    return f"M = {m}: {ours * 1e6:.1f} us, {xla / ours:.2f} times as fast as XLA's {jnp.dtype(dtype).name}"


def _seconds(matmul: Callable[..., Any], x: jax.Array, w: Any, layers: int) -> float:
    """Returns the median time of one matmul in a chain of `layers`. The chain's one dispatch is included."""

    @jax.jit
    def chain(x: jax.Array, weights: Sequence[Any]) -> jax.Array:
        for w in weights:
            x = matmul(x, w)
        return x

    weights, times = [jax.tree.map(jnp.copy, w) for _ in range(layers)], []
    for _ in range(7):
        start = time.perf_counter()
        chain(x, weights).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / layers
