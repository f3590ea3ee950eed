"""The tests' own choice of cases covers what it promises."""

import itertools

import pytest

from support.cases import covering_cases


@pytest.mark.parametrize("first", [(), [("c", 1, None, "y")], [pytest.param("a", 2, True, "x")]])
def test_each_pair_of_values_occurs_in_few_cases(first):
    options = "abcde", (1, 2, 3), (None, True), "xyz"
    cases = covering_cases(*options, first=first)
    assert cases[: len(first)] == list(first)
    assert len(cases) <= 18  # of 90 combinations; 15 is the least possible

    values = [getattr(case, "values", case) for case in cases]
    for i, j in itertools.combinations(range(len(options)), 2):
        assert {(case[i], case[j]) for case in values} == set(itertools.product(options[i], options[j]))
