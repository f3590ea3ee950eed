"""Implements `jax-blockscale selftest`, which runs the `selftest` package on each back end and prints a report."""

import collections
import fnmatch
import os
from collections.abc import Callable, Sequence
from functools import partial

import jax

from jax_blockscale.backends import registry
from jax_blockscale.cli import info
from jax_blockscale.cli.text import printable
from jax_blockscale.selftest import checks, timing, worker
from jax_blockscale.selftest.worker import Verdict

_TIMEOUT_SECONDS = 180  # the limit for one check


def run(implementation: Sequence[str], only: Sequence[str]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves the card to the worker
    runners = dict.fromkeys(checks.CHECKS, checks.run) | dict.fromkeys(timing.CASES, timing.run)
    names = [name for name in runners if any(fnmatch.fnmatchcase(name, pattern) for pattern in only or ["*"])]
    if not names:
        raise ValueError(f"--only {' '.join(only)} matches no check; their names are like {next(iter(runners))!r}")
    backends = _backends(implementation)
    info.run()

    failures = 0
    for backend in backends:
        print(
            f"\n{backend}" + ("" if registry.BACKENDS[backend].is_verified else ", which is not verified on its card")
        )
        counts = collections.Counter[Verdict]()
        tasks = [partial(_on_device, runners[name], name, backend) for name in names]
        for name, report in zip(names, worker.reports(tasks, _TIMEOUT_SECONDS), strict=True):
            counts[report.verdict] += 1
            print(f"  {report.verdict:7}  {name:{max(map(len, names))}}  {printable(report.detail)}", flush=True)
        print(f"{backend}: {', '.join(f'{counts[verdict]} {verdict.lower()}' for verdict in Verdict)}")
        failures += counts[Verdict.FAILED]
    print("\nTo report on this card, send us all of the above.")
    if failures:
        raise ValueError(f"{failures} of the checks failed")


def _backends(named: Sequence[str]) -> list[str]:
    """Returns the named back ends, or by default all that can run on the default device."""
    platform = registry.platform_of(None)
    for name in named:
        registry.choose(name, "cpu" if name == "cpu" else platform, None)
    present = [
        name
        for name, backend in registry.BACKENDS.items()
        if backend.platform == platform and not backend.unavailable(assume_hardware=False)
    ]
    if not (named or present):
        raise ValueError(f"no kernels can run on this device: {registry.choose(None, platform, None)[1]}")
    return list(dict.fromkeys(named)) or present


def _on_device(runner: Callable[[str, str], str], name: str, backend: str) -> str:
    with jax.default_device(jax.devices("cpu" if backend == "cpu" else None)[0]):
        return runner(name, backend)
