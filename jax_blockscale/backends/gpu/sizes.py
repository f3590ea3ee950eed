"""Whole-number arithmetic for plans."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def divisors(number: int) -> list[int]:
    """The largest first."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]
