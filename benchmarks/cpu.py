"""Checks and times the CPU's matmul beside XLA's unquantized one and ggml's, with cold caches. Run `make ggml` first.

It rewrites the entry of cpu.json and the section of cpu.md for this CPU's ISA level, and keeps the others.
"""

import functools
import itertools
import json
import os
import pathlib
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.baselines import ggml
from benchmarks.harness import report, timing
from jax_blockscale.backends import native

SIZE, M_VALUES = 8192, (1, 16, 512)
LARGE_M = 100
CYCLED_BYTES = 1e9  # several times the largest last-level cache
FOUR_BITS = ("mxfp4", "nvfp4", "int4_g32", "uint4_g128")
OURS = (
    *(("mxint8", format) for format in FOUR_BITS),
    *((None, format) for format in (*FOUR_BITS, "mxfp8", "int8_g32")),
)
# XLA's reductions differ in speed, and the fastest counts.
READS = (jnp.sum, lambda w: w @ jnp.ones(SIZE), lambda w: jax.lax.bitcast_convert_type(w, jnp.int32).max(axis=1))


def copies(array: Any) -> list[Any]:
    return [jax.tree.map(jnp.copy, array) for _ in range(int(-(-CYCLED_BYTES // array.nbytes)))]


def graph(matmul: Callable[..., jax.Array], x: jax.Array, weights: Sequence[Any]) -> timing.Graph:
    """Chains layers in one `jit`, each fed by the one before. With a large M, each launch is one layer, in rotation."""
    chains = [[weight] for weight in weights] if len(x) >= LARGE_M else [weights]
    chain = jax.jit(functools.partial(functools.reduce, matmul)).lower(chains[0], x).compile()
    cycle = itertools.cycle(chains)

    def launch() -> None:
        chain(next(cycle), x).block_until_ready()

    return timing.Graph(len(chains[0]), launch, lambda: None, lambda: matmul(x, weights[0]))


def reading(reduce: Callable[[jax.Array], jax.Array], weights: Sequence[jax.Array]) -> timing.Graph:
    """Returns a graph that only reads the weights, to measure the memory's bandwidth."""
    return graph(lambda total, w: total + reduce(w).max(), jnp.zeros(1), weights)


def check(name: str, result: jax.Array, x: Any, w: jbs.QuantizedArray) -> None:
    """Exits unless the last columns of `result` agree with float64."""
    x = np.asarray(jbs.dequantize(x, jnp.float32) if isinstance(x, jbs.QuantizedArray) else x, np.float64)
    columns = np.asarray(jbs.dequantize(w[:, -100:], jnp.float32), np.float64)
    exact = x @ columns
    bound = 2**-13 * np.abs(x) @ np.abs(columns) + 2**-8 * np.abs(exact)
    if not (np.abs(np.asarray(result[:, -100:], np.float64) - exact) <= bound).all():
        raise SystemExit(f"{name} is wrong")


def ggml_name(format: str) -> str:
    return f"ggml {ggml.TYPES[format].name}"


def measure(library: ggml.Ggml) -> dict[str, Any]:
    weight = jnp.asarray(np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)) * SIZE**-0.5
    plain = {"float32": copies(weight), "bfloat16": copies(weight.astype(jnp.bfloat16))}
    # Quantizing float16 gives an integer format float16 scales, as GGUF has.
    formats, halves = dict.fromkeys(format for _, format in OURS), weight.astype(jnp.float16)
    packed = {format: copies(jbs.prepare(jbs.quantize(halves, format)).T) for format in formats}
    theirs = {format: ggml.Layers(library, packed[format][0], len(packed[format])) for format in ggml.TYPES}
    readers = {f"read {index}": reading(reduce, plain["float32"]) for index, reduce in enumerate(READS)}
    cells, bandwidth = [], 0.0
    for m in M_VALUES:
        x = (weight[:m] * SIZE**0.5).astype(jnp.bfloat16)
        graphs = {f"XLA {dtype}": graph(jnp.matmul, x.astype(dtype), each) for dtype, each in plain.items()}
        sizes = {f"XLA {dtype}": each[0].nbytes for dtype, each in plain.items()}
        for input_format, format in OURS:
            name, weights = f"{input_format or 'bfloat16'} x {format}", packed[format]
            graphs[name] = graph(functools.partial(jbs.matmul, input_format=input_format), x, weights)
            check(name, graphs[name].first_output(), jbs.quantize(x, input_format) if input_format else x, weights[0])
            sizes[name] = weights[0].nbytes
        for format, layers in theirs.items():
            name, rounded = ggml_name(format), ggml.rounded_activations(np.asarray(x))
            graphs[name], sizes[name] = layers.graph(rounded, is_chain=m < LARGE_M), layers.nbytes
            check(name, graphs[name].first_output(), rounded, packed[format][0])
        times = timing.microseconds(graphs | (readers if m == 1 else {}), rounds=5, warms_up=m == 1)
        bandwidth = bandwidth or weight.nbytes / min(times[name] for name in readers) * 1e6
        cells += [{"contender": name, "m": m, "us": times[name], "bytes": sizes[name]} for name in graphs]
    return {
        "cpu": cpu_name(),
        "level": native.cpu_isa(),
        "jax": jax.__version__,
        "ggml": {"version": library.version, "buffers": sorted({layers.buffer_name for layers in theirs.values()})},
        "bandwidth": bandwidth,
        "cells": cells,
    }


def cpu_name() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {len(os.sched_getaffinity(0))} cores"


def section(results: dict[str, Any]) -> str:
    cells = {(cell["contender"], cell["m"]): cell for cell in results["cells"]}

    def row(name: str) -> list[str]:
        baselines = (min(cells[f"XLA {dtype}", m]["us"] for dtype in ("float32", "bfloat16")) for m in M_VALUES)
        times = [cells[name, m]["us"] for m in M_VALUES]
        fraction = cells[name, 1]["bytes"] / times[0] * 1e6 / results["bandwidth"]
        return [
            name,
            f"{fraction:.0%}",
            *(f"**{baseline / us:.2f}** ({us / 1e3:.2f})" for baseline, us in zip(baselines, times, strict=True)),
        ]

    head = ["activations x weights", "bandwidth at M = 1", *(f"M = {m}" for m in M_VALUES)]
    return f"""\
## Level {results["level"]}

{results["cpu"]}, jax {results["jax"]}. XLA reads at {results["bandwidth"] / 1e9:.1f} GB/s.

{report.table(head, map(row, dict.fromkeys(name for name, _ in cells)))}
{against_ggml(results["ggml"], cells) if "ggml" in results else ""}"""


def against_ggml(library: dict[str, Any], cells: dict[tuple[str, int], Any]) -> str:
    def row(format: str) -> list[str]:
        ours, theirs = f"mxint8 x {format}", ggml_name(format)
        return [
            f"{ours} over {theirs}",
            *(f"**{cells[theirs, m]['us'] / cells[ours, m]['us']:.2f}**" for m in M_VALUES),
        ]

    return f"""
Speed-up over ggml {library["version"]}, whose weights are in its `{"` and `".join(library["buffers"])}` buffers:

{report.table(["same codes and scales", *(f"M = {m}" for m in M_VALUES)], map(row, ggml.TYPES))}
"""


def page(by_isa: dict[str, Any]) -> str:
    introduction = f"""\
# Matmul on a CPU

`python -m benchmarks.cpu` writes the section for its machine's level; see [the method](README.md#cpus).

N = K = {SIZE}. Speed-up over the faster of XLA's two matmuls, and in brackets milliseconds. Bandwidth is the weight's
bytes over the time, as a share of the rate of XLA's fastest reduction in the same run.
"""
    return "\n".join([introduction, *map(section, by_isa.values())])


def main() -> None:
    parser = report.argument_parser(__doc__)
    parser.add_argument(
        "--ggml", type=pathlib.Path, default=ggml.DEFAULT_BUILD, help="the folder that ggml was built in"
    )
    options = parser.parse_args()
    out, library = options.out, ggml.Ggml(options.ggml)
    saved = report.results_path(out, "cpu")
    by_isa = json.loads(saved.read_text()) if saved.exists() else {}
    with jax.default_device(jax.devices("cpu")[0]):
        by_isa[native.cpu_isa()] = measure(library)
    report.save(out, "cpu", by_isa, page(by_isa))


if __name__ == "__main__":
    main()
