"""Checks and times ragged_dot beside Humming's grouped GEMM, and gpt-oss's expert layer. Writes moe.json and moe.md."""

import concurrent.futures
import functools
import importlib.metadata
import itertools
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import torch

from benchmarks.baselines.moe import HIDDEN_SIZE, TOP_K, Humming, Layer, Ours, plain_moe, routings
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import coarse_normal

EXPERTS, TOKENS, ROUTINGS = (32, 128), (1, 16, 64, 256, 1024, 8192), ("uniform", "skewed")
MODES = {"bf16": None, "fp8": "fp8_1x128"}
# Humming is often much faster with its weight padded, so both ways run.
PADDINGS: dict[str, dict[str, int]] = {
    "humming": {},
    "humming padded": {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128},
}
# Errors are measured against bfloat16 matmuls of the same weight values. FP8 activations alone give 0.027 a matmul.
MAX_RELATIVE_ERRORS = {"bf16": 0.01, "fp8": 0.06}


def measure(experts: int, pool: concurrent.futures.Executor) -> Iterator[tuple[dict[str, Any], timing.Graph | None]]:
    """Yields each cell of results, with its graph if its kernels are to be timed too."""
    layer = Layer.random(experts)
    ours = {mode: Ours(layer, format) for mode, format in MODES.items()}
    baselines = {(mode, name): Humming(layer, MODES[mode], **PADDINGS[name]) for mode in MODES for name in PADDINGS}

    def graphs(tokens: int, routing: str, mode: str) -> dict[str, timing.Graph]:
        drawn, own = routings(experts, tokens, routing == "skewed"), ours[mode]
        return {
            "ragged_dot": own.graph(own.ragged_dot, _activations(tokens * TOP_K), drawn),
            "both matmuls": own.graph(own.both_matmuls, _activations(tokens * TOP_K), drawn),
            "moe": own.graph(own.moe, _activations(tokens), drawn),
        }

    def plain(tokens: int, routing: str) -> timing.Graph:
        drawn = routings(experts, tokens, routing == "skewed")[:2]
        return timing.jax_graph(plain_moe, _activations(tokens), [(layer, each) for each in drawn])

    cases = [(tokens, routing) for routing in ROUTINGS for tokens in TOKENS[::-1]]
    plains = {case: pool.submit(plain, *case) for case in cases}
    jobs = {(*case, mode): pool.submit(graphs, *case, mode) for case in cases for mode in MODES}
    compiling: list[Any] = [
        pool.submit(baseline.compile, tokens * TOP_K) for baseline in baselines.values() for tokens in TOKENS
    ]
    for job in [*compiling, *plains.values(), *jobs.values()]:
        job.result()

    for tokens, routing in sorted(cases):
        rows, drawn = _activations(tokens * TOP_K), routings(experts, tokens, routing == "skewed")
        cell, whole = {"experts": experts, "tokens": tokens, "routing": routing}, plains[tokens, routing].result()
        calls = max(1, round(0.02 / whole.seconds(1)))
        us = 1e6 * whole.seconds(calls)
        yield cell | {"mode": "bf16", "contender": "lax.ragged_dot layer", "us": round(us, 1)}, None

        expected = _by_expert(rows, layer.gate_up, drawn[0].sizes)
        for mode in MODES:
            contenders = jobs[tokens, routing, mode].result() | {
                n: baselines[mode, n].graph(rows, drawn) for n in PADDINGS
            }
            _check(contenders, dict.fromkeys(["ragged_dot", *PADDINGS], expected) | {"moe": whole.first_output()}, mode)
            times = timing.microseconds(contenders, 3, 0.06 if tokens >= 1024 else 0.03, warms_up=tokens >= 1024)
            print(cell, mode, ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)
            for name, us in times.items():
                is_short = tokens == 1 and name in ("moe", "both matmuls")
                yield (
                    cell | {"mode": mode, "contender": name, "us": round(us, 1)},
                    contenders[name] if is_short else None,
                )


def _activations(rows: int) -> jax.Array:
    return coarse_normal(rows, (rows, HIDDEN_SIZE))


