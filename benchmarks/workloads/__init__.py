"""This package has what the benchmarks run on: matmul shapes, models' configurations and random operands."""
