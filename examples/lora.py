"""Fine-tunes low-rank adapters on a model whose weights stay frozen in 4 bits."""

import argparse
import pathlib
from collections.abc import Callable

import demo
import jax
import llama
import numpy as np
import optax
import text
from decoder import Decoder, loss
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.nnx import Linear

HELD_OUT = 8


class Adapted(nnx.Module):
    """An `Adapted` layer adds a LoRA update to a frozen matmul in its epilogue, before the activation or residual."""

    def __init__(self, base: Linear, rank: int, rngs: nnx.Rngs) -> None:
        self.base, self.lora = base, nnx.LoRA(base.in_features, rank, base.out_features, dtype=base.dtype, rngs=rngs)

    def __call__(self, x: jax.Array, epilogue: Callable[[jax.Array], jax.Array] = lambda y: y) -> jax.Array:
        update = self.lora(x)
        return self.base(x, epilogue=lambda y: epilogue(y + update))


def adapt(model: Decoder, rank: int, rngs: nnx.Rngs) -> None:
    """Puts an adapter on each linear layer of the model's blocks."""
    for _, module in list(nnx.iter_modules(model.blocks)):
        for name, child in list(nnx.iter_children(module)):
            if isinstance(child, Linear):
                setattr(module, str(name), Adapted(child, rank, rngs))


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, tokens: np.ndarray) -> jax.Array:
    adapters = nnx.DiffState(0, nnx.LoRAParam)
    value, gradients = nnx.value_and_grad(lambda model: loss(model(tokens), tokens), argnums=adapters)(model)
    optimizer.update(model, gradients)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=demo.DEFAULT_MODEL, help="a Llama-family model's folder or hub id")
    parser.add_argument("--format", type=jbs.Format, default="nvfp4", help="for a model that is not quantized")
    parser.add_argument("--rank", type=demo.positive, default=8, help="the adapters' rank")
    parser.add_argument("--steps", type=demo.positive, default=40, help="training steps")
    parser.add_argument("--batch", type=demo.positive, default=2, help="sequences in a step")
    parser.add_argument("--length", type=demo.positive, default=128, help="tokens in a sequence")
    parser.add_argument("--out", type=pathlib.Path, help="a folder to save the adapters in")
    arguments = parser.parse_args()

    model, random = llama.load(arguments.model, format=arguments.format), np.random.default_rng(0)
    held_out, sequences = np.split(text.help_pages(text.tokenizer_of(arguments.model), arguments.length), [HELD_OUT])
    print(
        f"Held-out perplexity on {model.layer_bytes / 1e6:.0f} MB of frozen weights: {model.perplexity(held_out):.2f}"
    )
    adapt(model, arguments.rank, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-4), wrt=nnx.LoRAParam)
    for step in range(1, arguments.steps + 1):
        print(
            f"Step {step}: loss {train_step(model, optimizer, random.choice(sequences, arguments.batch)):.3f}",
            flush=True,
        )
    print(f"Held-out perplexity with the adapters: {model.perplexity(held_out):.2f}")
    if arguments.out:
        adapters = nnx.to_flat_state(nnx.state(model, nnx.LoRAParam))
        jbs.save(arguments.out, {".".join(map(str, path)): variable[...] for path, variable in adapters})


if __name__ == "__main__":
    main()
