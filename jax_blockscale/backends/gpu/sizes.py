"""This module has the integer arithmetic that the GPU planners share."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def divisors(number: int) -> list[int]:
    """Returns the divisors of `number`, the largest first."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]
