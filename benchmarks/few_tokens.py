"""Times what `overlap` gains on a chain of dependent products, and plain weights against XLA's product.

It writes few_tokens.json and few_tokens.md.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import coarse_normal

ROWS = (1, 16)
SIZE, COPIES, PASSES = 8192, 16, 6
PLAIN_SHAPES = ((4096, 1024), (2880, 5120), (4096, 14336), (14336, 4096))  # (K, N)
PLAIN_PRODUCTS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "ours": functools.partial(jbs.matmul, implementation="sm90"),
    "XLA": jnp.matmul,
    "ours transposed": lambda x, w: jbs.matmul(x, w.T, implementation="sm90"),
    "XLA transposed": lambda x, w: x @ w.T,
}


def chain(x: jax.Array, weights: Sequence[jbs.QuantizedArray]) -> jax.Array:
    return functools.reduce(jbs.matmul, [*weights] * PASSES, x)


def chain_graph(function: Callable[..., jax.Array], x: jax.Array, weights: Sequence[Any]) -> timing.Graph:
    return timing.program_graph(jax.jit(function).lower(x, weights).compile(), COPIES * PASSES, x, weights)


def chain_cell(m: int) -> dict[str, Any]:
    weights = [timing.random_weight("mxfp4", SIZE, SIZE) for _ in range(COPIES)]
    functions = {"apart": chain, "overlapped": jbs.overlap(chain)}
    graphs = {name: chain_graph(function, coarse_normal(0, (m, SIZE)), weights) for name, function in functions.items()}
    times = timing.microseconds(graphs)
    apart, overlapped = (np.asarray(graph.first_output(), np.float32) for graph in graphs.values())
    np.testing.assert_array_equal(overlapped, apart)
    return {"m": m, **times}


def plain_cells(k: int, n: int) -> list[dict[str, Any]]:
    weight = coarse_normal(1, (k, n)) * k**-0.5
    copies = {
        is_transposed: [jnp.copy(weight.T if is_transposed else weight) for _ in range(timing.weight_copies(2 * k * n))]
        for is_transposed in (False, True)
    }

    def cell(m: int) -> dict[str, Any]:
        x = coarse_normal(0, (m, k))
        graphs = {
            name: timing.jax_graph(product, x, copies["transposed" in name]) for name, product in PLAIN_PRODUCTS.items()
        }
        times = timing.microseconds(graphs, rounds=3, burst_seconds=0.04)
        expected = jnp.matmul(x, weight, preferred_element_type=jnp.float32)
        for graph in graphs.values():
            np.testing.assert_allclose(np.asarray(graph.first_output(), np.float32), expected, atol=0.05)
        return {"m": m, "k": k, "n": n, **times}

    return [cell(m) for m in ROWS]


def page(results: dict[str, Any]) -> str:
    def speed_up(ours: float, peer: float) -> str:
        return f"**{peer / ours:.2f}** ({ours:.1f}; {peer:.1f})"

    chains = ([str(cell["m"]), speed_up(cell["overlapped"], cell["apart"])] for cell in results["chain"])
    plain = (
        ["{m} x {k} x {n}".format(**cell), *(speed_up(cell[f"ours{w}"], cell[f"XLA{w}"]) for w in ("", " transposed"))]
        for cell in results["plain"]
    )
    return f"""\
# Few tokens

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.few_tokens`; see
[the method](README.md#method). Each cell has the speed-up, and in brackets the microseconds of a product on both sides.

## Dependent products

Each of {COPIES * PASSES} MXFP4 products of {SIZE} x {SIZE} takes the result of the one before it.

{report.table(["M", "with `overlap`, over without"], chains)}

## Bfloat16 weights, over XLA

{report.table(["M x K x N", "`[K, N]`", "`[N, K]`, transposed"], plain)}
"""


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = {
        "gpu": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "chain": [chain_cell(m) for m in ROWS],
        "plain": [cell for shape in PLAIN_SHAPES for cell in plain_cells(*shape)],
    }
    report.save(out, "few_tokens", results, page(results))


if __name__ == "__main__":
    main()