def _by_expert(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> torch.Tensor:
    """Returns the expected result of `ragged_dot`, from one PyTorch matmul for each expert."""
    groups = zip(torch.from_dlpack(rows).split(sizes.tolist()), torch.from_dlpack(weights), strict=True)
    return torch.cat([group @ weight for group, weight in groups])


def _check(contenders: Mapping[str, timing.Graph], expected: Mapping[str, Any], mode: str) -> None:
    for name, values in expected.items():
        contenders[name].seconds(1)
        got, reference = (torch.from_dlpack(array).float() for array in (contenders[name].first_output(), values))
        if not (error := float((got - reference).norm() / reference.norm())) < MAX_RELATIVE_ERRORS[mode]:
            raise SystemExit(f"{name} with {mode} activations is off by {error:.3f} for a result of {tuple(got.shape)}")


def page(results: dict[str, Any]) -> str:
    keys = ("mode", "contender", "experts", "routing", "tokens")
    cells = {tuple(cell[key] for key in keys): cell for cell in results["cells"]}
    us = {key: cell["us"] for key, cell in cells.items()}
    setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])

    def speedup(mode: str, *case: Any) -> float:
        return float(min(us[mode, name, *case] for name in PADDINGS) / us[mode, "ragged_dot", *case])

    def grouped(mode: str, *case: Any) -> str:
        baselines = ", ".join(str(us[mode, name, *case]) for name in PADDINGS)
        return f"**{speedup(mode, *case):.2f}** ({us[mode, 'ragged_dot', *case]}; {baselines})"

    def layer(mode: str, *case: Any, measure: str = "us") -> str:
        whole, matmuls = (cells[mode, name, *case][measure] for name in ("moe", "both matmuls"))
        return f"{whole} ({whole - matmuls:+.1f}, {whole / matmuls - 1:+.0%})"

    def table(cell: Any) -> str:
        rows = ([f"{e}, {r}", *(cell(e, r, tokens) for tokens in TOKENS)] for e in EXPERTS for r in ROUTINGS)
        return report.table(["experts, routing; tokens", *map(str, TOKENS)], rows)

    parts = [
        "# Mixture of experts",
        f"{setting}. Written by `python -m benchmarks.moe`; see [the method](README.md#experts).",
        "## `ragged_dot`",
        "Speed-up over the faster Humming, and in brackets microseconds: ours; Humming's unpadded, padded.",
    ]
    for mode in MODES:
        speedups = [speedup(mode, *case) for case in itertools.product(EXPERTS, ROUTINGS, TOKENS)]
        summary = f"geometric mean {statistics.geometric_mean(speedups):.2f}, worst {min(speedups):.2f}"
        parts += [f"{mode} activations: {summary}.", table(functools.partial(grouped, mode))]
    parts += [
        "## The whole layer",
        "Microseconds, and in brackets what `moe` adds to its two `ragged_dot` calls alone.",
    ]
    for mode in MODES:
        parts += [f"`moe`, {mode} activations:", table(functools.partial(layer, mode))]
    in_kernels = (
        [f"{e}, {r}", *(layer(mode, e, r, 1, measure="kernel_us") for mode in MODES)] for e in EXPERTS for r in ROUTINGS
    )
    parts += [
        "With one token, in its kernels alone:",
        report.table(["experts, routing; activations", *MODES], in_kernels),
        "In bfloat16 with `lax.ragged_dot`:",
        table(lambda *case: f"{us['bf16', 'lax.ragged_dot layer', *case]:.0f}"),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    with concurrent.futures.ThreadPoolExecutor() as pool:
        # The layer with the most experts goes first, since it needs the memory that the kept graphs will hold.
        measured = [pair for experts in EXPERTS[::-1] for pair in measure(experts, pool)]
    cells = [cell | ({"kernel_us": round(timing.kernel_microseconds(g), 1)} if g else {}) for cell, g in measured]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "humming-kernels")}
    results = {"gpu": torch.cuda.get_device_name(), "versions": versions, "cells": cells}
    report.save(out, "moe", results, page(results))


if __name__ == "__main__":
    main()
