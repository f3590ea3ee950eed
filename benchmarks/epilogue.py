"""Checks and times fused epilogues on Hopper, beside the plain matmul and the same work unfused.

It writes epilogue.json and epilogue.md.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks.harness import report, timing

M_VALUES = (16, 1024, 8192)
# Rounding to bfloat16 alone gives 0.0017, and to MXFP8 0.027.
MAX_RELATIVE_ERROR = {"plain": 0.01, "gelu": 0.01, "swiglu": 0.035}
TITLES = {"gelu": "Bias, GELU and a bfloat16 residual", "swiglu": "SwiGLU with MXFP8 output"}
WAYS = {"fused": "fused", "apply": "then `apply_epilogue`", "xla": "then plain JAX"}

matmul = functools.partial(jbs.matmul, implementation="sm90")


def function(work: str, bias: jax.Array, residual: jax.Array) -> Callable[[jax.Array], jax.Array]:
    return {"plain": lambda y: y, "gelu": lambda y: jax.nn.gelu(y + bias[None]) + residual, "swiglu": jbs.swiglu}[work]


def layer(work: str, way: str, x: jax.Array, w: jbs.QuantizedArray, bias: jax.Array, residual: jax.Array) -> Any:
    """Runs one `work`, in one `way`: fused, or as a plain matmul followed by `apply_epilogue` or by plain JAX."""
    epilogue, format = function(work, bias, residual), "mxfp8" if work == "swiglu" else None
    if work == "plain":
        return matmul(x, w)
    if way == "apply":
        return jbs.apply_epilogue(epilogue, matmul(x, w), out_format=format)
    if way == "xla":
        y = epilogue(matmul(x, w).astype(jnp.float32))
        return jbs.quantize(y, format) if format else y.astype(x.dtype)
    if work == "gelu":
        return matmul(x, w, bias=bias, epilogue=lambda y: jax.nn.gelu(y) + residual)
    return matmul(x, w, epilogue=epilogue, out_format=format)


class Cell:
    """A `Cell` holds the operands for one size.

    Calls share a small residual, as they do x, which is in L2 too. Each call reads its own copy of a large one.
    """

    def __init__(self, m: int, copies: list[jbs.QuantizedArray]) -> None:
        (k, n), keys = copies[0].shape, jax.random.split(jax.random.key(m), 3)
        shapes = ((m, k), (n,), (m, n))
        x, bias, residual = (jax.random.normal(*each, jnp.bfloat16) for each in zip(keys, shapes, strict=True))
        self._first = (x, copies[0], bias, residual)
        copies = copies[: timing.weight_copies(copies[0].nbytes, m)]
        self._weights: list[tuple[jbs.QuantizedArray, list[jax.Array]]]
        if m <= 64:
            self._inputs, self._weights = (x, bias, [residual]), [(w, []) for w in copies]
        else:
            self._inputs, self._weights = (x, bias, []), [(w, [jnp.copy(residual)]) for w in copies]

    def graph(self, work: str, way: str) -> timing.Graph:
        def call(inputs: Any, weight: Any) -> Any:
            return layer(work, way, inputs[0], weight[0], inputs[1], *inputs[2], *weight[1])

        # XLA is slow to compile a long chain of its own quantizer. Sixteen weights still overflow L2.
        return timing.jax_graph(call, self._inputs, self._weights[: 16 if way == "xla" else None])

    def relative_error(self, work: str, graph: timing.Graph) -> float:
        graph.seconds(1)
        return float(_relative_error(work, graph.first_output(), *self._first))


@functools.partial(jax.jit, static_argnums=0)
def _relative_error(work: str, output: Any, x: jax.Array, w: Any, bias: jax.Array, residual: jax.Array) -> jax.Array:
    expected = function(work, bias, residual)(jbs.matmul(x, w, out_dtype=jnp.float32, implementation="reference"))
    output = jbs.dequantize(output, jnp.float32) if isinstance(output, jbs.QuantizedArray) else output
    return jnp.linalg.norm(output - expected) / jnp.linalg.norm(expected)


def weights(format: str, n: int, k: int) -> list[jbs.QuantizedArray]:
    weight = timing.random_weight(format, n, k)
    return [jax.tree.map(jnp.copy, weight) for _ in range(timing.weight_copies(weight.nbytes))]


def measure_shape(format: str, n: int, k: int) -> list[dict[str, Any]]:
    names = [("plain", "fused"), *((work, way) for work in TITLES for way in WAYS)]
    copies, rows = weights(format, n, k), []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        cells = list(pool.map(functools.partial(Cell, copies=copies), M_VALUES))
        jobs = [{name: pool.submit(cell.graph, *name) for name in names} for cell in cells]
    for m, cell, cell_jobs in zip(M_VALUES, cells, jobs, strict=True):
        graphs = {name: job.result() for name, job in cell_jobs.items()}
        for (work, way), graph in graphs.items():
            if not (error := cell.relative_error(work, graph)) < MAX_RELATIVE_ERROR[work]:
                raise SystemExit(f"wrong result at M={m}, N={n}, K={k}: {work}, {way}, has an error of {error}")
        # The unfused ones draw less power, which would lend higher clocks to whatever follows them.
        times = timing.microseconds({name: graphs[name] for name in names if name[1] == "fused"}, rounds=12)
        times |= timing.microseconds({name: graphs[name] for name in names if name[1] != "fused"}, rounds=4)
        rows.append({"format": format, "m": m, "n": n, "k": k} | {" ".join(x): round(us, 2) for x, us in times.items()})
        print(rows[-1], flush=True)
    return rows


def page(results: dict[str, Any]) -> str:
    parts = [
        "# Epilogue timings",
        f"{results['gpu']}, jax {results['jax']}. Microseconds per call in a graph, and the cost over the plain "
        "matmul. Written by `python -m benchmarks.epilogue`; see [the method](README.md#epilogues).",
    ]
    for work, title in TITLES.items():
        rows = []
        for cell in results["cells"]:
            plain, times = cell["plain fused"], [cell[f"{work} {way}"] for way in WAYS]
            costs = [f"{us:.1f} ({us / plain - 1:+.1%})" for us in times]
            rows.append([*(str(cell[key]) for key in ("format", "n", "k", "m")), f"{plain:.1f}", *costs])
        parts += [f"## {title}", report.table(["Weight", "N", "K", "M", "plain", *WAYS.values()], rows)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = report.argument_parser(__doc__)
    parser.add_argument("--formats", nargs="+", default=["mxfp4", "nvfp4"], help="the weight's formats")
    arguments = parser.parse_args()
    if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        raise SystemExit("this benchmark needs a Hopper GPU")

    sizes = [(format, n, k) for format in arguments.formats for n, k in timing.STANDARD_SHAPES]
    cells = [cell for size in sizes for cell in measure_shape(*size)]
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "cells": cells}
    report.save(arguments.out, "epilogue", results, page(results))


if __name__ == "__main__":
    main()
