"""Checks and times matmul contenders at the standard shapes."""

import concurrent.futures
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch

from benchmarks.baselines.matmul import Contender
from benchmarks.harness import timing
from benchmarks.workloads.random_arrays import coarse_normal

# Rounding the output to bfloat16 alone gives 0.0017.
MAX_RELATIVE_ERROR = 0.01
_POWER_LIMITED_M = 1024  # from this M on, the card runs at its power limit


class Entry(NamedTuple):
    """An `Entry` has a function that makes a contender from an `[N, K]` weight, and the values of M to run it at."""

    make: Callable[[jax.Array], Contender]
    m_values: Sequence[int] = timing.STANDARD_M_VALUES


def run(entries: Mapping[str, Entry], warms_up: bool = False) -> dict[str, Any]:
    """Returns every contender's times and errors.

    With `warms_up`, large matmuls wait for the clock to follow their load, which close comparisons need.
    """
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("this benchmark needs a Hopper GPU")
    measured = [pair for n, k in timing.STANDARD_SHAPES for pair in _measure_shape(n, k, entries, warms_up)]
    return {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch", "humming-kernels")},
        "cells": [cell | {"kernel_us": round(timing.kernel_microseconds(graph), 2)} for cell, graph in measured],
    }


def _measure_shape(
    n: int, k: int, entries: Mapping[str, Entry], warms_up: bool
) -> Iterator[tuple[dict[str, Any], timing.Graph]]:
    weight = coarse_normal(0, (n, k)) * k**-0.5
    m_values = sorted({m for entry in entries.values() for m in entry.m_values})
    activations = {m: coarse_normal(m, (m, k)) for m in m_values}
    contenders = {name: entry.make(weight) for name, entry in entries.items()}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for job in [
            pool.submit(contenders[name].compile, activations[m]) for name in contenders for m in entries[name].m_values
        ]:
            job.result()

    for m, x in activations.items():
        graphs = {name: contender.graph(x) for name, contender in contenders.items() if m in entries[name].m_values}
        errors = {name: _relative_error(graph, contenders[name].expected(x)) for name, graph in graphs.items()}
        if wrong := {name: error for name, error in errors.items() if not error < MAX_RELATIVE_ERROR}:
            raise SystemExit(f"wrong results at M={m}, N={n}, K={k}: {wrong}")
        times = (
            timing.microseconds(graphs, 4, 0.15, warms_up=True)
            if warms_up and m >= _POWER_LIMITED_M
            else timing.microseconds(graphs)
        )
        print(f"N={n} K={k} M={m}:", ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)
        for name, graph in graphs.items():
            cell = {"contender": name, "m": m, "n": n, "k": k}
            yield cell | {"us": round(times[name], 2), "error": round(errors[name], 5)}, graph


def _relative_error(graph: timing.Graph, expected: torch.Tensor) -> float:
    torch.cuda.synchronize()  # JAX may reuse the memory that `expected` is still reading
    graph.seconds(1)
    return float((torch.from_dlpack(graph.first_output()).float() - expected).norm() / expected.norm())
