"""Times calibrating a layer of Llama-3-8B's shapes, and what conditioning a 4-bit cache adds to a step of decoding.

It writes calibration.json and calibration.md.
"""

import concurrent.futures
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks import models as decoding
from benchmarks.harness import report
from benchmarks.workloads import model_configs
from jax_blockscale import models

FORMATS, SAMPLE = ("nvfp4", "mxfp4"), (32, 512)


def layer_seconds(format: str) -> float:
    """Returns the time to draw, quantize and calibrate a model of one layer, with a small vocabulary."""
    config = model_configs.LLAMA_3_8B | {"num_hidden_layers": 1, "vocab_size": 16384}
    sample, began = np.random.default_rng(0).integers(0, 16384, SAMPLE), time.perf_counter()
    jax.block_until_ready(models.from_config(config, format=format, calibration=sample))
    print(format, seconds := time.perf_counter() - began, flush=True)
    return seconds


def streams(model: models.Model, format: str, batch: int) -> dict[str, Iterator[np.ndarray]]:
    """Returns the tokens that are decoded with each kind of conditioning, once its step has been compiled."""
    options = model.decoder.blocks[0].attention.cache_options()
    shape, capacity = (options["kv_heads"], options["head_dim"]), 2 * decoding.CONTEXT
    rows = jax.random.normal(jax.random.key(0), (2, batch, decoding.CONTEXT, *shape), jnp.bfloat16)
    fitted = jbs.KeyConditioning.fit([(rows[0, 0], rows[1, 0])])

    def stream(conditioning: jbs.KeyConditioning | None) -> Iterator[np.ndarray]:
        own: dict[str, Any] = options | {"format": format, "conditioning": conditioning}
        cache = jbs.KVCache.create(batch, capacity, **own).append(*rows)
        caches = [jax.tree.map(jnp.copy, cache) for _ in model.decoder.blocks]
        next(tokens := decoding.decoded(model, (jnp.arange(batch), caches), decoding.ALL_STEPS))
        return tokens

    return {"none": stream(None), "rotated": stream(jbs.KeyConditioning()), "calibrated": stream(fitted)}


def step_cells() -> Iterator[dict[str, Any]]:
    """Yields the time of a step with each kind of conditioning, which take turns."""
    model = models.from_config(model_configs.LLAMA_3_8B, format="mxfp4", scale_rule="rceil")
    cases = list(itertools.product(FORMATS, decoding.BATCHES))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda case: streams(model, *case), cases))
    for (format, batch), kinds in zip(cases, compiled, strict=True):
        times = [{name: decoding.step_seconds(each) for name, each in kinds.items()} for _ in range(decoding.ROUNDS)]
        medians = {name: statistics.median(each[name] for each in times) for name in kinds}
        print(cell := {"format": format, "batch": batch} | medians, flush=True)
        yield cell


def page(results: dict[str, Any]) -> str:
    def row(cell: dict[str, Any]) -> list[str]:
        added = (f"{cell[name] / cell['none'] - 1:+.1%}" for name in ("rotated", "calibrated"))
        return [cell["format"], str(cell["batch"]), f"{cell['none'] * 1e3:.2f}", *added]

    layers = ([format, *(f"{each:.1f}" for each in seconds)] for format, seconds in results["layer"].items())
    return f"""\
# Calibration

{results["gpu"]}, jax {results["jax"]}. Written by `python -m benchmarks.calibration`.

These are the seconds to calibrate a layer of Llama-3-8B's shapes on {SAMPLE[0]} x {SAMPLE[1]} tokens.

{report.table(["weights", "the first, with compiling", "each later one"], layers)}

This is what conditioning adds to [a step of decoding](README.md#models) with Llama-3-8B in MXFP4.

{report.table(["cache", "batch", "ms without", "rotated", "calibrated"], map(row, results["steps"]))}
"""


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results: dict[str, Any] = {"gpu": jax.devices()[0].device_kind, "jax": jax.__version__}
    results["layer"] = {format: [layer_seconds(format) for _ in range(2)] for format in FORMATS}
    results["steps"] = list(step_cells())
    report.save(out, "calibration", results, page(results))


if __name__ == "__main__":
    main()
