"""Checks and times the Hopper matmul beside Humming, cuBLAS and lax.scaled_dot.

Writes matmul.json, and from it the table matmul.md and the plot matmul.png.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks import contenders, report, timing

CONTENDERS: dict[str, Callable[[jax.Array], contenders.Contender]] = {
    "ours mxfp4": functools.partial(contenders.Ours, format="mxfp4"),
    "humming mxfp4": functools.partial(contenders.Humming, format="mxfp4"),
    "ours nvfp4": functools.partial(contenders.Ours, format="nvfp4"),
    "humming nvfp4": functools.partial(contenders.Humming, format="nvfp4"),
    "cublas bf16": contenders.Cublas,
    "scaled_dot mxfp4": contenders.ScaledDot,
}
# Rounding the output to bfloat16 alone gives 0.0017.
MAX_RELATIVE_ERROR = 0.01


def relative_error(graph: timing.Graph, x: jax.Array, contender: contenders.Contender) -> float:
    graph.seconds(1)
    expected = torch.from_dlpack(x).float() @ contender.values.float().T
    output = torch.from_dlpack(graph.first_output()).float()
    return float((output - expected).norm() / expected.norm())


def measure_shape(n: int, k: int, names: list[str]) -> list[tuple[dict[str, Any], timing.Graph]]:
    weight = jax.random.normal(jax.random.key(0), (n, k), jnp.bfloat16) * k**-0.5
    activations = [jax.random.normal(jax.random.key(m), (m, k), jnp.bfloat16) for m in timing.STANDARD_TOKENS]
    field = {name: CONTENDERS[name](weight) for name in names}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for job in [pool.submit(contender.compile, x) for contender in field.values() for x in activations]:
            job.result()

    cells = []
    for x in activations:
        graphs = {name: contender.graph(x) for name, contender in field.items()}
        errors = {name: relative_error(graphs[name], x, field[name]) for name in names}
        if wrong := {name: error for name, error in errors.items() if not error < MAX_RELATIVE_ERROR}:
            raise SystemExit(f"wrong results at M={len(x)}, N={n}, K={k}: {wrong}")
        times = timing.microseconds(graphs)
        print(f"N={n} K={k} M={len(x)}:", ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)
        for name in names:
            cell = {"contender": name, "m": len(x), "n": n, "k": k, "us": round(times[name], 2)}
            cells.append((cell | {"error": round(errors[name], 5)}, graphs[name]))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/benchmarks"), help="folder to write to")
    parser.add_argument("--no-scaled-dot", action="store_true", help="skip lax.scaled_dot, which is slow to compile")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("this benchmark needs a Hopper GPU")

    names = [name for name in CONTENDERS if not (arguments.no_scaled_dot and name.startswith("scaled_dot"))]
    measured = [pair for n, k in timing.STANDARD_SHAPES for pair in measure_shape(n, k, names)]
    run = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch", "humming-kernels")},
        "cells": [cell | {"kernel_us": round(timing.kernel_microseconds(graph), 2)} for cell, graph in measured],
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "matmul.json").write_text(json.dumps(run) + "\n")
    print(report.write(run, arguments.out))


if __name__ == "__main__":
    main()
