"""Checks the contract on cases drawn from seeds: shapes, formats, layouts, options and nested transformations.

`JBS_TEST_SEEDS=100:400` runs those seeds instead, of every kind of case and on every back end.
"""

import os
import zlib
from typing import NamedTuple

import pytest

import jax_blockscale as jbs
from support.generators import random_arrays, random_attention, random_matmuls
from support.generators.random_operands import Draw
from support.marks import NEEDS


class Seeds(NamedTuple):
    """`Seeds` says how many seeds of a kind of case run. On the CPU back end, those past `in_ci` are thorough."""

    default: int
    in_ci: int  # the default ones and the slow ones
    gpu: int

    def tier(self, seed):
        return [] if seed < self.default else [pytest.mark.slow if seed < self.in_ci else pytest.mark.thorough]


KINDS = {
    random_matmuls.matmul: Seeds(2, 6, 8),
    random_matmuls.epilogue: Seeds(0, 2, 3),
    random_matmuls.quantized_result: Seeds(0, 2, 2),
    random_matmuls.tangent: Seeds(1, 1, 1),
    random_matmuls.gradient: Seeds(1, 1, 1),
    random_matmuls.ragged_dot: Seeds(1, 2, 3),
    random_matmuls.moe: Seeds(1, 1, 1),
    random_matmuls.sharded_matmul: Seeds(1, 2, 0),
    random_arrays.round_trip: Seeds(1, 2, 2),
    random_arrays.edits: Seeds(1, 2, 1),
    random_attention.attention: Seeds(1, 2, 3),
    random_attention.cache: Seeds(1, 1, 2),
}
THOROUGH_SEEDS = 12
CHOSEN = os.environ.get("JBS_TEST_SEEDS")


def cases(backend, marks_of):
    return [
        pytest.param(backend, kind, seed, marks=marks_of(seeds, seed), id=f"{backend}-{kind.__name__}-{seed}")
        for kind, seeds in KINDS.items()
        if seeds.gpu or backend in ("cpu", "reference")
        for seed in _seeds(THOROUGH_SEEDS if backend in ("cpu", "reference") else seeds.gpu)
    ]


def _seeds(count):
    return range(*map(int, CHOSEN.split(":"))) if CHOSEN else range(count)


def drawn(kind, seed, backend):
    case = kind(Draw([zlib.crc32(kind.__name__.encode()), seed]), backend)
    print(case.description)
    return case


ON_CPUS = [
    *cases("cpu", Seeds.tier),
    *cases("reference", lambda *_: pytest.mark.thorough),
]
ON_GPUS = [case for name in ("sm90", "sm80") for case in cases(name, lambda *_, name=name: NEEDS[name])]
COMPILED = [case for name in ("sm90", "sm80") for case in cases(name, lambda *_: pytest.mark.thorough)]


@pytest.mark.parametrize(("implementation", "kind", "seed"), ON_CPUS + ON_GPUS, indirect=["implementation"])
def test_it_meets_the_contract(implementation, kind, seed):
    case = drawn(kind, seed, implementation)
    case.check(case.function(case.arguments))


@pytest.mark.nvrtc
@pytest.mark.parametrize(("target", "kind", "seed"), COMPILED)
def test_it_compiles(on_cpu, target, kind, seed):
    case = drawn(kind, seed, None)
    reports = jbs.explain(case.function, case.arguments, target=target)
    assert reports
    kernels = [report for report in reports if report.op in ("matmul", "ragged_dot", "attention")]
    assert all(report.implementation == target or "reason" in report.config for report in kernels), reports
