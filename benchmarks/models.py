"""Times prefill and decoding with `jax_blockscale.models`, on random weights of the real shapes.

It writes models.json and models.md.
"""

import concurrent.futures
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

# gpt-oss-120b needs more than the share of a card that JAX takes by default, and in one piece.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_blockscale as jbs
from benchmarks.baselines.xla_model import with_xla_products
from benchmarks.harness import report
from benchmarks.workloads import model_configs
from jax_blockscale import models
from jax_blockscale.backends.cuda.sm90.backend import Sm90
from jax_blockscale.models import generation
from jax_blockscale.models.buckets import Buckets
from jax_blockscale.models.layers.attention import Step
from jax_blockscale.models.layers.experts import MixtureOfExperts
from jax_blockscale.models.sampling import Sampler

BATCHES, CONTEXT, ROUNDS = (1, 16, 64), 1024, 5
STEPS, UNTIMED = 8 * generation.STEPS_PER_CALL, 2 * generation.STEPS_PER_CALL
ALL_STEPS = ROUNDS * (UNTIMED + STEPS) + generation.STEPS_PER_CALL
BASELINE = "bf16 by XLA"
State = tuple[jax.Array, list[jbs.KVCache]]  # each sequence's last token, and the caches

_append = jax.jit(jbs.KVCache.append, donate_argnums=0)


def empty_caches(model: models.Model, batch: int) -> list[jbs.KVCache]:
    buckets = Buckets.of(batch, CONTEXT, CONTEXT + ALL_STEPS)
    return model.decoder.empty_caches(batch, buckets.capacity, buckets.longest_chunk, model.cache_format)


def start(model: models.Model, batch: int) -> State:
    """Returns a different token for each sequence, and caches that hold a context of random keys and values."""
    caches = empty_caches(model, batch)
    rows = jax.random.normal(
        jax.random.key(0), (2, batch, CONTEXT, caches[0].kv_heads, caches[0].head_dim), jnp.bfloat16
    )
    return jnp.arange(batch), [_append(cache, *rows) for cache in caches]


def decoded(model: models.Model, state: State, steps: int) -> Iterator[np.ndarray]:
    leaves, structure = jax.tree.flatten(model.decoder)
    return itertools.islice(generation.decode(structure, leaves, Sampler(), *state, 1 + steps), 1, None)


def prefill_seconds(model: models.Model, batch: int) -> float:
    """Returns the time from a call of `generate` with prompts of `CONTEXT` tokens to its first tokens."""
    prompts = np.random.default_rng(0).integers(0, model.vocab_size, (batch, CONTEXT))
    began = time.perf_counter()
    model.generate(prompts, max_tokens=1)
    return time.perf_counter() - began


def step_seconds(stream: Iterator[np.ndarray]) -> float:
    """Returns the time of one step, measured from the arrival of one call's tokens to that of a later call's."""
    times = [time.perf_counter() for _ in itertools.islice(stream, UNTIMED + STEPS)]
    return (times[-1] - times[UNTIMED - 1]) / STEPS


def step_bytes(model: models.Model, tokens: jax.Array, caches: list[jbs.KVCache]) -> float:
    """Returns the bytes that a step must read: the weights, less unchosen experts, and the visible keys and values."""
    decoder = model.decoder
    total, x = float(_nbytes((decoder.blocks, decoder.head))), decoder.embedding.lookup(tokens[:, None])
    for block, cache in zip(decoder.blocks, caches, strict=True):
        total += cache.nbytes * (cache.window or CONTEXT + ALL_STEPS // 2) / cache.capacity
        if isinstance(block.mlp, MixtureOfExperts):
            x, chosen = _with_chosen_experts(block, x, cache)
            total -= (1 - len(np.unique(chosen)) / len(block.mlp.experts.down.get_value())) * _nbytes(block.mlp.experts)
    return total


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@jax.jit
def _with_chosen_experts(block: Any, x: jax.Array, cache: jbs.KVCache) -> tuple[jax.Array, jax.Array]:
    step = Step(cache.lengths[:, None], None)
    attended, _ = block.attention(block.attention_norm(x), step, cache, lambda y: x + y)
    return block(x, step, cache)[0], block.mlp.router(block.mlp_norm(attended))[0]


def warm_up(model: models.Model, batch: int) -> None:
    """Compiles prefill and decoding. It stops at the second token."""
    prompts = np.zeros((batch, CONTEXT), int)
    model.generate(prompts, max_tokens=2)


def measure(name: str, batch: int, contenders: dict[str, models.Model]) -> Iterator[dict[str, Any]]:
    def medians(seconds: Callable[[str], float], rounds: int) -> dict[str, float]:
        times = [{label: seconds(label) for label in contenders} for _ in range(rounds)]
        return {label: statistics.median(each[label] for each in times) for label in contenders}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(warm_up, batch=batch), contenders.values()))
    prefill = medians(lambda label: prefill_seconds(contenders[label], batch), 1 if batch > 16 else 3)
    states = {label: start(model, batch) for label, model in contenders.items()}
    sizes = {label: step_bytes(model, *states[label]) for label, model in contenders.items()}
    streams = {label: decoded(model, states.pop(label), ALL_STEPS) for label, model in contenders.items()}
    for label, seconds in medians(lambda label: step_seconds(streams[label]), ROUNDS).items():
        if next(streams[label]).min() < 0:
            raise SystemExit("a model's logits are not finite")
        cell = {"model": name, "batch": batch, "contender": label, "seconds": seconds, "bytes": sizes[label]}
        print(cell := cell | {"prefill_seconds": prefill[label]}, flush=True)
        yield cell


