"""Checks and times latent attention and heads of 512. Writes latent_attention.json and latent_attention.md."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal
from jax_blockscale.backends import registry
from jax_blockscale.backends.gpu.kernel import Kernel, Parameters

LATENT, ROPE = 512, 64  # a latent key's channels: those that are also its value, and the others
FORMATS = (None, "fp8_1x128", "mxfp8", "nvfp4", "mxfp4")
DATASHEET_TB_PER_S = {"NVIDIA H200": 4.8, "NVIDIA H100 80GB HBM3": 3.35}
MAX_RELATIVE_ERROR = 0.01
_READ_BYTES, _READ_THREADS, _READ_VECTORS = 2**31, 256, 8  # the last is each thread's loads of 16 bytes


class Case(NamedTuple):
    """A `Case` is a batch of full sequences in a paged cache with one KV head, whose last `queries` tokens attend."""

    is_latent: bool
    heads: int
    page_size: int = 64
    batch: int = 64
    queries: int = 1
    keys: int = 8192

    @property
    def name(self) -> str:
        work = f"{self.batch} x {self.keys}" + f", {self.queries} queries" * (self.queries > 1)
        return f"{'latent' if self.is_latent else '512'}; {self.heads}; {self.page_size}; {work}"

    @property
    def head_dim(self) -> int:
        return LATENT + ROPE * self.is_latent

    @property
    def flops(self) -> int:
        return self.batch * self.heads * self.queries * (2 * self.keys - self.queries + 1) * (self.head_dim + LATENT)


CASES = (
    Case(True, 16),
    Case(True, 16, page_size=16),
    Case(True, 128),
    Case(False, 8),
    Case(False, 8, batch=2, queries=8192),
)


def read_graph() -> timing.Graph:
    """Returns a graph of a kernel that only reads `_READ_BYTES`."""

    def read(_: jax.Array, words: jax.Array) -> jax.Array:
        p, each = Parameters(), _READ_THREADS * _READ_VECTORS
        body = f"""const uint4* own = (const uint4*){p.operand(words)} + blockIdx.x * {each} + threadIdx.x;
  u32 all = 0;
  static_for<{_READ_VECTORS}>([&](int i) {{ all |= load_now<uint4, true>(own + i * {_READ_THREADS}).x; }});
  if (all == {p.integer(0)}) *{p.result(jax.ShapeDtypeStruct((1, 1), jnp.int32))} = 0;"""
        kernel = Kernel("jbs_read", ["common/ptx/loads.cuh"], body, _READ_BYTES // (16 * each), _READ_THREADS, p)
        backend: Any = registry.BACKENDS["sm90"]
        return backend.launch(kernel)[0]

    words = jnp.arange(_READ_BYTES // 4, dtype=jnp.int32) * 747796405
    return timing.jax_graph(read, jnp.zeros(1), [words, words + 1])


@functools.cache
def _tokens(is_latent: bool, batch: int, keys: int) -> tuple[jax.Array, jax.Array | None]:
    key = normal(1, (batch, keys, 1, LATENT + ROPE * is_latent))
    return key, None if is_latent else key[:, ::-1]


def _exact(case: Case, format: str | None, query: jax.Array) -> np.ndarray:
    """Returns the result of the first sequence's last query in float64, from the values that the cache holds."""

    def stored(x: np.ndarray) -> np.ndarray:
        scale = "row" if format == "nvfp4" else None
        held = jbs.dequantize(jbs.quantize(x, format, tensor_scale=scale), jnp.float32) if format else x
        return np.asarray(held, np.float64)

    key = np.asarray(_tokens(case.is_latent, case.batch, case.keys)[0][0, :, 0])
    keys = np.concatenate([stored(key[:, :LATENT]), key[:, LATENT:].astype(np.float64)], axis=1)
    weights = np.exp(np.asarray(query[0, -1], np.float64) @ keys.T * case.head_dim**-0.5)
    return weights / weights.sum(axis=1, keepdims=True) @ (keys[:, :LATENT] if case.is_latent else keys[::-1])


