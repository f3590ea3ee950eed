"""Checks and times the `sm80` back end on Hopper, beside Humming, cuBLAS and the `sm90` back end.

It writes sm80.json and sm80.md.
"""

from functools import partial
from typing import Any

from benchmarks.baselines.matmul import Cublas, Humming, Ours
from benchmarks.harness import compare, matmul_report, report
from benchmarks.harness.compare import Entry

ENTRIES = {
    "sm80 mxfp4": Entry(partial(Ours, format="mxfp4", implementation="sm80")),
    "sm90 mxfp4": Entry(partial(Ours, format="mxfp4"), (1, 16, 8192)),
    "humming mxfp4": Entry(partial(Humming, format="mxfp4"), (1, 16, 64)),
    "cublas bf16": Entry(Cublas),
}
COMPARISONS = [("sm80 mxfp4", baseline) for baseline in ("humming mxfp4", "cublas bf16", "sm90 mxfp4")]


def page(results: dict[str, Any]) -> str:
    return matmul_report.page(results, "matmul_sm80", "The sm80 back end, on Hopper", COMPARISONS)


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = compare.run(ENTRIES)
    report.save(out, "sm80", results, page(results))


if __name__ == "__main__":
    main()
