"""Times a whole LoRA step of Llama-3-8B and of gpt-oss-20b, on random weights of the real shapes.

It writes lora.json and lora.md.
"""

import concurrent.futures
import functools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

# gpt-oss-20b in bfloat16 needs more than the share of an 80 GB card that JAX takes by default.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.9")

import jax
import numpy as np
import optax

import jax_blockscale as jbs
from benchmarks.baselines import layers
from benchmarks.harness import report
from benchmarks.workloads import model_configs
from benchmarks.workloads.lora_model import RANK, Model, Operations

BATCH, TOKENS = 2, 2048
TIMED_SECONDS = 1.5
MAX_GRADIENT_DIFFERENCE = 0.2
OPTIMIZER = optax.adamw(1e-4)
# cuBLAS runs XLA's matmuls, and chooses its own kernels. Tuning the adapters' many small ones would take minutes.
XLA_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Contender(NamedTuple):
    operations: Operations
    is_packed: bool


JAX = Operations(layers.matmul, layers.attention, layers.moe)
OURS = Operations(jbs.matmul, jbs.dot_product_attention, jbs.moe)
MODELS = {"Llama-3-8B": Model(model_configs.LLAMA_3_8B), "gpt-oss-20b": Model(model_configs.GPT_OSS_20B)}
CONTENDERS = {  # each model's first is its baseline
    "Llama-3-8B": {"bf16, XLA and cuDNN": Contender(JAX, False), "mxfp4": Contender(OURS, True)},
    "gpt-oss-20b": {
        "bf16, XLA": Contender(JAX, False),
        "bf16, our attention and `moe`": Contender(JAX._replace(attention=OURS.attention, moe=OURS.moe), False),
        "mxfp4 experts": Contender(JAX._replace(attention=OURS.attention, moe=OURS.moe), True),
    },
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def start(model: Model, is_packed: bool) -> tuple[Any, Any, jax.Array]:
    """Returns the arguments of the first `step`."""
    adapters = model.random_adapters()
    tokens = jax.random.randint(jax.random.key(0), (BATCH, TOKENS + 1), 0, model.settings["vocab_size"])
    return (adapters, OPTIMIZER.init(adapters)), model.random_weights(is_packed), tokens


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
def step(model: Model, operations: Operations, state: Any, weights: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    adapters, moments = state
    loss, gradients = jax.value_and_grad(functools.partial(model.loss, operations))(adapters, weights, tokens)
    updates, moments = OPTIMIZER.update(gradients, moments, adapters)
    return (optax.apply_updates(adapters, updates), moments), loss


def compiled_start(model: Model, contender: Contender) -> Any:
    return start.lower(model, contender.is_packed).compile(XLA_OPTIONS)


def compiled_step(model: Model, contender: Contender) -> Any:
    return step.lower(model, contender.operations, *start.eval_shape(model, contender.is_packed)).compile(XLA_OPTIONS)


def compile_all() -> dict[str, dict[str, list[Any]]]:
    """Returns the `start` and the `step` of each model's contenders."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {
            name: {
                label: [pool.submit(compile, MODELS[name], contender) for compile in (compiled_start, compiled_step)]
                for label, contender in contenders.items()
            }
            for name, contenders in CONTENDERS.items()
        }
    return dict(jax.tree.map(concurrent.futures.Future.result, jobs))


def measure(start: Any, step: Any) -> tuple[dict[str, float], np.ndarray]:
    """Returns a contender's figures, and Adam's first moments after one step, which are a multiple of the gradient."""
    state, weights, tokens = start()
    state, loss = step(state, weights, tokens)
    moments = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(optax.tree.get(state[1], "mu"))])
    times: list[float] = []
    while sum(times) < TIMED_SECONDS:
        began = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, weights, tokens))
        times.append(time.perf_counter() - began)
    memory = step.memory_analysis()
    figures = {
        "seconds": statistics.median(times),
        "loss": float(loss),
        "weight_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(weights)),
        "scratch_bytes": memory.temp_size_in_bytes,
        "peak_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,  # the results reuse the arguments
    }
    return figures, moments


def cells(name: str, programs: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    expected = None
    for label in CONTENDERS[name]:
        figures, moments = measure(*programs[label])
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
    out, programs = report.argument_parser(__doc__).parse_args().out, compile_all()
    results: dict[str, Any] = {"gpu": jax.devices()[0].device_kind, **report.cudnn_versions()}
    results["cells"] = [cell for name in MODELS for cell in cells(name, programs[name])]
    report.save(out, "lora", results, page(results))


if __name__ == "__main__":
    main()
