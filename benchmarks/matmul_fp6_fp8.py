"""Checks and times the 6-bit and 8-bit formats on Hopper, beside Humming, cuBLAS and lax.scaled_dot.

It writes formats.json and formats.md.
"""

from functools import partial
from typing import Any

from benchmarks.baselines.matmul import Cublas, CublasBlockFp8, Humming, Ours, OursQuantizing, ScaledDot
from benchmarks.harness import compare, matmul_report, report
from benchmarks.harness.compare import Entry

# To save time, most contenders run at only some values of M.
_DECODE, _BLOCK_FP8, _ENDS = (1, 16, 64), (16, 64, 1024, 8192), (16, 8192)
ENTRIES = {
    "cublas bf16": Entry(Cublas, _ENDS),
    "humming mxfp8": Entry(partial(Humming, format="mxfp8"), _DECODE),
    "ours mxfp8": Entry(partial(Ours, format="mxfp8"), (*_DECODE, 8192)),
    "ours fp8_128x128": Entry(partial(Ours, format="fp8_128x128"), (*_DECODE, 8192)),
    "ours mxfp6_e2m3": Entry(partial(Ours, format="mxfp6_e2m3"), (*_DECODE, 8192)),
    "cublas fp8_1x128 x fp8_128x128": Entry(CublasBlockFp8, _BLOCK_FP8),
    "ours fp8_1x128 x fp8_128x128": Entry(partial(Ours, format="fp8_128x128", input_format="fp8_1x128"), _BLOCK_FP8),
    "ours fp8_row x fp8_row": Entry(partial(Ours, format="fp8_row", input_format="fp8_row"), _ENDS),
    "scaled_dot mxfp8 x mxfp8": Entry(partial(ScaledDot, format="mxfp8", input_format="mxfp8"), (8192,)),
    "ours mxfp8 x mxfp8": Entry(partial(Ours, format="mxfp8", input_format="mxfp8"), _ENDS),
    "humming to fp8_1x128, x mxfp4": Entry(partial(Humming, format="mxfp4", input_format="fp8_1x128")),
    "ours to fp8_1x128, x mxfp4": Entry(partial(OursQuantizing, format="mxfp4", input_format="fp8_1x128")),
}
COMPARISONS = (
    ("ours mxfp8", "humming mxfp8"),
    ("ours fp8_128x128", "humming mxfp8"),
    ("ours mxfp6_e2m3", "ours mxfp8"),
    ("ours fp8_1x128 x fp8_128x128", "cublas fp8_1x128 x fp8_128x128"),
    ("ours mxfp8 x mxfp8", "scaled_dot mxfp8 x mxfp8"),
    ("ours to fp8_1x128, x mxfp4", "humming to fp8_1x128, x mxfp4"),
    *((name, "cublas bf16") for name in ENTRIES if name.startswith("ours")),
)


def page(results: dict[str, Any]) -> str:
    return matmul_report.page(results, "matmul_fp6_fp8", "Six and eight bits", COMPARISONS)


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = compare.run(ENTRIES, warms_up=True)
    report.save(out, "formats", results, page(results))


if __name__ == "__main__":
    main()
