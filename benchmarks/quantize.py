"""Checks and times quantize on 8192 x 8192 bfloat16, as a share of the card's read bandwidth.

It writes quantize.json and quantize.md.
"""

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import coarse_normal
from jax_blockscale.formats import SPECS

SIZE, COPIES = 8192, 8


def read_graphs(array: jax.Array) -> dict[str, timing.Graph]:
    """Returns graphs of reductions, which only read and so measure the bandwidth."""
    return {
        "xla": timing.jax_graph(lambda _, x: x.max().reshape(1, 1), (), [array, array + 1]),
        "torch": timing.torch_graph(lambda _, x: x.sum(), (), [torch.from_dlpack(array)] * 2),
    }


def quantize_graph(format: jbs.Format, axis: int, inputs: list[jax.Array]) -> timing.Graph:
    quantize = functools.partial(jbs.quantize, format=format, axis=axis)
    graph = timing.jax_graph(lambda _, x: quantize(x, implementation="sm90"), (), inputs)
    graph.seconds(1)
    expected = quantize(inputs[0], implementation="reference")
    if not jax.tree.all(jax.tree.map(jnp.array_equal, graph.first_output(), expected)):
        raise SystemExit(f"wrong bytes for {format} along axis {axis}")
    return graph


def page(results: dict[str, Any]) -> str:
    bytes_per_us, rows = results["bytes_per_us"], dict[str, list[str]]()
    for cell in results["cells"]:
        figures = f"{cell['us']:.1f} ({cell['bytes'] / cell['us'] / bytes_per_us:.0%})"
        rows.setdefault(cell["format"], [cell["format"]]).append(figures)
    return f"""\
# Quantizing 8192 x 8192 bfloat16

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.quantize`. Microseconds per call
in a graph, and in brackets the bytes of input and result over that time, as a share of the
{bytes_per_us / 1e6:.2f} TB/s at which the faster of XLA and PyTorch reads 2 GiB.

{report.table(["format", "axis=1", "axis=0"], rows.values())}
"""


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    inputs = [coarse_normal(seed, (SIZE, SIZE)) for seed in range(COPIES)]
    cases = [(format, axis) for format, spec in SPECS.items() if not spec.is_integer for axis in (1, 0)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        graphs = dict(zip(cases, pool.map(lambda case: quantize_graph(case[0], case[1], inputs), cases), strict=True))
    large = jax.random.uniform(jax.random.key(0), (1 << 29,))
    readers = read_graphs(large)
    times = timing.microseconds({**graphs, **readers}, rounds=3)
    bytes_per_us = large.nbytes / min(times[name] for name in readers)

    cells = [
        {
            "format": format,
            "axis": axis,
            "us": times[format, axis],
            "bytes": inputs[0].nbytes + graph.first_output().nbytes,
        }
        for (format, axis), graph in graphs.items()
    ]
    results = {
        "gpu": torch.cuda.get_device_name(),
        "jax": jax.__version__,
        "bytes_per_us": bytes_per_us,
        "cells": cells,
    }
    report.save(out, "quantize", results, page(results))


if __name__ == "__main__":
    main()
