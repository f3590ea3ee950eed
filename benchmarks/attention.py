"""Checks and times attention beside cuDNN's in bfloat16. Writes attention.json and attention.md."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal

HEAD_SIZES = (128, 64)
PREFILL_TOKENS, PREFILL_WIDTH = 16384, 2048  # the tokens in a batch, and the channels of all heads
DECODE_HEADS, DECODE_KV_HEADS, PAGE_SIZE = 32, 8, 64
CACHE_FORMATS = ("mxfp8", "mxfp4", "nvfp4")
_PREFILL_COPIES, _DECODE_COPIES = 2, 8
# Errors are measured against cuDNN, run on the values that the contender holds.
MAX_RELATIVE_ERROR, MAX_FP8_ERROR = 0.01, 0.06


class Entry(NamedTuple):
    """An `Entry` is a contender's graph, and the result that it must come within `max_error` of."""

    graph: timing.Graph
    expected: jax.Array
    max_error: float = MAX_RELATIVE_ERROR


Contenders = dict[str, Callable[[], Entry]]


def prefill(head_size: int, tokens: int, is_causal: bool) -> Contenders:
    query, *kv = (
        normal(seed, (PREFILL_TOKENS // tokens, tokens, PREFILL_WIDTH // head_size, head_size)) for seed in range(3)
    )
    cudnn = functools.partial(_cudnn, is_causal=is_causal)

    def ours(format: str | None = None, compute: str | None = None) -> Entry:
        def attend(query: jax.Array, kv: Any) -> Any:
            return jbs.dot_product_attention(query, *kv, is_causal=is_causal, compute=compute, implementation="sm90")

        stored = [jbs.quantize(x, format) for x in kv] if format else kv
        graph, expected = graph_of(attend, query, stored, _PREFILL_COPIES), cudnn(query, [*map(_plain, stored)])
        return Entry(graph, expected, MAX_FP8_ERROR if compute else MAX_RELATIVE_ERROR)

    return {
        "cuDNN": lambda: Entry(graph_of(cudnn, query, kv, _PREFILL_COPIES), cudnn(query, kv)),
        "bf16": ours,
        "fp8": functools.partial(ours, compute="fp8"),
        "mxfp4 keys and values": functools.partial(ours, "mxfp4"),
    }


def decode(head_size: int, batch: int, tokens: int, is_uneven: bool) -> Contenders:
    """Returns the contenders for decoding. Uneven lengths are `tokens` over a sequence's rank, in a random order."""
    query, rng = normal(0, (batch, 1, DECODE_HEADS, head_size)), np.random.default_rng(0)
    kv = [normal(seed, (batch, tokens, DECODE_KV_HEADS, head_size)) for seed in (1, 2)]
    lengths = jnp.asarray(tokens // (1 + rng.permutation(batch)), jnp.int32) if is_uneven else None
    cudnn = functools.partial(_cudnn, key_value_seq_lengths=lengths)
    table = rng.permutation(batch * tokens // PAGE_SIZE).reshape(batch, -1)

    def ours(format: str | None, page_size: int | None = None) -> Entry:
        cache = jbs.KVCache.create(batch, tokens, DECODE_KV_HEADS, head_size, format, page_size=page_size)
        cache = (cache.replace(page_table=table) if page_size else cache).append(kv[0], kv[1], lengths)
        graph = graph_of(lambda query, cache: cache.attend(query, implementation="sm90"), query, cache, _DECODE_COPIES)
        return Entry(graph, cudnn(query, [as_cached(x, format) for x in kv]))

    return {
        "cuDNN": lambda: Entry(graph_of(cudnn, query, kv, _DECODE_COPIES), cudnn(query, kv)),
        "bf16": functools.partial(ours, None),
        **{format: functools.partial(ours, format) for format in CACHE_FORMATS},
        **{f"{format}, paged": functools.partial(ours, format, PAGE_SIZE) for format in CACHE_FORMATS},
    }


def cases() -> Iterator[tuple[str, str, Callable[[], Contenders]]]:
    for head_size in HEAD_SIZES:
        for tokens in 8192, 16384:
            for is_causal in False, True:
                name = f"{head_size}; {PREFILL_TOKENS // tokens} x {tokens}{', causal' * is_causal}"
                yield "Prefill", name, functools.partial(prefill, head_size, tokens, is_causal)
        for batch, tokens, is_uneven in (32, 8192, False), (1, 131072, False), (16, 32768, True):
            name = f"{head_size}; {batch} x {'up to ' * is_uneven}{tokens}"
            yield "Decode", name, functools.partial(decode, head_size, batch, tokens, is_uneven)


def measure(work: str, case: str, contenders: Contenders) -> Iterator[dict[str, Any]]:
    entries = {name: make() for name, make in contenders.items()}
    graphs = {name: entry.graph for name, entry in entries.items()}
    times = timing.microseconds(graphs, 3 if work == "Prefill" else 5, 0.1, warms_up=True)
    print(work, case, ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)
    for name, (graph, expected, max_error) in entries.items():
        got, reference = (x.astype(jnp.float32).ravel() for x in (graph.first_output(), expected))
        if not (error := float(jnp.linalg.norm(got - reference) / jnp.linalg.norm(reference))) < max_error:
            raise SystemExit(f"{name} is off by {error:.3f} in {work} {case}")
        yield {"work": work, "case": case, "contender": name, "us": round(times[name], 1), "error": round(error, 4)}


def as_cached(x: jax.Array, format: str | None) -> jax.Array:
    """Returns the values that a cache of this format holds for `x`."""
    return jbs.dequantize(jbs.quantize(x, format, tensor_scale="row" if format == "nvfp4" else None)) if format else x


def _plain(x: Any) -> Any:
    return jbs.dequantize(x) if isinstance(x, jbs.QuantizedArray) else x


def _cudnn(query: jax.Array, kv: Any, **options: Any) -> Any:
    return jax.nn.dot_product_attention(query, *kv, **options, implementation="cudnn")


def graph_of(attend: Callable[[Any, Any], Any], query: jax.Array, stored: Any, copies: int) -> timing.Graph:
    each = [jax.tree.map(jnp.copy, stored) for _ in range(copies)]
    return timing.jax_graph(lambda *operands: jax.lax.collapse(attend(*operands), 0, 3), query, each)


def page(results: dict[str, Any]) -> str:
    setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])
    parts = [
        "# Attention",
        f"{setting}. Written by `python -m benchmarks.attention`; see [the method](README.md#attention).",
        "Speed-up over cuDNN in bfloat16, and in brackets microseconds.",
    ]
    for work in dict.fromkeys(cell["work"] for cell in results["cells"]):
        rows: dict[str, dict[str, float]] = {}
        for cell in filter(lambda cell: cell["work"] == work, results["cells"]):
            rows.setdefault(cell["case"], {})[cell["contender"]] = cell["us"]
        head = ["head size; batch x tokens", *next(iter(rows.values()))]
        lines = ([case, *(f"**{row['cuDNN'] / us:.2f}** ({us})" for us in row.values())] for case, row in rows.items())
        parts += [f"## {work}", report.table(head, lines)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    cells = [cell for work, case, contenders in cases() for cell in measure(work, case, contenders())]
    results = {"gpu": jax.devices()[0].device_kind, "versions": report.cudnn_versions(), "cells": cells}
    report.save(out, "attention", results, page(results))


if __name__ == "__main__":
    main()
