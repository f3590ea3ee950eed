"""Prints what four bits cost SmolLM2-135M with and without calibration, for docs/guide/choosing-a-format.md."""

import argparse
import ast
import pathlib
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence

import numpy as np
from flax import nnx

from benchmarks.harness import report
from jax_blockscale import models
from jax_blockscale.formats import SPECS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP4 = "nvfp4", "mxfp4"  # these are also formats for caches
CALIBRATED = *FP4, "int4_g32", "int4_g128", "uint4_g128"
HELP_PAGES = pathlib.Path(__file__).parents[1] / "tests/fixtures/smollm2_tokens.npy"
PEER = pathlib.Path(__file__).parent / "baselines/llm_compressor.py"

Contenders = Iterator[tuple[str, models.Model]]


def rows_of(model: models.Model, text: str) -> np.ndarray:
    ids = model.encode(text)
    return np.reshape(ids[: len(ids) // 512 * 512], (-1, 512))


def docstrings() -> str:
    """Returns the long docstrings of the standard library's top-level modules."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
    return "\n\n".join(text for text in texts if text and len(text) > 300)


def by_peer(python: str, format: str, sample: np.ndarray) -> models.Model:
    with tempfile.TemporaryDirectory() as folder:
        np.save(rows := f"{folder}/rows.npy", sample)
        subprocess.run([python, PEER, MODEL, format, rows, f"{folder}/model"], check=True, cwd=folder)
        return models.load(f"{folder}/model")


def with_cache(model: models.Model, format: str) -> models.Model:
    copy = nnx.clone(model)
    copy.set_attributes(cache_format=format)
    return copy


def by_scale_rule() -> Contenders:
    for format in (format for format, spec in SPECS.items() if spec.is_integer):
        for rule in SPECS[format].scale.rules:
            yield f'`{format}` weights, "{rule}"', models.load(MODEL, format=format, scale_rule=rule)


def by_rounding(original: models.Model, sample: np.ndarray, formats: Sequence[str], peer: str | None) -> Contenders:
    yield "bfloat16", original
    for format in formats:
        yield f"`{format}` weights, nearest", models.load(MODEL, format=format)
        if peer and format in FP4:
            yield f"`{format}` weights, llm-compressor's GPTQ", by_peer(peer, format, sample)
        began, calibrated = time.perf_counter(), models.load(MODEL, format=format, calibration=sample)
        print(f"Calibrating took {time.perf_counter() - began:.0f} s.", flush=True)
        yield f"`{format}` weights, calibrated", calibrated
        if format in FP4:
            yield f"`{format}` weights and cache, calibrated", with_cache(calibrated, format)
            yield f"`{format}` cache, rotated", with_cache(original, format)
            yield f"`{format}` cache, calibrated", with_cache(models.load(MODEL, calibration=sample), format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=pathlib.Path, help="a UTF-8 text of a subject far from programming")
    parser.add_argument("--peer", metavar="PYTHON", help="the path of a Python that has llmcompressor")
    table = parser.add_mutually_exclusive_group()
    table.add_argument("--formats", nargs="+", choices=[*map(str, SPECS)], default=CALIBRATED, help="what to calibrate")
    table.add_argument("--scale-rules", action="store_true", help="compare the integer formats' scale rules instead")
    options, original = parser.parse_args(), models.load(MODEL)
    sample = np.random.default_rng(0).permutation(rows_of(original, docstrings()))[:32]
    texts = np.load(HELP_PAGES), rows_of(original, options.other.read_text("utf-8"))[:8]

    rows = []
    contenders = (
        by_scale_rule() if options.scale_rules else by_rounding(original, sample, options.formats, options.peer)
    )
    for label, model in contenders:
        scores = (model.score(text, against=original) for text in texts)
        cells = ("{perplexity:.2f} {kl_divergence:.3f} {top1_agreement:.1%}".format(**each).split() for each in scores)
        rows.append([label, *(cell for each in cells for cell in each)])
        print(*rows[-1], flush=True)
    print(report.table(["", "Help: perplexity", "KL", "top-1", "Other: perplexity", "KL", "top-1"], rows))


if __name__ == "__main__":
    main()
