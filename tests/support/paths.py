"""Where the checkout and the tests' own files lie."""

import pathlib

TESTS = pathlib.Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
FIXTURES = TESTS / "fixtures"
SIMULATORS = TESTS / "simulators"
KERNELS = ROOT / "cc" / "kernels"
