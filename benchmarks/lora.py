"""Times a whole LoRA step of Llama-3-8B and of gpt-oss-20b, on random weights of the real shapes.

It writes lora.json and lora.md.
"""

import concurrent.futures
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

# gpt-oss-20b in bfloat16 needs more than the share of an 80 GB card that JAX takes by default.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.9")

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_blockscale as jbs
from benchmarks.baselines import layers
from benchmarks.harness import report
from benchmarks.workloads import model_configs
from jax_blockscale import models

BATCH, TOKENS, RANK = 2, 2048, 16
TIMED_SECONDS = 1.5
MAX_GRADIENT_DIFFERENCE = 0.2
OPTIMIZER = optax.adamw(1e-4)
# cuBLAS runs XLA's matmuls, and chooses its own kernels. Tuning the adapters' many small ones would take minutes.
XLA_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Contender(NamedTuple):
    is_packed: bool
    replaced: tuple[str, ...] = ()  # the operations that are JAX's own, and not this package's


ALL = ("matmul", "dot_product_attention", "moe")
MODELS = {
    "Llama-3-8B": (model_configs.LLAMA_3_8B, "mxfp4"),
    "gpt-oss-20b": (model_configs.GPT_OSS_20B, model_configs.as_released),
}
CONTENDERS = {  # each model's first is its baseline
    "Llama-3-8B": {"bf16, XLA and cuDNN": Contender(False, ALL), "mxfp4": Contender(True)},
    "gpt-oss-20b": {
        "bf16, XLA": Contender(False, ALL),
        "bf16, our attention and `moe`": Contender(False, ("matmul",)),
        "mxfp4 experts": Contender(True),
    },
}


def packed_model(name: str) -> models.Model:
    config, format = MODELS[name]
    model = models.from_config(config, format=format, scale_rule="rceil")  # type: ignore[arg-type]
    model.add_lora(RANK)
    # As in GPT-2, the layers start small beside the embedding, so that rounding errors do not grow with depth.
    model.decoder.embedding.rows[...] *= (2 * config["num_hidden_layers"]) ** 0.5
    return model


def step(graph: Any, state: Any, frozen: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(adapters: Any) -> jax.Array:
        logits = nnx.merge(graph, adapters, frozen)(tokens[:, :-1], remat=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    adapters, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(adapters)
    updates, moments = OPTIMIZER.update(gradients, moments, adapters)
    return (optax.apply_updates(adapters, updates), moments), loss


def lowered(contender: Contender, graph: Any, state: Any, frozen: Any, tokens: jax.Array) -> Any:
    """Lowers a step of the same model for every contender, with JAX's operations in the place of some of ours."""
    jax.clear_caches()  # they hold the blocks as another contender traced them
    with contextlib.ExitStack() as patches:
        for operation in contender.replaced:
            patches.enter_context(mock.patch.object(jbs, operation, getattr(layers, operation)))
        weights = frozen if contender.is_packed else jax.eval_shape(jbs.dequantize, frozen)
        return jax.jit(functools.partial(step, graph), donate_argnums=0).lower(state, weights, tokens)


def measure(step: Any, state: Any, frozen: Any, tokens: jax.Array) -> tuple[dict[str, float], np.ndarray]:
    """Returns a contender's figures, and Adam's first moments after one step, which are a multiple of the gradient."""
    state, loss = step(jax.tree.map(jnp.copy, state), frozen, tokens)
    moments = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(optax.tree.get(state[1], "mu"))])
    times: list[float] = []
    while sum(times) < TIMED_SECONDS:
        began = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, frozen, tokens))
        times.append(time.perf_counter() - began)
    memory = step.memory_analysis()
    figures = {
        "seconds": statistics.median(times),
        "loss": float(loss),
        "weight_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(frozen)),
        "scratch_bytes": memory.temp_size_in_bytes,
        "peak_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,  # the results reuse the arguments
    }
    return figures, moments


def cells(name: str) -> Iterator[dict[str, Any]]:
    graph, variables = nnx.split(model := packed_model(name))
    adapters, frozen = nnx.filter_state(variables, nnx.LoRAParam), nnx.filter_state(variables, nnx.Not(nnx.LoRAParam))
    state, expected = (adapters, OPTIMIZER.init(adapters)), None
    tokens = jax.random.randint(jax.random.key(0), (BATCH, TOKENS + 1), 0, model.vocab_size)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = {
            label: pool.submit(lowered(contender, graph, state, frozen, tokens).compile, XLA_OPTIONS)
            for label, contender in CONTENDERS[name].items()
        }
    plain = jbs.dequantize(frozen)
    for label, contender in CONTENDERS[name].items():
        figures, moments = measure(programs[label].result(), state, frozen if contender.is_packed else plain, tokens)
        expected = moments if expected is None else expected
        difference = float(np.linalg.norm(moments - expected) / np.linalg.norm(expected))
        cell = {"model": name, "contender": label, **figures, "gradient_difference": difference}
        print(cell, flush=True)
        if not difference < MAX_GRADIENT_DIFFERENCE:
            raise SystemExit(f"the gradient of {name}, {label} is not the baseline's")
        yield cell


def page(results: dict[str, Any]) -> str:
    def table(name: str) -> str:
        own = [cell for cell in results["cells"] if cell["model"] == name]
        rows = (
            [
                cell["contender"],
                f"{cell['seconds'] * 1e3:.0f}",
                f"{BATCH * TOKENS / cell['seconds']:.0f}",
                f"**{own[0]['seconds'] / cell['seconds']:.2f}**",
                *(f"{cell[f'{kind}_bytes'] / 1e9:.1f}" for kind in ("weight", "scratch")),
                f"**{cell['peak_bytes'] / 1e9:.1f}**",
            ]
            for cell in own
        )
        return report.table(("", "ms a step", "tokens a second", "speed-up", "weights, GB", "scratch", "peak"), rows)

    parts = [
        "# A LoRA step",
        f"{results['gpu']}, jax {results['jax']}, cuDNN {results['cuDNN']}. Written by `python -m benchmarks.lora`; "
        f"see [the method](README.md#lora). A step is the loss of {BATCH} x {TOKENS} tokens, its gradient, and AdamW's "
        f"update of adapters of rank {RANK}.",
        *(f"## {name}\n\n{table(name)}" for name in MODELS),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results: dict[str, Any] = {"gpu": jax.devices()[0].device_kind, **report.cudnn_versions()}
    results["cells"] = [cell for name in MODELS for cell in cells(name)]
    report.save(out, "lora", results, page(results))


if __name__ == "__main__":
    main()
