"""Generates text on a language model's packed weights, quantizing them if need be, and measures the cost."""

import argparse
import collections
import functools
import sys
import time

import gpt_oss
import jax
import jax.numpy as jnp
import llama
import text
from config import Config, file_of
from decoder import STEPS_PER_CALL, Decoder
from rich.console import Console
from rich.live import Live
from rich.progress import track
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text
from tokenizers import Tokenizer
from weights import Weights

import jax_blockscale as jbs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_LENGTH = 512
MLPS = dict.fromkeys(llama.MODEL_TYPES, llama.MLP) | dict.fromkeys(gpt_oss.MODEL_TYPES, gpt_oss.MixtureOfExperts)

console = Console(markup=False, highlight=False)


def load(source: str, format: str) -> dict[str, Decoder]:
    """Returns models by their formats: a quantized checkpoint as it is, or a plain one before and after quantizing."""
    config, tensors = Config.read(source, tuple(MLPS)), jbs.load(source)
    if found := {tensor.format for tensor in tensors.values() if isinstance(tensor, jbs.QuantizedArray)}:
        return {", ".join(sorted(found)): Decoder(config, Weights(tensors), MLPS[config.model_type])}
    with console.status("Quantizing"):
        forms = {"bfloat16": Weights(dict(tensors)), format: Weights(tensors, format)}
        return {name: Decoder(config, weights, MLPS[config.model_type]) for name, weights in forms.items()}


def show_generation(model: Decoder, tokenizer: Tokenizer, prompt: str, limit: int) -> None:
    console.print(f"\n> {prompt}", style="bold")
    tokens, times = [], []
    with Live(Spinner("dots", "Compiling"), console=console) as live:
        for token in model.generate(text.chat_prompt(tokenizer, prompt), limit):
            tokens.append(token)
            times.append(time.perf_counter())
            live.update(Text(tokenizer.decode(tokens) + "\n"))
    # The rate is timed between the ends of calls. It leaves out the first call, which includes compiling.
    if len(ends := times[::STEPS_PER_CALL]) > 2:
        rate = (len(ends) - 2) * STEPS_PER_CALL / (ends[-1] - ends[1])
        console.print(f"{len(tokens)} tokens, {rate:.0f} a second\n", style="dim")


def kernels_in_use(model: Decoder) -> str:
    reports = jbs.explain(model.blocks[0], jnp.zeros((1, 1, model.head.in_features)), jnp.zeros((1, 1), int), None)
    counts = collections.Counter(report.implementation for report in reports if report.op in ("matmul", "ragged_dot"))
    return ", ".join(f"{name} ({count * len(model.blocks)} matmuls a token)" for name, count in counts.items())


def show_summary(sizes: dict[str, int], quality: list[str], kernel: str) -> None:
    table, before = Table("", *sizes, box=None), max(sizes.values())
    cells = (f"{size / 1e6:.1f} MB" + f" ({1 - size / before:.0%} saved)" * (size < before) for size in sizes.values())
    table.add_row("Linear weights", *cells)
    table.add_row(*quality)
    console.print(table)
    console.print(f"Kernel: {kernel} on {jax.devices()[0].device_kind}")


def run_models(models: dict[str, Decoder], tokenizer: Tokenizer, arguments: argparse.Namespace) -> None:
    *_, packed = models.values()
    show_generation(packed, tokenizer, arguments.prompt, arguments.tokens)
    sequences = list(text.help_pages(tokenizer, SEQUENCE_LENGTH)[: arguments.sequences])
    progress = functools.partial(track, sequences, console=console, transient=True)
    quality = [
        f"{model.perplexity(progress(description=f'Perplexity in {name}')):.2f}" for name, model in models.items()
    ]
    sizes = {name: model.layer_bytes for name, model in models.items()}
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
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"a folder or hub id, of {', '.join(MLPS)}")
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

    source = arguments.model
    try:
        file_of(source, "config.json")
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        reason = f"Could not download {source} ({type(error).__name__})"
        if source != DEFAULT_MODEL:
            sys.exit(f"{reason}, and it is not a folder.")
        console.print(f"{reason}: is there a network? Running a small built-in example instead.\n")
        return run_built_in(arguments.format)
    try:
        models, tokenizer = load(source, arguments.format), text.tokenizer_of(source)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"Could not load {source}: {error!r}")
    return run_models(models, tokenizer, arguments)


if __name__ == "__main__":
    main()
