"""Chooses a test's cases so that they cover each pair of option values, and marks some of them."""

import itertools

import pytest


def pairwise(*, first=(), **options):
    """Returns a `parametrize` mark whose cases hold each pair of values of any two `options` at least once.

    The cases start with those in `first`: tuples of values in the options' order, or `pytest.param`s with marks.
    """
    return pytest.mark.parametrize(tuple(options), covering_cases(*options.values(), first=first))


def covering_cases(*options, first=()):
    """Returns such cases for lists of values. Each is the combination that covers the most pairs not yet covered."""
    options = [list(values) for values in options]
    assert len(options) > 1

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    every_case = {case: pairs(case) for case in itertools.product(*(range(len(values)) for values in options))}
    uncovered = set().union(*every_case.values())
    cases = list(first)
    for given in cases:
        uncovered -= pairs(map(list.index, options, getattr(given, "values", given)))
    while uncovered:
        best = max(every_case, key=lambda case: len(every_case[case] & uncovered))
        uncovered -= every_case[best]
        cases.append(tuple(values[index] for values, index in zip(options, best, strict=True)))
    return cases


def marked(cases, **chosen):
    """Returns `cases` for `parametrize`. Each keyword is a marker's name, and lists the cases that get that marker.

    A case is a tuple of values, or one value that is not a tuple.
    """
    cases = list(cases)
    assert all(case in cases for some in chosen.values() for case in some)

    def with_marks(case):
        marks = [getattr(pytest.mark, name) for name, some in chosen.items() if case in some]
        return pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=marks)

    return [with_marks(case) for case in cases]
