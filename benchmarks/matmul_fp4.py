"""Checks and times bfloat16 by FP4 on Hopper, beside Humming, cuBLAS and lax.scaled_dot.

It writes matmul.json, matmul.md and the plot matmul.png.
"""

from functools import partial
from typing import Any

from benchmarks.baselines.matmul import Cublas, Humming, Ours, ScaledDot
from benchmarks.harness import compare, matmul_report, report
from benchmarks.harness.compare import Entry

ENTRIES = {
    "ours mxfp4": Entry(partial(Ours, format="mxfp4")),
    "humming mxfp4": Entry(partial(Humming, format="mxfp4")),
    "ours nvfp4": Entry(partial(Ours, format="nvfp4")),
    "humming nvfp4": Entry(partial(Humming, format="nvfp4")),
    "cublas bf16": Entry(Cublas),
    "scaled_dot mxfp4": Entry(partial(ScaledDot, format="mxfp4")),
}
COMPARISONS = (
    *(("ours mxfp4", baseline) for baseline in ("humming mxfp4", "cublas bf16", "scaled_dot mxfp4")),
    *(("ours nvfp4", baseline) for baseline in ("humming nvfp4", "cublas bf16")),
)


def page(results: dict[str, Any]) -> str:
    return matmul_report.page(results, "matmul_fp4", "bfloat16 by FP4", COMPARISONS)


def main() -> None:
    parser = report.argument_parser(__doc__)
    parser.add_argument("--no-scaled-dot", action="store_true", help="skip lax.scaled_dot, which is slow to compile")
    arguments = parser.parse_args()

    skipped = ["scaled_dot mxfp4"] if arguments.no_scaled_dot else []
    results = compare.run({name: entry for name, entry in ENTRIES.items() if name not in skipped})
    report.save(arguments.out, "matmul", results, page(results))
    matmul_report.plot(results, report.page_path(arguments.out, "matmul").with_suffix(".png"))


if __name__ == "__main__":
    main()
