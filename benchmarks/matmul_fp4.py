"""Checks and times bfloat16 by FP4 on Hopper, beside Humming, cuBLAS and lax.scaled_dot.

Writes matmul.json, and from it the table matmul.md and the plot matmul.png.
"""

import argparse
import pathlib
from functools import partial

from benchmarks.baselines.matmul import Cublas, Humming, Ours, ScaledDot
from benchmarks.harness import compare, report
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/benchmarks"), help="folder to write to")
    parser.add_argument("--no-scaled-dot", action="store_true", help="skip lax.scaled_dot, which is slow to compile")
    arguments = parser.parse_args()

    skipped = ["scaled_dot mxfp4"] if arguments.no_scaled_dot else []
    run = report.Run(compare.run({name: entry for name, entry in ENTRIES.items() if name not in skipped}))
    print(report.write(run, "matmul", "bfloat16 by FP4", COMPARISONS, arguments.out))
    report.plot(run, arguments.out / "matmul.png")


if __name__ == "__main__":
    main()
