"""Puts markers on chosen cases of a test, which are named by their values."""

import pytest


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
