"""Quantizes a language model's linear layers, generates text on the packed weights, and measures the cost."""

import argparse
import collections
import functools
import pathlib
import sys
import time
from pydoc_data.topics import topics

import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
from rich.console import Console
from rich.live import Live
from rich.progress import track
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text
from tokenizers import Tokenizer

import jax_blockscale as jbs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_LENGTH = 512

console = Console(markup=False, highlight=False)


def download(name: str) -> pathlib.Path:
    files = ["config.json", "tokenizer.json", "*.safetensors"]
    return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def chat_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    if tokenizer.token_to_id("<|im_start|>") is not None:
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(text).ids


def evaluation_text(tokenizer: Tokenizer, sequences: int) -> np.ndarray:
    """Python's own help pages: English that needs no download."""
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics)), add_special_tokens=False).ids
    return np.array(ids[: min(sequences, len(ids) // SEQUENCE_LENGTH) * SEQUENCE_LENGTH]).reshape(-1, SEQUENCE_LENGTH)


def show_generation(model: llama.Model, tokenizer: Tokenizer, prompt: str, limit: int) -> None:
    console.print(f"\n> {prompt}", style="bold")
    tokens, times = [], []
    with Live(Spinner("dots", "Compiling"), console=console) as live:
        for token in model.generate(chat_prompt(tokenizer, prompt), limit):
            tokens.append(token)
            times.append(time.perf_counter())
            live.update(Text(tokenizer.decode(tokens) + "\n"))
    if len(tokens) > 2:  # the first two include compiling
        console.print(f"{len(tokens)} tokens, {(len(tokens) - 2) / (times[-1] - times[1]):.0f} a second\n", style="dim")


def kernels_in_use(model: llama.Model) -> str:
    step = functools.partial(llama.decoder_layer, model.config)
    reports = jbs.explain(step, model.layers[0], jnp.zeros((1, len(model.norm))), model.empty_cache(1))
    counts = collections.Counter(report.implementation for report in reports if report.op == "matmul")
    return ", ".join(f"{name} ({count * len(model.layers)} matmuls a token)" for name, count in counts.items())


def show_summary(format: str, before: int, after: int, quality: tuple[str, str, str], kernel: str) -> None:
    table = Table("", "bfloat16", format, box=None)
    table.add_row("Linear weights", f"{before / 1e6:.1f} MB", f"{after / 1e6:.1f} MB ({1 - after / before:.0%} saved)")
    table.add_row(*quality)
    console.print(table)
    console.print(f"Kernel: {kernel} on {jax.devices()[0].device_kind}")


def run_model(original: llama.Model, tokenizer: Tokenizer, arguments: argparse.Namespace) -> None:
    progress = functools.partial(track, console=console, transient=True)
    model = original.quantized(arguments.format, functools.partial(progress, description="Quantizing"))
    show_generation(model, tokenizer, arguments.prompt, arguments.tokens)

    text = list(evaluation_text(tokenizer, arguments.sequences))
    before = original.perplexity(progress(text, description="Perplexity in bfloat16"))
    after = model.perplexity(progress(text, description=f"Perplexity in {arguments.format}"))
    quality = ("Perplexity", f"{before:.2f}", f"{after:.2f}")
    show_summary(arguments.format, original.linear_bytes, model.linear_bytes, quality, kernels_in_use(model))


def run_built_in(format: str) -> None:
    """One random layer."""
    x = jax.random.normal(jax.random.key(0), (16, 2048), jnp.bfloat16)
    weight = jax.random.normal(jax.random.key(1), (2048, 2048), jnp.bfloat16)
    packed = jbs.prepare(jbs.quantize(weight, format, axis=0))
    exact, result = (jbs.matmul(x, w, out_dtype=jnp.float32) for w in (weight, packed))
    quality = ("Error of the output", "-", f"{jnp.linalg.norm(result - exact) / jnp.linalg.norm(exact):.1%}")
    show_summary(format, weight.nbytes, packed.nbytes, quality, jbs.explain(jbs.matmul, x, packed)[0].implementation)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a Llama-style model's folder or hub id")
    parser.add_argument(
        "--format", type=jbs.Format, default="nvfp4", choices=list(jbs.Format), metavar="FORMAT", help="%(choices)s"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?", help="what to ask")
    parser.add_argument("--tokens", type=positive, default=64, help="the most to generate")
    parser.add_argument("--sequences", type=positive, default=8, help=f"of {SEQUENCE_LENGTH} tokens, for perplexity")
    arguments = parser.parse_args()

    folder = pathlib.Path(arguments.model)
    if not folder.is_dir():
        try:
            folder = download(arguments.model)
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            reason = f"Could not download {arguments.model} ({type(error).__name__})"
            if arguments.model != DEFAULT_MODEL:
                sys.exit(f"{reason}, and it is not a folder.")
            console.print(f"{reason}: is there a network? Running a small built-in example instead.\n")
            return run_built_in(arguments.format)
    try:
        model, tokenizer = llama.Model.load(folder), Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"Could not load {folder}: {error!r}")
    return run_model(model, tokenizer, arguments)


if __name__ == "__main__":
    main()
