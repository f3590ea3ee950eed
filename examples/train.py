"""Trains a small byte-level transformer with each recipe, and plots the losses beside bfloat16's.

Every run has the same start and the same batches.
The defaults are for a GPU; on a CPU, try --width 64 --layers 2 --steps 200.
"""

import argparse
import functools
import json
import pathlib
import sysconfig
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_blockscale as jbs

RECIPES = ("bf16", "mxfp8", "fp8", "nvfp4", "mxfp4")
HEAD_DIM = 64
REPORTS = 30
HELD_OUT_BATCHES = 16


class Size(NamedTuple):
    width: int = 256
    layers: int = 4
    context: int = 128
    batch: int = 32
    steps: int = 1500


def read_text(paths: Sequence[pathlib.Path]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes to train on, and every twentieth stretch as held-out text.

    By default it reads Python's standard library.
    """
    paths = paths or sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    stretches = text[: len(text) // 1000 * 1000].reshape(50, 20, -1)
    return stretches[:, 1:].ravel(), stretches[:, 0].ravel()


def initial_weights(size: Size) -> dict[str, Any]:
    rng, width = np.random.default_rng(0), size.width

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * np.float32(scale * shape[-2] ** -0.5)

    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gate_up": (width, 6 * width),
        "down": (3 * width, width),
    }
    blocks = {name: normal(size.layers, *shape, scale=0.5) for name, shape in shapes.items()}
    return {"embedding": normal(256, width, scale=4), "blocks": blocks, "head": normal(width, 256, scale=0.1)}


def normalized(x: jax.Array) -> jax.Array:
    return (x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)).astype(jnp.bfloat16)


def rotated(x: jax.Array) -> jax.Array:
    """Applies RoPE to `[batch, tokens, heads, channels]`. Normalizing first keeps runs from drifting apart."""
    x = normalized(x.astype(jnp.float32))
    angles = np.arange(x.shape[1])[None, :, None, None] * 1e4 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def loss(weights: dict[str, Any], text: jax.Array, key: jax.Array, recipe: str) -> jax.Array:
    """Returns the mean cross entropy.

    The recipe applies to every matmul of every block, but not to the embedding, attention or the head.
    """

    def linear(x: jax.Array, w: jax.Array, key: jax.Array, **options: Any) -> jax.Array:
        training: dict[str, Any] = {} if recipe == "bf16" else {"recipe": recipe, "key": key}
        return jbs.matmul(x, w.astype(jnp.bfloat16), **training, **options)

    def block(x: jax.Array, each: tuple[dict[str, jax.Array], jax.Array]) -> tuple[jax.Array, None]:
        w, keys = each
        q, k, v = jnp.unstack(linear(normalized(x), w["qkv"], keys[0]).reshape(*x.shape[:2], 3, -1, HEAD_DIM), axis=2)
        attended = jbs.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear(attended.reshape(x.shape), w["out"], keys[1])
        hidden = linear(normalized(x), w["gate_up"], keys[2], epilogue=jbs.swiglu)
        return x + linear(hidden, w["down"], keys[3]), None

    keys = jax.random.split(key, (len(weights["blocks"]["qkv"]), 4))
    x, _ = jax.lax.scan(block, weights["embedding"][text[:, :-1]], (weights["blocks"], keys))
    logits = jbs.matmul(normalized(x), weights["head"].astype(jnp.bfloat16), out_dtype=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def train(recipe: str, size: Size, text: np.ndarray, held_out: np.ndarray) -> dict[int, float]:
    """Trains with one recipe, and returns the loss on held-out text by step, in nats a byte."""
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, size.steps // 15, size.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95, weight_decay=0.1))

    def batch_loss(weights: Any, text: jax.Array, index: jax.Array) -> jax.Array:
        sampling, rounding = jax.random.split(jax.random.key(index))
        starts = jax.random.randint(sampling, (size.batch, 1), 0, len(text) - size.context)
        return loss(weights, text[starts + jnp.arange(size.context + 1)[None]].astype(jnp.int32), rounding, recipe)

    def step(text: jax.Array, index: jax.Array, state: Any) -> Any:
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(batch_loss)(weights, text, index), moments, weights)
        return optax.apply_updates(weights, updates), moments

    @jax.jit
    def advance(state: Any, text: jax.Array, held_out: jax.Array, start: int, end: int) -> tuple[Any, jax.Array]:
        state = jax.lax.fori_loop(start, end, functools.partial(step, text), state)
        return state, jax.lax.map(
            functools.partial(batch_loss, state[0], held_out), jnp.arange(HELD_OUT_BATCHES)
        ).mean()

    weights, curve, start = initial_weights(size), {}, 0
    state, texts = (weights, optimizer.init(weights)), jax.device_put((text, held_out))
    for end in sorted({-(-size.steps * report // REPORTS) for report in range(1, REPORTS + 1)}):
        state, held_out_loss = advance(state, *texts, start, end)
        curve[end], start = float(held_out_loss), end
    return curve


def plot(curves: dict[str, dict[int, float]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for recipe, curve in curves.items():
        losses.plot(list(curve), list(curve.values()), label=recipe)
        gaps.plot(list(curve), [100 * (value / curves["bf16"][step] - 1) for step, value in curve.items()])
    losses.set(xlabel="step", ylabel="held-out loss, nats a byte")
    gaps.set(xlabel="step", ylabel="% above bf16")
    losses.legend()
    gaps.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=pathlib.Path, nargs="+", default=[], help="files; by default Python's own source"
    )
    parser.add_argument("--recipes", nargs="+", choices=RECIPES[1:], default=RECIPES[1:])
    parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("losses.png"), help="the image to write")
    parser.add_argument("--results", type=pathlib.Path, help="the JSON file of losses; by default beside the plot")
    for name, default in Size()._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    size = Size(*(getattr(arguments, name) for name in Size._fields))
    if min(size) < 1 or size.width % HEAD_DIM:
        parser.error(f"sizes must be positive, and --width a multiple of {HEAD_DIM}")
    try:
        text, held_out = read_text(arguments.text)
    except OSError as error:
        parser.error(str(error))
    if len(held_out) <= size.context:
        parser.error(f"the text must have over twenty times --context={size.context} bytes")

    curves = {}
    for recipe in ("bf16", *arguments.recipes):
        curves[recipe] = train(recipe, size, text, held_out)
        last, baseline = curves[recipe][size.steps], curves["bf16"][size.steps]
        print(f"{recipe:6} ends at {last:.4f} nats a byte, {last / baseline - 1:+.2%} on bf16", flush=True)
    setting = {"device": jax.devices()[0].device_kind, "bytes": len(text), **size._asdict()}
    results = arguments.results or arguments.plot.with_suffix(".json")
    results.write_text(json.dumps({**setting, "losses": curves}) + "\n")
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
