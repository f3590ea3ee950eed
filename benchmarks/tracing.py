"""Times the tracing of unrolled Llama layers: plain, written by hand with `matmul`, and under `intercept`.

It needs no GPU, and writes tracing.json and tracing.md.
"""

import functools
import gc
import time
from typing import Any

import jax

import jax_blockscale as jbs
from benchmarks.harness import report
from benchmarks.workloads import llama_layers as llama

WAYS = ("plain", "by hand", "intercepted")
SIZES, FORMAT, M = llama.SIZES["llama-3-8b"], "nvfp4", 512


def abstract_weights() -> dict[str, llama.Weights]:
    plain = jax.eval_shape(lambda: llama.random_layer(SIZES, 0))
    return {
        "plain": plain,
        "by hand": jax.eval_shape(lambda weights: llama.packed_by_hand(weights, FORMAT), plain),
        "intercepted": llama.packed_by_tracing(llama.plain, plain, FORMAT),
    }


def seconds(way: str, weights: llama.Weights, layers: int, jits_layer: bool) -> float:
    """Returns the processor time of a first trace, which finds JAX's caches empty."""
    layer = llama.by_hand if way == "by hand" else llama.plain
    model = functools.partial(llama.through_list, jax.jit(layer) if jits_layer else layer)
    inputs = jax.eval_shape(lambda: SIZES.inputs(M))
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    jax.jit(jbs.intercept(model) if way == "intercepted" else model).trace([weights] * layers, *inputs)
    return time.process_time() - start


def measure(weights: dict[str, llama.Weights], layers: int, jits_layer: bool, rounds: int) -> dict[str, Any]:
    samples = [{way: seconds(way, weights[way], layers, jits_layer) for way in WAYS} for _ in range(rounds)]
    best = {way: round(min(sample[way] for sample in samples), 4) for way in WAYS}
    return {"jits_layer": jits_layer, "layers": layers} | best


def page(results: dict[str, Any]) -> str:
    rows = (
        [
            "yes" if cell["jits_layer"] else "no",
            str(cell["layers"]),
            *(f"{cell[way]:.3f}" for way in WAYS),
            f"{cell['intercepted'] / (cell['plain'] + cell['by hand']):.2f}",
        ]
        for cell in results["cells"]
    )
    parts = [
        "# Tracing times",
        f"jax {results['jax']}. Seconds for the first trace of unrolled layers of Llama-3-8B's shapes. Written by "
        "`python -m benchmarks.tracing`; see [the method](README.md#intercepted-layers).",
        report.table(["`jit` on the layer", "Layers", *WAYS, "intercepted / (plain + by hand)"], rows),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = report.argument_parser(__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 16, 32, 64], help="the numbers of layers")
    parser.add_argument("--rounds", type=int, default=3, help="how many traces to take the best of")
    arguments = parser.parse_args()

    weights = abstract_weights()
    cells = [measure(weights, layers, jits, arguments.rounds) for jits in (False, True) for layers in arguments.layers]
    results = {"jax": jax.__version__, "cells": cells}
    report.save(arguments.out, "tracing", results, page(results))


if __name__ == "__main__":
    main()
