"""Checks and times 16-bit activations by 4-bit integers in groups of 128 on Hopper, beside Humming and cuBLAS.

It writes int4.json and int4.md.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp

from benchmarks.baselines.matmul import Cublas, Humming, Ours
from benchmarks.harness import compare, matmul_report, report
from benchmarks.harness.compare import Entry

ENTRIES = {
    "ours int4": Entry(partial(Ours, format="int4_g128")),
    "humming int4": Entry(partial(Humming, format="int4_g128")),
    "ours uint4": Entry(partial(Ours, format="uint4_g128")),
    "humming uint4": Entry(partial(Humming, format="uint4_g128")),
    "ours uint4, float16": Entry(partial(Ours, format="uint4_g128", dtype=jnp.float16)),
    "humming uint4, float16": Entry(partial(Humming, format="uint4_g128", dtype=jnp.float16)),
    "ours uint4, float16 scales": Entry(partial(Ours, format="uint4_g128", scale_dtype=jnp.float16)),
    "cublas bf16": Entry(Cublas),
}
COMPARISONS = (
    *((f"ours {name}", f"humming {name}") for name in ("int4", "uint4", "uint4, float16")),
    *((f"ours {name}", "cublas bf16") for name in ("int4", "uint4")),
    *((f"ours uint4, {name}", "ours uint4") for name in ("float16", "float16 scales")),
)


def page(results: dict[str, Any]) -> str:
    return matmul_report.page(results, "matmul_int4", "16-bit activations by 4-bit integers", COMPARISONS)


def main() -> None:
    arguments = report.argument_parser(__doc__).parse_args()
    results = compare.run(ENTRIES)
    report.save(arguments.out, "int4", results, page(results))


if __name__ == "__main__":
    main()
