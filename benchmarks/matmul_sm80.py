"""Checks and times the `sm80` back end on Hopper, beside Humming, cuBLAS and Hopper's own.

Writes sm80.json, and from it the table sm80.md.
"""

import argparse
import pathlib
from functools import partial

from benchmarks.baselines.matmul import Cublas, Humming, Ours
from benchmarks.harness import compare, report
from benchmarks.harness.compare import Entry

ENTRIES = {
    "sm80 mxfp4": Entry(partial(Ours, format="mxfp4", implementation="sm80")),
    "sm90 mxfp4": Entry(partial(Ours, format="mxfp4"), (1, 16, 8192)),
    "humming mxfp4": Entry(partial(Humming, format="mxfp4"), (1, 16, 64)),
    "cublas bf16": Entry(Cublas),
}
COMPARISONS = [("sm80 mxfp4", baseline) for baseline in ("humming mxfp4", "cublas bf16", "sm90 mxfp4")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/benchmarks"), help="folder to write to")
    folder = parser.parse_args().out
    print(report.write(report.Run(compare.run(ENTRIES)), "sm80", "The sm80 back end, on Hopper", COMPARISONS, folder))


if __name__ == "__main__":
    main()
