"""Saves a benchmark's raw results and its page of Markdown tables.

Results go to benchmarks/results and pages to docs/benchmarks, unless `--out` names one folder for both.
"""

import argparse
import json
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax._src.lib import cuda_versions

_ROOT = pathlib.Path(__file__).parents[2]
_RESULTS, _PAGES = _ROOT / "benchmarks/results", _ROOT / "docs/benchmarks"


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser that has `--out`, whose value the functions below take as `out`."""
    parser = argparse.ArgumentParser(description=description)
    help = "write both the results and the page to this folder, and not to benchmarks/results and docs/benchmarks"
    parser.add_argument("--out", type=pathlib.Path, help=help)
    return parser


def results_path(out: pathlib.Path | None, name: str) -> pathlib.Path:
    return (out or _RESULTS) / f"{name}.json"


def page_path(out: pathlib.Path | None, name: str) -> pathlib.Path:
    return (out or _PAGES) / f"{name}.md"


def save(out: pathlib.Path | None, name: str, results: dict[str, Any], page: str) -> None:
    """Writes `name`.json and `name`.md, and prints the page."""
    for path, text in (results_path(out, name), json.dumps(results) + "\n"), (page_path(out, name), page):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    print(page)


def cudnn_versions() -> dict[str, str]:
    """Returns the versions that a comparison with cuDNN records."""
    cudnn = cuda_versions.cudnn_get_version() if cuda_versions else 0
    return {"jax": jax.__version__, "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}"}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table, with every column but the first aligned to the right."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---", *["--:"] * (len(head) - 1)], *rows])
