"""This package has the contenders: our kernels and the other libraries' that they are timed against."""
