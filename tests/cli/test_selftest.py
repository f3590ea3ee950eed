"""`jax-blockscale selftest` passes correct kernels, and survives and reports wrong ones."""

import functools
import os
import time

import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale.cli.main import main
from jax_blockscale.selftest import checks, timing, worker
from jax_blockscale.selftest.oracle import values
from jax_blockscale.selftest.worker import Verdict
from support.marks import GPU_BACKENDS, on
from support.oracles import oracle


@pytest.mark.parametrize(
    "kernel_backend",
    [pytest.param("cpu", marks=pytest.mark.thorough), *GPU_BACKENDS, on("gfx950")],
    indirect=True,
)
@pytest.mark.parametrize("name", checks.CHECKS)
def test_every_check_passes(kernel_backend, name):
    report = worker.attempt(functools.partial(checks.run, name, kernel_backend))
    assert report.verdict is Verdict.OK, report.detail


@pytest.mark.thorough
def test_a_timing(on_cpu):
    assert timing.run("time bfloat16 x mxfp4, prefill", "cpu").startswith("M = 256: ")


def test_its_oracle_decodes_as_ours(rng):
    for format in "mxfp6_e3m2", "nvfp4", "fp8_128x128":
        q = oracle.random_quantized(rng, format, (2, 150, 131), axis=-2)
        np.testing.assert_array_equal(values(q), oracle.values(q))


@pytest.mark.parametrize("spoil", [lambda y: y.at[0, 7].multiply(1.5), lambda y: y.at[0, 7].set(np.nan)])
def test_one_wrong_element_fails(monkeypatch, on_cpu, spoil):
    matmul = jbs.matmul
    monkeypatch.setattr(jbs, "matmul", lambda *arguments, **options: spoil(matmul(*arguments, **options)))
    report = worker.attempt(functools.partial(checks.run, "bfloat16 x mxfp4, M N K = 1 65 33", "cpu"))
    assert report.verdict is Verdict.FAILED
    assert report.detail.startswith("1 of 65 wrong; at (0, 7)")


@pytest.mark.slow
def test_it_goes_on_after_a_crash_and_an_error():
    tasks = [functools.partial(os._exit, 3), functools.partial(int, "x"), functools.partial(str, "fine")]
    crash, error, last = worker.reports(tasks, patience=600)
    assert crash == (Verdict.FAILED, "the process ended with code 3")
    assert (error.verdict, error.detail[:11], last) == (Verdict.FAILED, "ValueError:", (Verdict.OK, "fine"))


def test_it_gives_up_on_a_hang():
    assert list(worker.reports([functools.partial(time.sleep, 600)], 0.1)) == [(Verdict.FAILED, "no answer in 0.1 s")]


def test_the_report(capsys):
    assert main(["selftest", "--implementation", "cpu", "--only", "mxfp4 x mxfp4, ragged", "--only", "attention"]) == 0
    report = capsys.readouterr().out
    assert "\njaxlib " in report
    assert "\ncpu: 2 ok, 0 refused, 0 failed\n" in report


def test_a_failure_sets_the_exit_code(monkeypatch, capsys):
    monkeypatch.setattr(worker, "reports", lambda tasks, _: [worker.Report(Verdict.FAILED, "wrong")] * len(tasks))
    assert main(["selftest", "--implementation", "cpu", "--only", "attention*"]) == 1
    assert capsys.readouterr().err == "jax-blockscale: error: 3 of the checks failed\n"


@pytest.mark.parametrize(
    ("option", "message"), [("--only=nothing", "matches no check"), ("--implementation=sm120", "runs on cuda")]
)
def test_what_cannot_run_is_an_error(capsys, on_cpu, option, message):
    assert main(["selftest", option]) == 1
    assert message in capsys.readouterr().err
