"""Checks and times attention's forward and backward passes beside cuDNN's. Writes attention_training.json and .md."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_blockscale as jbs
from benchmarks.harness import report, timing
from benchmarks.workloads.random_arrays import normal

MAX_RELATIVE_ERROR = 0.01  # of each gradient, against cuDNN's
_COPIES = 2


class Case(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    is_causal: bool = True
    window: int | None = None
    segment: int | None = None  # the tokens in each packed segment, which cuDNN is given as a sequence of its own

    @property
    def name(self) -> str:
        masks = ["causal"] * self.is_causal
        masks += [f"{kind} of {size}" for kind, size in [("window", self.window), ("segments", self.segment)] if size]
        shape = f"{self.batch} x {self.tokens}; {self.heads}/{self.kv_heads} of {self.head_size}"
        return f"{shape}; {', '.join(masks) or 'none'}"


CASES = (
    Case(2, 8192, 32, 8, 128),
    Case(8, 2048, 16, 16, 64),
    Case(1, 2048, 32, 8, 128),
    Case(2, 8192, 32, 8, 128, is_causal=False),
    Case(2, 8192, 32, 8, 128, window=1024),
    Case(2, 8192, 32, 8, 128, segment=1024),
    Case(2, 8192, 16, 8, 256),
)


def _gradients(attend: Callable[..., Any], query: jax.Array, kv: Any) -> Any:
    """Returns the gradients of the sum of the result's squares, each as a matrix."""
    gradients = jax.grad(lambda *x: (attend(*x).astype(jnp.float32) ** 2).sum(), (0, 1, 2))(query, *kv)
    return [x.reshape(-1, x.shape[-1]) for x in gradients]


def contenders(case: Case) -> dict[str, Callable[..., Any]]:
    window = None if case.window is None else (case.window - 1, 0)
    options: dict[str, Any] = {"is_causal": case.is_causal, "local_window_size": window}
    ids = None if case.segment is None else np.arange(case.tokens) // case.segment

    def cudnn(*operands: jax.Array) -> Any:
        sequences = (x.reshape(-1, case.segment or case.tokens, *x.shape[2:]) for x in operands)
        return jax.nn.dot_product_attention(*sequences, **options, implementation="cudnn")

    ours = functools.partial(jbs.dot_product_attention, **options, segment_ids=ids)
    return {"cuDNN": cudnn, **{name: functools.partial(ours, implementation=name) for name in ("sm90", "sm80")}}


def measure(case: Case) -> Iterator[dict[str, Any]]:
    heads = case.heads, case.kv_heads, case.kv_heads
    query, *kv = (normal(seed, (case.batch, case.tokens, n, case.head_size)) for seed, n in enumerate(heads))
    copies = [jax.tree.map(jnp.copy, kv) for _ in range(_COPIES)]
    graphs = {
        name: timing.jax_graph(functools.partial(_gradients, attend), query, copies)
        for name, attend in contenders(case).items()
    }
    times = timing.microseconds(graphs, 3, 0.1, warms_up=True)
    print(case.name, ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)
    for name, graph in graphs.items():
        error = max(map(_relative_error, graph.first_output(), graphs["cuDNN"].first_output()))
        if not error < MAX_RELATIVE_ERROR:
            raise SystemExit(f"{name} is off by {error:.3f} in {case.name}")
        yield {"case": case.name, "contender": name, "us": round(times[name], 1), "error": round(error, 4)}


def _relative_error(got: jax.Array, expected: jax.Array) -> float:
    got, expected = (x.astype(jnp.float32).ravel() for x in (got, expected))
    return float(jnp.nan_to_num(jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected), nan=jnp.inf))


def page(results: dict[str, Any]) -> str:
    setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])
    rows: dict[str, dict[str, float]] = {}
    for cell in results["cells"]:
        rows.setdefault(cell["case"], {})[cell["contender"]] = cell["us"]
    head = ["batch x tokens; query/KV heads; mask", *next(iter(rows.values()))]
    lines = ([case, *(f"**{row['cuDNN'] / us:.2f}** ({us})" for us in row.values())] for case, row in rows.items())
    parts = [
        "# Attention, forward and backward",
        f"{setting}. Written by `python -m benchmarks.attention_training`; see [the method](README.md#attention).",
        "Speed-up over cuDNN, and in brackets microseconds. All are in bfloat16. `sm80` is the kernel for other NVIDIA "
        "cards, and uses none of the instructions that Hopper added.",
        report.table(head, lines),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    out = report.argument_parser(__doc__).parse_args().out
    cells = [cell for case in CASES for cell in measure(case)]
    results = {"gpu": jax.devices()[0].device_kind, "versions": report.cudnn_versions(), "cells": cells}
    report.save(out, "attention_training", results, page(results))


if __name__ == "__main__":
    main()
