"""Generates text on a language model's packed weights, quantizing them if need be, and measures the cost."""

import argparse
import collections
import sys
import time
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.nnx import QuantizedParam

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_LENGTH = 512

console = Console(markup=False, highlight=False)


def load(source: str, format: str) -> dict[str, models.Model]:
    """Returns models by their formats: a quantized checkpoint as it is, or a plain one before and after quantizing."""
    stored = models.load(source, progress=False)
    if found := {each.get_value().format for _, each in nnx.to_flat_state(nnx.state(stored, QuantizedParam))}:
        return {", ".join(sorted(found)): stored}
    return {"bfloat16": stored, format: models.load(source, format=format, progress=False)}


def help_pages(model: models.Model, length: int) -> np.ndarray:
    """Returns `[sequences, length]` tokens of Python's own help, which is English that needs no download."""
    ids = model.encode("\n".join(topics[name] for name in sorted(topics)))
    return np.reshape(ids[: len(ids) // length * length], (-1, length))


def layer_bytes(model: models.Model) -> int:
    """Returns the size of the blocks' matrices."""
    weights = (variable.get_value() for _, variable in nnx.to_flat_state(nnx.state(model.decoder.blocks)))
    return sum(weight.nbytes for weight in weights if weight.ndim > 1)


def show_generation(model: models.Model, prompt: str, limit: int) -> None:
    console.print(f"\n> {prompt}", style="bold")
    ids = model.encode([{"role": "user", "content": prompt}] if model.chat_template else prompt)
    tokens = []
    with Live(Spinner("dots", "Compiling"), console=console) as live:
        for token in model.stream(ids, max_tokens=limit):
            tokens.append(token)
            live.update(Text(model.decode(tokens) + "\n"))
    began = time.perf_counter()
    model.generate(ids, max_tokens=limit)  # the same again, with nothing to compile
    console.print(f"{len(tokens)} tokens, {len(tokens) / (time.perf_counter() - began):.0f} a second\n", style="dim")


def kernels_in_use(model: models.Model) -> str:
    reports = jbs.explain(lambda model: model([[0]]), model)
    packed = (each for each in reports if each.op in ("matmul", "ragged_dot") and each.config.get("prepared"))
    counts = collections.Counter(report.implementation for report in packed)
    return ", ".join(f"{name} ({count} matmuls a token)" for name, count in counts.items())


def show_summary(sizes: dict[str, int], quality: list[str], kernel: str) -> None:
    table, before = Table("", *sizes, box=None), max(sizes.values())
    cells = (f"{size / 1e6:.1f} MB" + f" ({1 - size / before:.0%} saved)" * (size < before) for size in sizes.values())
    table.add_row("Linear weights", *cells)
    table.add_row(*quality)
    console.print(table)
    console.print(f"Kernel: {kernel} on {jax.devices()[0].device_kind}")


def run_models(by_format: dict[str, models.Model], arguments: argparse.Namespace) -> None:
    *_, packed = by_format.values()
    show_generation(packed, arguments.prompt, arguments.tokens)
    sequences = help_pages(packed, min(SEQUENCE_LENGTH, packed.context))[: arguments.sequences]
    with console.status("Measuring perplexity"):
        quality = [f"{model.perplexity(sequences):.2f}" for model in by_format.values()]
    sizes = {name: layer_bytes(model) for name, model in by_format.items()}
    show_summary(sizes, ["Perplexity", *quality], kernels_in_use(packed))


def run_built_in(format: str) -> None:
    """Quantizes and reports on one random layer, which needs no download."""
    x = jax.random.normal(jax.random.key(0), (16, 2048), jnp.bfloat16)
    weight = jax.random.normal(jax.random.key(1), (2048, 2048), jnp.bfloat16)
    packed = jbs.prepare(jbs.quantize(weight, format, axis=0))
    exact, result = (jbs.matmul(x, w, out_dtype=jnp.float32) for w in (weight, packed))
    quality = ["Error of the output", "-", f"{jnp.linalg.norm(result - exact) / jnp.linalg.norm(exact):.1%}"]
    sizes = {"bfloat16": weight.nbytes, format: packed.nbytes}
    show_summary(sizes, quality, jbs.explain(jbs.matmul, x, packed)[0].implementation)


def positive(argument: str) -> int:
    if int(argument) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(argument)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a folder or a hub id")
    parser.add_argument(
        "--format",
        type=jbs.Format,
        default="nvfp4",
        choices=list(jbs.Format),
        metavar="FORMAT",
        help="for a model that is not quantized: %(choices)s",
    )
    parser.add_argument("--prompt", default="Why is the sky blue?", help="what to ask")
    parser.add_argument("--tokens", type=positive, default=64, help="the most tokens to generate")
    help = f"how many sequences of {SEQUENCE_LENGTH} tokens to measure perplexity on"
    parser.add_argument("--sequences", type=positive, default=8, help=help)
    arguments = parser.parse_args()

    try:
        with console.status("Loading"):
            by_format = load(arguments.model, arguments.format)
        run_models(by_format, arguments)
    except (OSError, ValueError) as error:
        if arguments.model != DEFAULT_MODEL or not isinstance(error, OSError):
            sys.exit(f"Could not run {arguments.model}: {error}")
        console.print(f"Could not download {DEFAULT_MODEL}: is there a network? Running a small example instead.\n")
        run_built_in(arguments.format)


if __name__ == "__main__":
    main()
