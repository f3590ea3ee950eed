"""Fine-tunes low-rank adapters on a model whose weights stay frozen in 4 bits."""

import argparse
import pathlib

import demo
import jax
import numpy as np
import optax
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale import models

HELD_OUT = 8


def loss(model: models.Model, tokens: np.ndarray) -> jax.Array:
    """Returns the mean cross entropy of each token, given those before it."""
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


@nnx.jit
def train_step(model: models.Model, optimizer: nnx.Optimizer, tokens: np.ndarray) -> jax.Array:
    value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, tokens)
    optimizer.update(model, gradients)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=demo.DEFAULT_MODEL, help="a folder or a hub id")
    parser.add_argument("--format", type=jbs.Format, default="nvfp4", help="the format of the frozen weights")
    parser.add_argument("--rank", type=demo.positive, default=8, help="the adapters' rank")
    parser.add_argument("--steps", type=demo.positive, default=40, help="training steps")
    parser.add_argument("--batch", type=demo.positive, default=2, help="sequences in a step")
    parser.add_argument("--length", type=demo.positive, default=128, help="tokens in a sequence")
    parser.add_argument("--out", type=pathlib.Path, help="a folder to save the adapters in, as PEFT does")
    arguments = parser.parse_args()

    model, random = models.load(arguments.model, format=arguments.format), np.random.default_rng(0)
    held_out, sequences = np.split(demo.help_pages(model, arguments.length), [HELD_OUT])
    megabytes = demo.layer_bytes(model) / 1e6
    print(f"Held-out perplexity on {megabytes:.0f} MB of frozen weights: {model.perplexity(held_out):.2f}")
    model.add_lora(arguments.rank)
    optimizer = nnx.Optimizer(model, optax.adam(5e-4), wrt=nnx.LoRAParam)
    for step in range(1, arguments.steps + 1):
        value = train_step(model, optimizer, random.choice(sequences, arguments.batch))
        print(f"Step {step}: loss {value:.3f}", flush=True)
    print(f"Held-out perplexity with the adapters: {model.perplexity(held_out):.2f}")
    if arguments.out:
        model.save_lora(arguments.out)


if __name__ == "__main__":
    main()
