"""Prints a model's perplexity with its linear layers, and then its attention, in each format."""

import argparse
import pathlib

import demo
import llama
import numpy as np

import jax_blockscale as jbs

TOKENS = pathlib.Path(__file__).parents[1] / "tests/fixtures/smollm2_tokens.npy"
# Activations and weights.
PAIRS = (
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_row", "fp8_row"),
    ("mxfp8", "mxfp8"),
    ("fp8_1x128", "mxfp6"),
    ("fp8_1x128", "mxfp4"),
    ("nvfp4", "nvfp4"),
)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model, tokens = llama.Model.load(demo.download(demo.DEFAULT_MODEL)), np.load(TOKENS)
    print(f"{'bfloat16':<10} x {'bfloat16':<12} {model.perplexity(tokens):.2f}", flush=True)
    for input_format, format in (*((None, format) for format in jbs.Format), *PAIRS):
        perplexity = model.quantized(format, input_format=input_format).perplexity(tokens)
        print(f"{input_format or 'bfloat16':<10} x {format:<12} {perplexity:.2f}", flush=True)
    for option, choice in (("prompt_compute", "fp8"), *(("cache_format", format) for format in jbs.Format)):
        print(f"{option:<14} {choice:<12} {model.configured(**{option: choice}).perplexity(tokens):.2f}", flush=True)


if __name__ == "__main__":
    main()
