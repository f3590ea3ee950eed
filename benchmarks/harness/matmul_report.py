"""Turns the results of `compare.run` into a page of tables, and a plot."""

import pathlib
import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.harness.report import table
from benchmarks.harness.timing import STANDARD_M_VALUES, STANDARD_SHAPES

_HEAD = ("M", *map(str, STANDARD_M_VALUES))


class _Run:
    def __init__(self, results: dict[str, Any]) -> None:
        self.cells = {(cell["contender"], cell["m"], (cell["n"], cell["k"])): cell for cell in results["cells"]}
        self.contenders = list(dict.fromkeys(cell["contender"] for cell in results["cells"]))
        self.setting = ", ".join([results["gpu"], *map(" ".join, results["versions"].items())])

    def speedups(self, contender: str, baseline: str, m: int) -> list[float]:
        """Returns the contender's speed-up over the baseline, for each shape at which both ran."""
        pairs = ([self.cells.get((name, m, shape)) for name in (baseline, contender)] for shape in STANDARD_SHAPES)
        return [theirs["us"] / ours["us"] for theirs, ours in pairs if theirs and ours]


def page(results: dict[str, Any], script: str, title: str, comparisons: Iterable[tuple[str, str]]) -> str:
    """Returns the page of `benchmarks.<script>`. Each of the `comparisons` is a contender and its baseline."""
    run = _Run(results)

    def ratio(contender: str, baseline: str, m: int) -> str:
        speedups = run.speedups(contender, baseline, m)
        return f"{statistics.geometric_mean(speedups):.2f} ({min(speedups):.2f})" if speedups else ""

    def time(contender: str, m: int, shape: tuple[int, int]) -> str:
        cell = run.cells.get((contender, m, shape))
        return "{us:.1f} ({kernel_us:.1f})".format(**cell) if cell else ""

    ran = (pair for pair in comparisons if set(pair) <= set(run.contenders))
    parts = [
        f"# {title}",
        f"{run.setting}. Written by `python -m benchmarks.{script}`; see [the method](README.md#method).",
        "## Speed-up, as a geometric mean over the three shapes, and in brackets at the worst",
        table(_HEAD, ([" over ".join(pair), *(ratio(*pair, m) for m in STANDARD_M_VALUES)] for pair in ran)),
        "## Microseconds per call in a graph, and in brackets in its kernels",
    ]
    for shape in STANDARD_SHAPES:
        rows = ([contender, *(time(contender, m, shape) for m in STANDARD_M_VALUES)] for contender in run.contenders)
        parts += [f"N = {shape[0]}, K = {shape[1]}", table(_HEAD, rows)]
    return "\n\n".join(parts) + "\n"


def plot(results: dict[str, Any], path: pathlib.Path) -> None:
    """Plots each contender's speed-up over cuBLAS against M."""
    from matplotlib.figure import Figure

    run = _Run(results)
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    colours = {"ours": "tab:blue", "humming": "tab:orange", "cublas": "black", "scaled_dot": "tab:green"}
    for name in run.contenders:
        who, format = name.split()
        speedups = [statistics.geometric_mean(run.speedups(name, "cublas bf16", m)) for m in STANDARD_M_VALUES]
        axes.plot(
            list(map(str, STANDARD_M_VALUES)),
            speedups,
            "s--" if format == "nvfp4" else "o-",
            color=colours[who],
            label=name,
        )
    axes.set(xlabel="M (tokens)", ylabel="speed-up over cuBLAS bf16", ylim=(0, None))
    axes.set_title(run.setting, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
