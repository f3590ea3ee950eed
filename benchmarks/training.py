"""A layer's forward and backward passes under each recipe, all quantizing included, against bfloat16 in XLA."""

import argparse
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks import report, timing

RECIPES = ("fp8", "mxfp8", "nvfp4", "mxfp4")
SIZE = 8192
# Tokens, experts, K and N.
RAGGED = (32768, 16, 2048, 4096)


def passes(layer: Callable[..., jax.Array], inputs: tuple[jax.Array, jax.Array], w: jax.Array) -> Any:
    x, cotangent = inputs
    y, pull_back = jax.vjp(layer, x, w)
    return (y, *pull_back(cotangent))


def measure(layers: dict[str, Any], tokens: int, w_shape: tuple[int, ...]) -> dict[str, dict[str, float]]:
    """Microseconds, and the largest relative error among the three results."""
    shapes = [(tokens, w_shape[-2]), (tokens, w_shape[-1]), w_shape, w_shape]
    x, cotangent, *weights = (
        jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)
    )
    graphs = {
        name: timing.jax_graph(functools.partial(passes, f), (x, cotangent), weights) for name, f in layers.items()
    }
    times = timing.microseconds(graphs, settles=True)

    @jax.jit
    def error(got: Any, expected: Any) -> jax.Array:
        pairs = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in zip(got, expected, strict=True)]
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()

    exact = graphs["bf16"].first_output()
    return {
        name: {"us": times[name], "error": float(error(graph.first_output(), exact))} for name, graph in graphs.items()
    }


def dense() -> dict[str, dict[str, float]]:
    layers = {name: functools.partial(jbs.matmul, recipe=name, key=jax.random.key(0)) for name in RECIPES}
    return measure({"bf16": jnp.matmul, **layers}, SIZE, (SIZE, SIZE))


def ragged() -> dict[str, dict[str, float]]:
    tokens, experts, *matrix = RAGGED
    sizes = jnp.bincount(jax.random.randint(jax.random.key(0), (tokens,), 0, experts), length=experts)
    layers = {name: functools.partial(jbs.ragged_dot, group_sizes=sizes, recipe=name) for name in RECIPES[:2]}
    return measure(
        {"bf16": functools.partial(jax.lax.ragged_dot, group_sizes=sizes), **layers}, tokens, (experts, *matrix)
    )


def page(results: dict[str, Any]) -> str:
    def table(cells: dict[str, dict[str, float]]) -> str:
        rows = (
            [name, f"{cell['us']:.0f}", f"{cells['bf16']['us'] / cell['us']:.2f}", f"{cell['error']:.3f}"]
            for name, cell in cells.items()
        )
        return report.table(("recipe", "microseconds", "speed-up", "relative error"), rows)

    parts = [
        "# Training",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.training`; see "
        "[the method](../performance.md#method). Each time is that of a product and both its gradients, from bfloat16 "
        "operands. The error is the largest of the three results', in the Frobenius norm, on normal random values.",
        f"## `matmul`, {SIZE} x {SIZE} x {SIZE}, against `jnp.matmul`",
        table(results["dense"]),
        "## `ragged_dot`, {} rows over {} experts of {} x {}, against `lax.ragged_dot`".format(*RAGGED),
        table(results["ragged"]),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/benchmarks"))
    folder = parser.parse_args().out
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "dense": dense(), "ragged": ragged()}
    print(report.save(folder, "training", results, page(results)))


if __name__ == "__main__":
    main()