def gpt_oss_results() -> dict[str, Any]:
    def cells(label: str, format: Callable[[str, Any], str | None]) -> list[dict[str, Any]]:
        model = models.from_config(model_configs.GPT_OSS_120B, format=format, cache_format="mxfp8", scale_rule="rceil")
        return [cell for batch in BATCHES for cell in measure("gpt-oss-120b", batch, {label: model})]

    def all_packed(name: str, weight: Any) -> str | None:
        return "mxfp8" if "self_attn" in name or "lm_head" in name else model_configs.as_released(name, weight)

    released, peak = (
        cells("as released", model_configs.as_released),
        jax.devices()[0].memory_stats()["peak_bytes_in_use"],
    )
    return {"peak_bytes": peak, "cells": released + cells("attention and head in mxfp8", all_packed)}


def llama_cells() -> Iterator[dict[str, Any]]:
    plain, packed = (models.from_config(model_configs.LLAMA_3_8B, format=format) for format in (None, "mxfp4"))
    baseline, with_packed_cache = with_xla_products(plain), nnx.clone(packed)
    with_packed_cache.cache_format = jbs.Format.MXFP8
    for batch in BATCHES:
        ours = {"bf16": plain} if batch <= Sm90.max_plain_rows else {}  # with more rows, it is the baseline
        contenders = {BASELINE: baseline, **ours, "mxfp4": packed, "mxfp4, mxfp8 cache": with_packed_cache}
        yield from measure("Llama-3-8B", batch, contenders)


def read_bandwidth() -> float:
    """Returns the bytes a second at which a reduction reads the card's memory."""
    array, largest = jnp.ones(1 << 30), jax.jit(jnp.max)
    largest(array).block_until_ready()
    began = time.perf_counter()
    jax.block_until_ready([largest(array) for _ in range(100)])
    return 100 * array.nbytes / (time.perf_counter() - began)


def page(results: dict[str, Any]) -> str:
    def row(cell: dict[str, Any]) -> list[str]:
        rate, limit = cell["batch"] / cell["seconds"], cell["batch"] * results["bandwidth"] / cell["bytes"]
        baseline = baselines.get((cell["model"], cell["batch"]))
        prefill = f"{cell['batch'] * CONTEXT / cell['prefill_seconds']:.0f}"
        figures = f"{cell['seconds'] * 1e3:.2f}", f"{rate:.0f}", f"{limit:.0f} ({rate / limit:.0%})"
        speedup = f"**{baseline / cell['seconds']:.2f}**" if baseline else ""
        return [f"{cell['model']}, {cell['contender']}", str(cell["batch"]), prefill, *figures, speedup]

    cells = results["cells"]
    baselines = {(cell["model"], cell["batch"]): cell["seconds"] for cell in cells if cell["contender"] == BASELINE}
    decoding = "decoding: ms a step", "tokens a second", "the limit (share)", "over XLA"
    return f"""\
# Whole models

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.models`; see
[the method](README.md#models).

{report.table(["model, weights", "batch", "prefill: tokens a second", *decoding], map(row, cells))}

The limit is what a step must read, at the {results["bandwidth"] / 1e12:.2f} TB/s that a reduction reaches on this card.
gpt-oss-120b as released took at most {results["peak_bytes"] / 1e9:.1f} GB, from drawing its weights to decoding
at batch {BATCHES[-1]}. Its cache is mxfp8.
"""


def main() -> None:
    out, device = report.argument_parser(__doc__).parse_args().out, jax.devices()[0]
    results: dict[str, Any] = {"gpu": device.device_kind, "jax": jax.__version__, "bandwidth": read_bandwidth()}
    results |= gpt_oss_results()
    results["cells"] += llama_cells()
    report.save(out, "models", results, page(results))


if __name__ == "__main__":
    main()
