"""Times `ragged_dot` on bfloat16 experts: its three matmuls in training, and its forward matmul in decoding.

It writes plain_experts.json and plain_experts.md.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.frozen import Call, measure
from benchmarks.harness import report
from benchmarks.training import batched, passes
from benchmarks.workloads.random_arrays import normal

TRAINING = ((32768, 16, 2048, 4096), (8192, 32, 2880, 5760))  # M, experts, K and N; the second is gpt-oss-20b's
PASSES = {"forward": (0,), "dgrad": (1,), "wgrad": (2,), "all three": (0, 1, 2)}
DECODING = ((4, 1), (32, 4))  # the experts that have rows, and the rows of each
BACKENDS = ("sm90", "sm80")


def wanted_passes(backend: str, wanted: tuple[int, ...], sizes: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the `wanted` results of `passes`, on a back end or "batched". XLA drops the work of the others."""
    ours = functools.partial(jbs.ragged_dot, group_sizes=sizes, implementation=backend)
    results = passes(batched if backend == "batched" else ours, *arrays)
    return [results[index] for index in wanted]


def training(m: int, experts: int, k: int, n: int) -> dict[str, Any]:
    sizes = np.bincount(np.random.default_rng(0).integers(0, experts, m), minlength=experts)
    arrays = (jnp.asarray(sizes), normal(0, (m, k)), normal(1, (experts, k, n)), normal(2, (m, n)))
    calls: dict[str, Call] = {}
    for name, wanted in PASSES.items():
        for backend in ("batched", *(BACKENDS if len(wanted) > 1 else BACKENDS[:1])):
            calls[f"{backend} {name}"] = (functools.partial(wanted_passes, backend, wanted), *arrays)
    return measure(calls)


def decoding(busy: int, rows: int) -> dict[str, float]:
    """Returns each back end's microseconds. Calls take turns among the experts, so that none finds its own in L2."""
    _, experts, k, n = TRAINING[1]
    turns = [jnp.asarray(rows * (np.arange(experts) // busy == turn)) for turn in range(experts // busy)]

    def chain(backend: str, x: jax.Array, w: jax.Array, turns: list[jax.Array]) -> list[jax.Array]:
        return [jbs.ragged_dot(x, w, sizes, implementation=backend) for sizes in turns]

    arrays = (normal(0, (busy * rows, k)), normal(1, (experts, k, n)), turns)
    runs = measure({backend: (functools.partial(chain, backend), *arrays) for backend in BACKENDS})
    return {backend: run["us"] / len(turns) for backend, run in runs.items()}


def page(results: dict[str, Any]) -> str:
    def speed_ups(runs: dict[str, Any], backend: str, name: str) -> str:
        ours, peer = (runs[f"{each} {name}"]["us"] for each in (backend, "batched"))
        return f"**{peer / ours:.2f}** ({ours}; {peer})"

    _, experts, k, n = TRAINING[1]
    columns = [*(("sm90", name) for name in PASSES), ("sm80", "all three")]
    trained = (
        ["{} rows, {} experts of {} x {}".format(*shape), *(speed_ups(runs, *column) for column in columns)]
        for shape, runs in zip(TRAINING, results["training"], strict=True)
    )
    decoded = (
        [f"{rows} in each of {busy}", *(f"**{2 * busy * k * n / us / 1e6:.2f}** ({us:.0f})" for us in times.values())]
        for (busy, rows), times in zip(DECODING, results["decoding"], strict=True)
    )
    parts = [
        "# Plain experts",
        f"{results['gpu']}, jax {results['jax']}. Written by `python -m benchmarks.plain_experts`; see "
        "[the method](README.md#method). All operands are bfloat16.",
        "## Training",
        "The speed-up over a batched `jnp.matmul`, and in brackets the microseconds of both. Our rows pick their "
        "experts at random, and the batched matmul has equal groups.",
        report.table(("", *PASSES, "all three on `sm80`"), trained),
        f"## Decoding, with {experts} experts of {k} x {n}",
        "Terabytes of weights a second, and in brackets microseconds.",
        report.table(("rows and experts", *(f"`{backend}`" for backend in BACKENDS)), decoded),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    results = {
        "gpu": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "training": [training(*shape) for shape in TRAINING],
        "decoding": [decoding(*case) for case in DECODING],
    }
    report.save(out, "plain_experts", results, page(results))


if __name__ == "__main__":
    main()
