"""Times decoding with the example models, on random weights of the real shapes.

It writes models.json and models.md.
"""

import itertools
import os
import pathlib
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

# gpt-oss-120b needs more than the share of a card that JAX takes by default, and in one piece.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import gpt_oss
import jax
import jax.numpy as jnp
import llama
import numpy as np
from config import Config
from decoder import STEPS_PER_CALL, Decoder
from weights import Weights

import jax_blockscale as jbs
from benchmarks.harness import report
from benchmarks.workloads import model_configs
from jax_blockscale.nnx import quantize_model

CONTEXT, ROUNDS, STEPS, UNTIMED = 1024, 5, 8 * STEPS_PER_CALL, 2 * STEPS_PER_CALL
ALL_STEPS = ROUNDS * (UNTIMED + STEPS) + STEPS_PER_CALL
Contender = tuple[Decoder, str | None]  # a model, and the format of its cache


def start(model: Decoder, batch: int, cache_format: str | None) -> tuple[jax.Array, list[jbs.KVCache]]:
    """Returns a different token for each sequence, and caches that hold a context of random keys and values."""
    config, append = model.config, jax.jit(jbs.KVCache.append, donate_argnums=0)
    rows = jax.random.normal(jax.random.key(0), (2, batch, CONTEXT, config.kv_heads, config.head_size), jnp.bfloat16)
    caches = model.empty_caches(batch, CONTEXT, ALL_STEPS, cache_format)
    return jnp.arange(batch)[:, None], [append(cache, *rows) for cache in caches]


def step_seconds(stream: Iterator[np.ndarray]) -> float:
    """Returns the time of one step, measured from the arrival of one call's tokens to that of a later call's."""
    times = [time.perf_counter() for _ in itertools.islice(stream, UNTIMED + STEPS)]
    return (times[-1] - times[UNTIMED - 1]) / STEPS


def step_bytes(model: Decoder, tokens: jax.Array, caches: list[jbs.KVCache]) -> float:
    """Returns the bytes that a step must read: the weights, less unchosen experts, and the visible keys and values."""
    total, hidden = float(model.layer_bytes + model.head.kernel.nbytes), model.embedding[tokens].astype(jnp.float32)
    for block, cache in zip(model.blocks, caches, strict=True):
        total += cache.nbytes * (cache.window or CONTEXT + ALL_STEPS // 2) / cache.capacity
        positions = cache.lengths[:, None]
        if isinstance(mlp := block.mlp, gpt_oss.MixtureOfExperts):
            unused = 1 - len(np.unique(_chosen_experts(block, hidden, positions, cache))) / mlp.experts.num_experts
            total -= unused * sum(leaf.nbytes for leaf in jax.tree.leaves(mlp.experts))
        hidden, _ = block(hidden, positions, cache)
    if not np.isfinite(hidden).all():
        raise SystemExit("a model's activations are not finite")
    return total


@jax.jit
def _chosen_experts(block: Any, hidden: jax.Array, positions: jax.Array, cache: jbs.KVCache) -> jax.Array:
    hidden, _ = block.attention(block.attention_norm(hidden), hidden, positions, cache)
    return block.mlp.route(block.mlp_norm(hidden))[0]


def measure(name: str, batch: int, contenders: dict[str, Contender]) -> Iterator[dict[str, Any]]:
    streams, sizes = {}, {}
    for label, (model, cache_format) in contenders.items():
        state = start(model, batch, cache_format)
        sizes[label], streams[label] = step_bytes(model, *state), model.decode(*state)
    rounds = [{label: step_seconds(stream) for label, stream in streams.items()} for _ in range(ROUNDS)]
    for label in contenders:
        seconds = statistics.median(each[label] for each in rounds)
        cell = {"model": name, "batch": batch, "contender": label, "seconds": seconds, "bytes": sizes[label]}
        print(cell, flush=True)
        yield cell


def gpt_oss_results() -> dict[str, Any]:
    def cells(label: str, model: Decoder) -> list[dict[str, Any]]:
        return [cell for batch in (1, 32) for cell in measure("gpt-oss-120b", batch, {label: (model, "mxfp8")})]

    settings = model_configs.GPT_OSS_120B
    model = Decoder(Config.of(settings), Weights(model_configs.random_checkpoint(settings)), gpt_oss.MixtureOfExperts)
    released, peak = cells("as released", model), jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    model = quantize_model(model, "mxfp8", filter=lambda path, _: "router" not in path)
    return {"peak_bytes": peak, "cells": released + cells("attention and head in mxfp8", model)}


def llama_cells() -> Iterator[dict[str, Any]]:
    config, tensors = Config.of(model_configs.LLAMA_3_8B), model_configs.random_checkpoint(model_configs.LLAMA_3_8B)
    packed, plain = (Decoder(config, Weights(dict(tensors), format), llama.MLP) for format in ("mxfp4", None))
    contenders: dict[str, Contender] = {
        "bf16": (plain, None),
        "mxfp4": (packed, None),
        "mxfp4, mxfp8 cache": (packed, "mxfp8"),
    }
    for batch in (1, 16):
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
        figures = f"{cell['seconds'] * 1e3:.2f}", f"{rate:.0f}", f"{limit:.0f} ({rate / limit:.0%})"
        speedup = f"**{baseline / cell['seconds']:.2f}**" if baseline else ""
        return [f"{cell['model']}, {cell['contender']}", str(cell["batch"]), *figures, speedup]

    cells = results["cells"]
    baselines = {(cell["model"], cell["batch"]): cell["seconds"] for cell in cells if cell["contender"] == "bf16"}
    head = ["model, weights", "batch", "ms a step", "tokens a second", "the limit (share)", "over bf16"]
    return f"""\
# Decoding whole models

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.models`; see
[the method](README.md#models).

{report.table(head, map(row, cells))}

The limit is what a step must read, at the {results["bandwidth"] / 1e12:.2f} TB/s that a reduction reaches on this card.
gpt-oss-120b as released took at most {results["peak_bytes"] / 1e9:.1f} GB, from loading to decoding at batch 32.
Its cache is mxfp8.
"""


def main() -> None:
    out, device = report.argument_parser(__doc__).parse_args().out, jax.devices()[0]
    results: dict[str, Any] = {"gpu": device.device_kind, "jax": jax.__version__, "bandwidth": read_bandwidth()}
    results |= gpt_oss_results()
    results["cells"] += llama_cells()
    report.save(out, "models", results, page(results))


if __name__ == "__main__":
    main()
