"""Measures how time and temporary memory grow when one size of an operation is made ten times as large.

It runs on the default device, and writes the .json and .md of scaling-cpu or scaling-gpu.
"""

import dataclasses
import functools
import math
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_blockscale as jbs
from benchmarks import cpu
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import coarse_normal

GROWTH = 10
FORMAT, CACHE_FORMAT = "mxfp4", "mxfp8"
HEADS, KV_HEADS, HEAD_SIZE, TOP_K = 16, 4, 128, 4
CYCLED_BYTES, MAX_COPIES = 4e8, 16  # enough calls in a graph to hide the host, and few enough to compile quickly

# A problem is a function of two operands, and those operands. Timing cycles through copies of the second.
Problem = tuple[Callable[[Any, Any], Any], Any, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    make: Callable[..., Problem]
    sizes: dict[str, int]
    grown: str  # the name of the size that grows
    power: int = 1  # the work is proportional to this power of that size


_draw = jax.jit(coarse_normal, static_argnums=(0, 1, 2))


def operand(*shape: int) -> jax.Array:
    return _draw(0, shape, "rbg")


@functools.partial(jax.jit, static_argnums=0)
def weight(shape: tuple[int, ...]) -> jbs.QuantizedArray:
    """Returns a prepared `[..., K, N]` weight, given a `shape` of `[..., N, K]`."""
    return jbs.prepare(jbs.quantize(operand(*shape) * shape[-1] ** -0.5, FORMAT)).mT


def matmul(m: int, n: int, k: int) -> Problem:
    return jbs.matmul, operand(m, k), weight((n, k))


def ragged_dot(rows: int, experts: int, width: int) -> Problem:
    sizes = jnp.full(experts, rows // experts, jnp.int32)
    return lambda x, w: jbs.ragged_dot(x, w, sizes), operand(rows, width), weight((experts, width, width))


def moe(tokens: int, experts: int, width: int) -> Problem:
    weights, ids = jax.lax.top_k(operand(tokens, experts), TOP_K)
    matrices = weight((experts, 2 * width, width)), weight((experts, width, width))
    return lambda x, w: jbs.moe(x[0], w[0], w[1], x[1], x[2]), (operand(tokens, width), ids, weights), matrices


def quantize(rows: int, length: int) -> Problem:
    return lambda _, x: jbs.quantize(x, FORMAT), (), operand(rows, length)


def prefill(tokens: int) -> Problem:
    def attend(query: jax.Array, stored: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jbs.dot_product_attention(query, *stored, is_causal=True).reshape(tokens, -1)

    key = operand(1, tokens, KV_HEADS, HEAD_SIZE)
    return attend, operand(1, tokens, HEADS, HEAD_SIZE), (key, -key)


def decode(batch: int, keys: int) -> Problem:
    @jax.jit
    def filled(tokens: jax.Array) -> jbs.KVCache:
        return jbs.KVCache.create(batch, keys, KV_HEADS, HEAD_SIZE, CACHE_FORMAT).append(tokens, -tokens)

    query, cache = operand(batch, 1, HEADS, HEAD_SIZE), filled(operand(batch, keys, KV_HEADS, HEAD_SIZE))
    return lambda query, cache: cache.attend(query).reshape(batch, -1), query, cache


def cases(is_cpu: bool) -> list[Case]:
    width, tokens, batch = (2048, 64, 2) if is_cpu else (8192, 1024, 16)
    layer = {"m": 16, "n": width, "k": width}
    experts = {"experts": 16, "width": width // 4}
    return [
        Case("matmul", matmul, layer | {"m": tokens}, "m"),
        Case("matmul", matmul, layer, "n"),
        Case("matmul", matmul, layer, "k"),
        Case("ragged_dot", ragged_dot, {"rows": TOP_K * tokens} | experts, "rows"),
        Case("moe", moe, {"tokens": tokens} | experts, "tokens"),
        Case("quantize", quantize, {"rows": width // 2, "length": width}, "rows"),
        Case("prefill attention", prefill, {"tokens": 2 * tokens}, "tokens", power=2),
        Case("decode attention", decode, {"batch": batch, "keys": 2048}, "keys"),
    ]


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def measure(case: Case) -> dict[str, Any]:
    graphs, temporaries = {}, []
    for factor in 1, GROWTH:
        function, first, second = case.make(**case.sizes | {case.grown: factor * case.sizes[case.grown]})
        memory = jax.jit(function).lower(first, second).compile().memory_analysis()
        assert memory is not None
        temporaries.append(memory.temp_size_in_bytes)
        count = min(max(math.ceil(CYCLED_BYTES / _bytes((first, second))), 2), MAX_COPIES)
        graphs[factor] = timing.jax_graph(function, first, [jax.tree.map(jnp.copy, second) for _ in range(count)])
    times = timing.microseconds(graphs, rounds=3, burst_seconds=0.05)
    return _row(case.name, case.sizes, case.grown, case.power, list(times.values()), temporaries)


def measure_files(tensors: int = 8, width: int = 4096) -> list[dict[str, Any]]:
    """Measures `save` and `load`.

    Their temporaries are the most that Python and NumPy hold at once, beyond what they still hold afterwards.
    """
    found: dict[str, list[tuple[float, int]]] = {"save": [], "load": []}
    q = jbs.quantize(operand(width, width), FORMAT)
    for factor in 1, GROWTH:
        named = {f"layer{index}.weight": jax.tree.map(jnp.copy, q) for index in range(factor * tensors)}
        with tempfile.TemporaryDirectory() as folder:
            found["save"].append(_on_the_host(functools.partial(jbs.save, folder, named)))
            found["load"].append(_on_the_host(functools.partial(jbs.load, folder)))
    sizes = {"tensors": tensors, "width": width}
    return [_row(name, sizes, "tensors", 1, *map(list, zip(*runs, strict=True))) for name, runs in found.items()]


def _on_the_host(function: Callable[[], Any]) -> tuple[float, int]:
    """Returns a function's median microseconds, and the peak bytes of its temporaries."""
    tracemalloc.start()
    result = jax.block_until_ready(function())
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6, peak - held


def _row(name: str, sizes: dict[str, int], grown: str, power: int, us: list[float], held: list[int]) -> dict[str, Any]:
    return {"name": name, "sizes": sizes, "grown": grown, "work": GROWTH**power, "us": us, "temporary_bytes": held}


def page(results: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        (short, long), (few, many) = row["us"], row["temporary_bytes"]
        sizes = (f"**{n} {size}**" if n == row["grown"] else f"{n} {size}" for n, size in row["sizes"].items())
        return [
            row["name"],
            ", ".join(sizes),
            str(row["work"]),
            f"**{long / short:.1f}** ({short / 1e3:.3f} to {long / 1e3:.3f})",
            f"{few / 1e6:.2f} to {many / 1e6:.2f}",
        ]

    head = ["operation", "usual size", "growth of the work", "growth of the time (ms)", "temporaries, MB"]
    return f"""\
# Ten times the size

{results["device"]}, jax {results["jax"]}. Written by `python -m benchmarks.scaling`.

The size in bold is made {GROWTH} times as large. Weights are `{FORMAT}` and the cache `{CACHE_FORMAT}`. Attention has
{HEADS} heads of {HEAD_SIZE} on {KV_HEADS} of keys, and `moe` gives each token {TOP_K} experts. Temporaries are XLA's,
beyond operands and results. They leave out the copy of x that a CPU's matmul packs for itself. For files, they are
Python's and NumPy's.

{report.table(head, map(cells, results["rows"]))}
"""


def main() -> None:
    out, device = report.argument_parser(__doc__).parse_args().out, jax.devices()[0]
    is_cpu = device.platform == "cpu"
    rows = [*map(measure, cases(is_cpu)), *(measure_files() if is_cpu else ())]
    results = {"device": cpu.cpu_name() if is_cpu else device.device_kind, "jax": jax.__version__, "rows": rows}
    report.save(out, f"scaling-{device.platform}", results, page(results))


if __name__ == "__main__":
    main()