def _attend(query: jax.Array, cache: jbs.KVCache) -> jax.Array:
    return cache.attend(query, implementation="sm90").reshape(-1, LATENT)


def prepare(case: Case, format: str | None) -> tuple[timing.Graph, dict[str, Any]]:
    """Returns the graph of a case, having checked its result, and what is known of it before it is timed."""

    @jax.jit
    def filled(key: jax.Array, value: jax.Array | None, table: jax.Array) -> jbs.KVCache:
        options: dict[str, Any] = {"value_dim": LATENT, "latent": case.is_latent, "page_size": case.page_size}
        cache = jbs.KVCache.create(case.batch, case.keys, 1, case.head_dim, format, **options)
        return cache.replace(page_table=table).append(key, value)

    table = np.random.default_rng(0).permutation(case.batch * case.keys // case.page_size).reshape(case.batch, -1)
    caches = [filled(*_tokens(case.is_latent, case.batch, case.keys), table.astype(np.int32)) for _ in range(4)]
    query = normal(0, (case.batch, case.queries, case.heads, case.head_dim))
    graph, expected = timing.jax_graph(_attend, query, caches), _exact(case, format, query)
    graph.launch()
    got = np.asarray(graph.first_output()[(case.queries - 1) * case.heads :][: case.heads], np.float64)
    if not (error := float(np.linalg.norm(got - expected) / np.linalg.norm(expected))) < MAX_RELATIVE_ERROR:
        raise SystemExit(f"{format} is off by {error:.3f} in {case.name}")
    cell = {"case": case.name, "format": format or "bf16", "bytes": caches[0].nbytes, "flops": case.flops}
    return graph, cell | {"error": round(error, 4)}


def measure(case: Case) -> Iterator[dict[str, Any]]:
    prepared = {format: prepare(case, format) for format in FORMATS}
    times = timing.microseconds({format: graph for format, (graph, _) in prepared.items()}, 3, 0.05, warms_up=True)
    print(case.name, times, flush=True)
    return (cell | {"us": round(times[format], 1)} for format, (_, cell) in prepared.items())


def page(results: dict[str, Any]) -> str:
    setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])
    read, datasheet = results["read_tb_per_s"], DATASHEET_TB_PER_S.get(results["gpu"])
    rows: dict[str, list[dict[str, Any]]] = {}
    for cell in results["cells"]:
        rows.setdefault(cell["case"], []).append(cell)

    def rates(cell: dict[str, Any]) -> list[str]:
        rate = cell["bytes"] / cell["us"] / 1e6
        shares = (f"{rate / ceiling:.0%}" if ceiling else "" for ceiling in (read, datasheet))
        return [f"{cell['flops'] / cell['us'] / 1e6:.0f}", f"{rate:.2f}", *shares]

    head = "keys; query heads; page size; batch x tokens"
    times = ([case, *(f"**{row[0]['us'] / x['us']:.2f}** ({x['us']})" for x in row)] for case, row in rows.items())
    parts = [
        "# Latent attention and heads of 512",
        f"{setting}. Written by `python -m benchmarks.latent_attention`; see [the method](README.md#latent-attention).",
        "## From a bfloat16 cache",
        f"A kernel that only reads gets {read:.2f} TB/s." + f" The datasheet gives {datasheet}." * bool(datasheet),
        report.table(
            [head, "TFLOP/s", "TB/s", "of that kernel's", "of the datasheet's"],
            ([case, *rates(row[0])] for case, row in rows.items()),
        ),
        "## From each format",
        "Speed-up over bfloat16, and in brackets microseconds.",
        report.table([head, *(cell["format"] for cell in next(iter(rows.values())))], times),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    cells = [cell for case in CASES for cell in measure(case)]
    results = {
        "gpu": jax.devices()[0].device_kind,
        "versions": {"jax": jax.__version__},
        "read_tb_per_s": round(_READ_BYTES / timing.microseconds({0: read_graph()}, 3, 0.05)[0] / 1e6, 3),
        "cells": cells,
    }
    report.save(out, "latent_attention", results, page(results))


if __name__ == "__main__":
    main()
