"""This package times every legal Hopper matmul kernel, to check and to fit the cost model. Start with tiles.py."""
