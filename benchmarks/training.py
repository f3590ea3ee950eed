"""Times a layer's forward, dgrad and wgrad matmuls under each recipe, against bfloat16 in XLA.

All quantizing is included. It writes training.json and training.md.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import coarse_normal

RECIPES = ("fp8", "mxfp8", "nvfp4", "mxfp4")
SIZE = 8192
RAGGED = (32768, 16, 2048, 4096)  # M, experts, K and N


Layer = Callable[[jax.Array, jax.Array], jax.Array]


def passes(layer: Layer, x: jax.Array, w: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
    y, pull_back = jax.vjp(layer, x, w)
    return (y, *pull_back(cotangent))


def batched(x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiplies equal groups of rows by their experts. It is the baseline for `ragged_dot`."""
    return (x.reshape(len(w), -1, x.shape[1]) @ w).reshape(len(x), -1)


def graph(layer: Layer, arrays: list[jax.Array]) -> timing.Graph:
    """Returns a graph of one call, which writes all three results.

    One is enough, since it takes milliseconds and its operands are many times the size of L2.
    """
    step = jax.jit(functools.partial(passes, layer))
    results = step(*arrays)

    def launch() -> None:
        nonlocal results
        results = step(*arrays)

    return timing.Graph(1, launch, lambda: jax.block_until_ready(results), lambda: results)


@jax.jit
def relative_error(got: tuple[jax.Array, ...], exact: tuple[jax.Array, ...]) -> jax.Array:
    pairs = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in zip(got, exact, strict=True)]
    return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs]).max()


def measure(baseline: Layer, exact: Layer, ours: dict[str, Layer], m: int, w_shape: tuple[int, ...]) -> dict[str, Any]:
    shapes = [(m, w_shape[-2]), w_shape, (m, w_shape[-1])]
    arrays = [coarse_normal(seed, shape) for seed, shape in enumerate(shapes)]
    graphs = {name: graph(layer, arrays) for name, layer in {"bf16": baseline, **ours}.items()}
    expected = graph(exact, arrays).first_output()
    errors = {name: float(relative_error(graphs[name].first_output(), expected)) for name in ours}
    return {"us": timing.microseconds(graphs, warms_up=True), "errors": errors}


def dense() -> dict[str, Any]:
    ours: dict[str, Layer] = {
        name: functools.partial(jbs.matmul, recipe=name, key=jax.random.key(0)) for name in RECIPES
    }
    return measure(jnp.matmul, jnp.matmul, ours, SIZE, (SIZE, SIZE))


def ragged() -> dict[str, Any]:
    """Measures `ragged_dot`.

    `lax.ragged_dot` multiplies every row by every expert, so the baseline is a batched matmul on equal groups.
    """
    m, experts, *_ = RAGGED
    sizes = jnp.bincount(jax.random.randint(jax.random.key(0), (m,), 0, experts), length=experts)
    ours: dict[str, Layer] = {
        name: functools.partial(jbs.ragged_dot, group_sizes=sizes, recipe=name) for name in RECIPES[:2]
    }
    return measure(batched, functools.partial(jax.lax.ragged_dot, group_sizes=sizes), ours, m, RAGGED[1:])


def page(results: dict[str, Any]) -> str:
    def table(run: dict[str, Any]) -> str:
        errors = {name: f"{error:.3f}" for name, error in run["errors"].items()}
        rows = (
            [name, f"{us:.0f}", f"{run['us']['bf16'] / us:.2f}", errors.get(name, "")] for name, us in run["us"].items()
        )
        return report.table(("recipe", "microseconds", "speed-up", "relative error"), rows)

    parts = [
        "# Training",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.training`; see "
        "[the method](README.md#method). Each time is that of a matmul and both its gradients, from bfloat16 "
        "operands. The error is the largest of the three results', in the Frobenius norm, on normal random values.",
        f"## `matmul`, {SIZE} x {SIZE} x {SIZE}, against `jnp.matmul`",
        table(results["dense"]),
        "## `ragged_dot`, {} rows over {} experts of {} x {}, against a batched `jnp.matmul` on equal groups".format(
            *RAGGED
        ),
        table(results["ragged"]),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "dense": dense(), "ragged": ragged()}
    report.save(out, "training", results, page(results))


if __name__ == "__main__":
    main()
