"""Checks and times a server's prefill beside cuDNN's on plain arrays. Writes attention_prefill.json and .md."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo  # unlike `jax.nn`, this takes values of their own size

import jax_blockscale as jbs
from benchmarks.attention import Contenders, Entry, as_cached, graph_of, measure
from benchmarks.harness import report
from benchmarks.workloads.random_arrays import normal

# These are the formats and page sizes of the caches.
CACHES = ((None, 64), ("mxfp8", 64), ("nvfp4", 64), (None, 16), ("mxfp8", 16), ("nvfp4", 16))
_COPIES = 2


class Case(NamedTuple):
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int

    @property
    def name(self) -> str:
        return f"{self.tokens}; {self.heads}/{self.kv_heads} of {self.head_size} and {self.value_size}"


CASES = (Case(8192, 32, 8, 128, 128), Case(2000, 32, 8, 128, 128), Case(8192, 32, 32, 192, 128))


def contenders(case: Case) -> Contenders:
    query = normal(0, (1, case.tokens, case.heads, case.head_size))
    kv = [normal(1 + i, (1, case.tokens, case.kv_heads, n)) for i, n in enumerate((case.head_size, case.value_size))]

    def cached(format: str | None, page_size: int) -> Entry:
        cache = jbs.KVCache.create(
            1, case.tokens, case.kv_heads, case.head_size, format, value_dim=case.value_size, page_size=page_size
        )
        table = np.random.default_rng(0).permutation(-(-case.tokens // page_size))[None]
        graph = graph_of(_attend, query, cache.replace(page_table=table).append(kv[0], kv[1]), _COPIES)
        return Entry(graph, _cudnn(query, [as_cached(x, format) for x in kv]))

    return {
        "cuDNN": lambda: Entry(graph_of(_cudnn, query, kv, _COPIES), _cudnn(query, kv)),
        "plain arrays": lambda: Entry(graph_of(_plain, query, kv, _COPIES), _cudnn(query, kv)),
        **{f"{format or 'bf16'}, pages of {n}": functools.partial(cached, format, n) for format, n in CACHES},
    }


@jax.jit
def _cudnn(query: jax.Array, kv: Any) -> Any:
    causal = fused_attention_stablehlo.MaskType.CAUSAL
    return fused_attention_stablehlo.dot_product_attention(query, *kv, scale=query.shape[-1] ** -0.5, mask_type=causal)


def _plain(query: jax.Array, kv: Any) -> Any:
    return jbs.dot_product_attention(query, *kv, is_causal=True, implementation="sm90")


def _attend(query: jax.Array, cache: jbs.KVCache) -> jax.Array:
    return cache.attend(query, implementation="sm90")


def page(results: dict[str, Any]) -> str:
    setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])
    times = {(cell["contender"], cell["case"]): cell["us"] for cell in results["cells"]}
    names, cases = (list(dict.fromkeys(keys)) for keys in zip(*times, strict=True))

    def row(name: str) -> Iterator[str]:
        return (f"**{times['cuDNN', case] / times[name, case]:.2f}** ({times[name, case]})" for case in cases)

    parts = [
        "# Prefill from a cache",
        f"{setting}. Written by `python -m benchmarks.attention_prefill`; see [the method](README.md#attention).",
        "Causal attention: speed-up over cuDNN on plain bfloat16 arrays, and in brackets microseconds.",
        report.table(["tokens; heads and their sizes", *cases], ([name, *row(name)] for name in names)),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    cells = [cell for case in CASES for cell in measure("Prefill", case.name, contenders(case))]
    results = {"gpu": jax.devices()[0].device_kind, "versions": report.cudnn_versions(), "cells": cells}
    report.save(out, "attention_prefill", results, page(results))


if __name__ == "__main__":
    main()
