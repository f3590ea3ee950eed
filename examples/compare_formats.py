"""Prints a model's perplexity with its linear layers, and then its attention, in each format."""

import argparse
import functools
import pathlib

import demo
import lora
import numpy as np

import jax_blockscale as jbs
from jax_blockscale import models

TOKENS = pathlib.Path(__file__).parents[1] / "tests/fixtures/smollm2_tokens.npy"
# Each pair is the format of the activations, and that of the weights.
PAIRS = (
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_row", "fp8_row"),
    ("mxfp8", "mxfp8"),
    ("fp8_1x128", "mxfp6"),
    ("fp8_1x128", "mxfp4"),
    ("nvfp4", "nvfp4"),
)
# The integer formats are for weights only.
CACHE_FORMATS = [format for format in jbs.Format if not format.startswith(("int", "uint"))]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    load, tokens = functools.partial(models.load, demo.DEFAULT_MODEL), np.load(TOKENS)
    for input_format, format in (*((None, format) for format in (None, *jbs.Format)), *PAIRS):
        perplexity = load(format=format, input_format=input_format).perplexity(tokens)
        print(f"{input_format or 'bfloat16':<10} x {format or 'bfloat16':<12} {perplexity:.2f}", flush=True)
    model = load()
    for format in CACHE_FORMATS:
        model.cache_format = format
        print(f"{'cache':<12} {format:<12} {model.perplexity(tokens):.2f}", flush=True)
    model.set_attributes(compute="fp8")  # which only attention without a cache has
    print(f"{'compute':<12} {'fp8':<12} {np.exp(np.mean([lora.loss(model, row[None]) for row in tokens])):.2f}")


if __name__ == "__main__":
    main()
