"""This package plans attention on Hopper: the forward pass in `flash.py`, and its gradient in `backward.py`."""
