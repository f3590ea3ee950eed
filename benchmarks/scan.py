"""Times one decode step through many layers: as a list, and as a stack under `lax.scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.harness import timing
from benchmarks.workloads.random_arrays import coarse_normal

LAYERS, SIZE = 32, 8192


def through_list(x: jax.Array, layers: list[jbs.QuantizedArray]) -> jax.Array:
    return functools.reduce(jbs.matmul, layers, x)


def through_stack(x: jax.Array, stack: jbs.QuantizedArray, unroll: bool = False) -> jax.Array:
    return jax.lax.scan(lambda x, w: (jbs.matmul(x, w), None), x, stack, unroll=unroll)[0]


def graph(model: Callable[..., jax.Array], x: jax.Array, weights: Any) -> tuple[timing.Graph, int]:
    """Returns a model's graph, and the bytes of its temporaries."""
    compiled = jax.jit(model).lower(x, weights).compile()
    temporary = compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    return timing.program_graph(compiled, LAYERS, x, weights), temporary


def main() -> None:
    x = coarse_normal(0, (1, SIZE))
    weight = coarse_normal(1, (SIZE, SIZE)) * SIZE**-0.5
    layer = jbs.prepare(jbs.quantize(weight, "mxfp4")).T
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf] * LAYERS), layer)
    ways = {
        "list": graph(through_list, x, list(stack)),
        "scan": graph(through_stack, x, stack),
        "scan, unrolled": graph(functools.partial(through_stack, unroll=True), x, stack),
    }
    times = timing.microseconds({name: timed for name, (timed, _) in ways.items()}, rounds=3)
    print(f"{jax.devices()[0].device_kind}: {LAYERS} MXFP4 layers of {SIZE} x {SIZE}, M = 1")
    for name, (timed, temporary) in ways.items():
        if not (timed.first_output() == ways["list"][0].first_output()).all():
            raise SystemExit(f"{name} gave another result")
        print(f"{name}: {times[name]:.1f} us a layer, {temporary / 1e6:.1f} MB of temporaries")


if __name__ == "__main__":
    main()
