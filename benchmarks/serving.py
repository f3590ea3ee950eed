"""Checks and times `ragged_paged_attention` beside `KVCache`. Writes serving.json and serving.md."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
FORMATS = (None, "mxfp8", "nvfp4")
MAX_RELATIVE_ERROR = 0.01
_LAYERS = 8


class Batch(NamedTuple):
    """A `Batch` is some sequences that are alike, and so suit one `KVCache`."""

    sequences: int
    new_tokens: int
    length: int  # each sequence's keys, the new ones included


class Case(NamedTuple):
    """A `Case` is one step of a server."""

    batches: tuple[Batch, ...]
    page_size: int = 64
    padding: int = 0  # the step's tokens that belong to no sequence


_MIXED = Batch(63, 1, 4096), Batch(1, 512, 4096)
CASES = {
    "63 decode at 4096, and one takes 512": Case(_MIXED),
    "The same in pages of 16": Case(_MIXED, page_size=16),
    "64 decode at 4096": Case((Batch(64, 1, 4096),)),
    "The same in a step with room for 576 tokens": Case((Batch(64, 1, 4096),), padding=512),
    "One prompt of 8192": Case((Batch(1, 8192, 8192),)),
    "4 prompts of 2048": Case((Batch(4, 2048, 2048),)),
}


def apart(caches: Sequence[jbs.KVCache], tokens: Sequence[Any]) -> tuple[Any, Any]:
    """Returns each cache's result and the caches, whose lengths must not grow from one launch to the next."""
    outs, kept = [], []
    for cache, (query, key, value, counts) in zip(caches, tokens, strict=True):
        new = cache.append(key, value, counts)
        outs.append(new.attend(query))
        # Only a prompt's lengths can be put back at no cost. A decoding cache is already full, and its counts are zero.
        rewound = jax.tree.map(lambda old, new: new if _is_storage(new) else old, cache, new)
        kept.append(rewound if counts is None else new)
    return outs, kept


def ragged(state: tuple[Any, ...], tokens: Any) -> tuple[Any, Any]:
    out, pool = jbs.ragged_paged_attention(*tokens, *state)
    return [out], (pool, *state[1:])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2), keep_unused=True)
def layers(step: Callable[[Any, Any], tuple[Any, Any]], _: Any, states: Sequence[Any], tokens: Any) -> tuple[Any, Any]:
    """Runs `step` on each layer's state, one after another, and returns all the results and the new states.

    The earlier results are donated too, so that every address stays the same and XLA replays its graph as it is.
    """
    results: list[Any] = []
    for state in states:
        tokens, results = jax.lax.optimization_barrier((tokens, results))
        results.append(step(state, tokens))
    return [out for out, _ in results], [state for _, state in results]


def _is_storage(leaf: jax.Array) -> bool:
    return leaf.ndim > 2


def _graph(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, tokens: Any) -> timing.Graph:
    outs = jax.tree.map(jnp.zeros_like, [jax.eval_shape(step, state, tokens)[0]] * _LAYERS)
    states = jax.tree.map(jnp.copy, [state] * _LAYERS)

    def launch() -> None:
        nonlocal outs, states
        outs, states = layers(step, outs, states, tokens)

    return timing.Graph(_LAYERS, launch, lambda: jax.block_until_ready(outs), lambda: outs[0])


@functools.partial(jax.jit, static_argnums=(0, 1))
def operands(case: Case, format: str | None) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Returns the state and the new tokens of a step, for `apart` and for `ragged`. The pages are in a random order."""
    rng, caches, tokens = np.random.default_rng(0), [], []
    for seed, (sequences, new_tokens, length) in enumerate(case.batches):
        cache = jbs.KVCache.create(sequences, length, KV_HEADS, HEAD_SIZE, format, page_size=case.page_size)
        cache = cache.replace(page_table=rng.permutation(sequences * length // case.page_size).reshape(sequences, -1))
        query = normal(0, (sequences, new_tokens, HEADS, HEAD_SIZE))
        kv = normal(1 + seed, (2, sequences, length, KV_HEADS, HEAD_SIZE))
        counts = jnp.zeros(sequences, jnp.int32) if new_tokens == 1 else None
        caches.append(cache.append(*(kv[:, :, :-new_tokens] if counts is None else kv)))
        tokens.append((query, *kv[:, :, -new_tokens:], counts))

    # The pool has the pages of one cache after those of another.
    firsts = np.cumsum([0, *(cache.num_pages for cache in caches)])
    pages = zip(*(filter(_is_storage, jax.tree.leaves(cache)) for cache in caches), strict=True)
    pool = jbs.KVPool.create(int(firsts[-1]), case.page_size, KV_HEADS, HEAD_SIZE, format)
    pool = jax.tree.unflatten(jax.tree.structure(pool), map(jnp.concatenate, pages))
    table = jnp.concatenate([cache.page_table + first for cache, first in zip(caches, firsts, strict=False)])
    _, queries, lengths = np.repeat(np.array(case.batches, np.int32), [each.sequences for each in case.batches], 0).T
    packed = [jnp.pad(_packed(x), [(0, case.padding), (0, 0), (0, 0)]) for x in [*zip(*tokens, strict=True)][:3]]
    return (caches, tokens), ((pool, lengths, table, jnp.cumulative_sum(queries, include_initial=True)), packed)


def _packed(batches: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.reshape(-1, *x.shape[-2:]) for x in batches])


def measure(name: str, format: str | None) -> dict[str, Any]:
    for_caches, for_pool = operands(CASES[name], format)
    graphs = {"apart": _graph(apart, *for_caches), "ragged": _graph(ragged, *for_pool)}
    times = timing.microseconds(graphs, 5, 0.05, warms_up=True)
    print(name, format, times, flush=True)
    expected, got = (_packed(graph.first_output()).astype(jnp.float32) for graph in graphs.values())
    error = float(jnp.linalg.norm(got[: len(expected)] - expected) / jnp.linalg.norm(expected))
    if not error < MAX_RELATIVE_ERROR:
        raise SystemExit(f"the ragged step is off by {error:.3f} in {name}, {format}")
    return {"case": name, "format": format or "bf16", **{key: round(us, 1) for key, us in times.items()}}


def page(results: dict[str, Any]) -> str:
    def rows() -> Iterator[list[str]]:
        for name in CASES:
            cells = (cell for cell in results["cells"] if cell["case"] == name)
            yield [name, *(f"**{x['ragged'] / x['apart']:.2f}** ({x['ragged']}, {x['apart']})" for x in cells)]

    parts = [
        "# Serving",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.serving`; "
        "see [the method](README.md#serving).",
        "The time of one `ragged_paged_attention` over that of `append` and `attend`, and in brackets the microseconds "
        "of each. Lower is better.",
        report.table(["Step", *(format or "bf16" for format in FORMATS)], rows()),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    cells = [measure(name, format) for name in CASES for format in FORMATS]
    results = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__, "cells": cells}
    report.save(out, "serving", results, page(results))


if __name__ == "__main__":
    main()
