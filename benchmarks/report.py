"""Turns a run of benchmarks.matmul into a table and a plot."""

import pathlib
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.timing import STANDARD_SHAPES, STANDARD_TOKENS

FORMATS = ("mxfp4", "nvfp4")


class Run:
    def __init__(self, run: dict[str, Any]) -> None:
        self.cells = {(cell["contender"], cell["m"], (cell["n"], cell["k"])): cell for cell in run["cells"]}
        self.contenders = list(dict.fromkeys(cell["contender"] for cell in run["cells"]))
        self.setting = ", ".join([run["gpu"], *(f"{name} {version}" for name, version in run["versions"].items())])

    def speedups(self, contender: str, peer: str, m: int) -> list[float]:
        return [self.cells[peer, m, shape]["us"] / self.cells[contender, m, shape]["us"] for shape in STANDARD_SHAPES]

    def mean_speedups(self, contender: str, peer: str) -> list[float]:
        return [statistics.geometric_mean(self.speedups(contender, peer, m)) for m in STANDARD_TOKENS]


def write(results: dict[str, Any], folder: pathlib.Path) -> str:
    run = Run(results)
    text = _markdown(run)
    (folder / "matmul.md").write_text(text)
    _plot(run, folder / "matmul.png")
    return text


def _markdown(run: Run) -> str:
    ratios = []
    for format in FORMATS:
        ours, humming = f"ours {format}", f"humming {format}"
        for peer in (humming, "cublas bf16", f"scaled_dot {format}"):
            if peer in run.contenders:
                ratios.append([f"{ours} over {peer}", *(f"{ratio:.2f}" for ratio in run.mean_speedups(ours, peer))])
        worst = (min(run.speedups(ours, humming, m)) for m in STANDARD_TOKENS)
        ratios.append([f"{ours} over {humming}, worst shape", *(f"{ratio:.2f}" for ratio in worst)])

    parts = [
        "# Matmul timings",
        f"{run.setting}. Written by `python -m benchmarks.matmul`; see [the method](../performance.md#method).",
        "## Speed-up, as a geometric mean over the three shapes",
        _table(ratios),
        "## Microseconds per call in a graph, and in brackets in its kernels",
    ]
    for shape in STANDARD_SHAPES:
        rows = (
            [name, *("{us:.1f} ({kernel_us:.1f})".format(**run.cells[name, m, shape]) for m in STANDARD_TOKENS)]
            for name in run.contenders
        )
        parts += [f"N = {shape[0]}, K = {shape[1]}", _table(rows)]
    return "\n\n".join(parts) + "\n"


def _table(rows: Iterable[Sequence[str]]) -> str:
    head = [["M", *map(str, STANDARD_TOKENS)], ["---", *["--:"] * len(STANDARD_TOKENS)]]
    return "\n".join(f"| {' | '.join(row)} |" for row in [*head, *rows])


def _plot(run: Run, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    colours = {"ours": "tab:blue", "humming": "tab:orange", "cublas": "black", "scaled_dot": "tab:green"}
    for name in run.contenders:
        who, format = name.split()
        speedups = run.mean_speedups(name, "cublas bf16")
        axes.plot(
            list(map(str, STANDARD_TOKENS)),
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
